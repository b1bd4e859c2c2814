"""Lets the user's own loop drive one of our agents, through Dopamine's protocol."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, Players, StopCheck
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.core.sources import AgentSource
from dopamine_lm.envs.actions import Action, EnvAction, Reply
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.envs.lanes import Episode, EpisodeResult, Lanes
from dopamine_lm.envs.observations import Observation
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.seeding import derive_seed


class _Handed(NamedTuple):
    """One step of the user's loop."""

    before: TimeStep
    action: Action
    after: TimeStep
    episode: Episode  # so far


class OwnLoopSource(AgentSource):
    """Takes the steps that the user's loop hands over, one at each call."""

    def __init__(self, agent: DQNAgent) -> None:
        super().__init__(agent)
        self.handed: _Handed | None = None
        self._in_episode = False

    def step(self) -> None:
        assert self.handed is not None
        before, action, after, episode = self.handed
        with self.agent.learning():
            self.agent.observe(0, action, after)
        if isinstance(action, Reply):
            self.log_reply(action, {"turn": len(episode.actions), **action.as_sample(before.observation, after.reward)})
        self._in_episode = not after.last
        if after.last:
            self.episodes.add_episode(EpisodeResult.of(episode, after).figures(()))

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        return Evaluation([], {}, {})

    def state(self) -> State:
        return {"in_episode": self._in_episode}

    def restore_state(self, state: State) -> list[str]:
        return ["the episode that was open counts as cut"] if state["in_episode"] else []


class DrivenAgent:
    """The agent that `Runner.open_agent` yields. An episode is played in the `eval_mode` that it began in."""

    def __init__(self, env: ExternalEnv, source: OwnLoopSource, experiment: Experiment) -> None:
        agent = source.agent
        self.eval_mode = False
        self._env = env
        self._agent = agent
        self._source = source
        self._experiment = experiment
        self._lane = Lanes(lambda: env, 1, sys.maxsize, spec=agent.task.spec)
        self._actions = agent.task.spec.actions
        self._players = Players(agent.task, 1, agent.epsilon_eval)
        self._evaluation_rng = np.random.default_rng(derive_seed(agent.seed, "evaluation"))
        self._evaluating = False
        self._newest: tuple[TimeStep, Action] | None = None  # the open episode's last step, and our answer to it
        self._refusal: str | None = None

    @property
    def steps(self) -> int:
        """The run's training steps so far."""
        return self._agent.steps

    @property
    def finished(self) -> bool:
        """Whether `Runner.num_iterations` have ended. Training may go on."""
        return self._experiment.finished

    def begin_episode(
        self, observation: Observation, action_mask: object = None, valid_actions: object = None
    ) -> EnvAction:
        """Returns the first action. An episode that is still open counts as cut."""
        self._newest = None
        self._env.outcome = (observation, _info(action_mask, valid_actions))
        step = self._lane.reset(0, seed=-1)
        with self._deferring_signals():
            self._evaluating = self.eval_mode
            if self._evaluating:
                self._players.begin_episode(0)
            else:
                self._agent.begin(0, step)
            return self._act(step)

    def step(
        self, reward: float, observation: Observation, action_mask: object = None, valid_actions: object = None
    ) -> EnvAction:
        """Takes the reward and observation that the last action led to, and returns the next action."""
        step = self._checked((observation, reward, False, False, _info(action_mask, valid_actions)))
        with self._deferring_signals():
            self._learn_from(step)
            return self._act(step)

    def end_episode(
        self,
        reward: float,
        terminal: bool = True,
        observation: Observation = None,
        action_mask: object = None,
        valid_actions: object = None,
    ) -> None:
        """With `terminal=False` the episode was cut, as by a time limit, and is valued from its last observation."""
        if not (terminal or self._actions.can_value(valid_actions)):
            raise UserError("end_episode(terminal=False) needs the last valid_actions, to value what was cut off.")
        if observation is None and self._newest:
            if not terminal:
                raise UserError("end_episode(terminal=False) needs the last observation, to value what was cut off.")
            observation = self._newest[0].raw_observation  # after a true ending it is never looked at
        step = self._checked((observation, reward, terminal, not terminal, _info(action_mask, valid_actions)))
        with self._deferring_signals():
            self._learn_from(step)
            self._newest = None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Internal. Saves the run however the user's block ends, unless a step was left half done."""
        with self._experiment.running():
            self._experiment.call_waiting_callbacks()
            self._experiment.signals.at_once = True
            try:
                yield
            finally:
                self._experiment.signals.at_once = False
                is_consistent = self._refusal is None
                self._refusal = "its `with` block has ended"
                if is_consistent:
                    self._experiment.save_progress()
        if trouble := self._experiment.trouble():
            self._experiment.say_ending(trouble)

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        if self._refusal:
            raise UserError(f"This agent cannot go on, because {self._refusal}. Call Runner.open_agent again.")
        signals = self._experiment.signals
        signals.at_once = False
        self._refusal = "an earlier call failed"
        try:
            yield
            self._refusal = None
        finally:
            signals.at_once = True
        if signals.received:
            raise signals.pop_exception()

    def _checked(self, outcome: tuple) -> TimeStep:
        if self._newest is None:
            raise UserError("No episode is open. Call begin_episode first.")
        self._env.outcome = outcome
        self._lane.steps = self.steps
        return self._lane.step([self._newest[1]])[0]

    def _learn_from(self, step: TimeStep) -> None:
        if self._newest and not self._evaluating:
            self._source.handed = _Handed(*self._newest, step, self._lane.episodes[0])
            self._experiment.advance(lambda: None)

    def _act(self, step: TimeStep) -> EnvAction:
        if self._evaluating:
            action = self._players.act({0: step}, {0: self._evaluation_rng})[0].action
        else:
            action = self._agent.act()[0]
        self._newest = (step, action)
        return self._actions.to_env(action, step)


def _info(action_mask: object, valid_actions: object) -> dict[str, object]:
    return {"action_mask": action_mask, "valid_actions": valid_actions}
