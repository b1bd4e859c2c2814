"""Lets the user's own loop drive one of our agents, through Dopamine's protocol."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from dopamine_lm.acting.players import Players
from dopamine_lm.core.agent import Agent
from dopamine_lm.core.evaluation import EpisodeResult
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.training.cut_share import is_cut
from dopamine_lm.utils.seeding import derive_seed


@dataclasses.dataclass
class ExternalCollector:
    """Collects the steps that the user's loop hands over, one at each call."""

    agent: Agent
    handed: tuple[Any, TimeStep, EpisodeResult] | None = None
    in_episode: bool = False

    def step(self) -> None:
        assert self.handed is not None
        action, step, so_far = self.handed
        with self.agent.learning():
            self.agent.observe(0, action, step)
        if self.agent.task.spec.writes_actions:
            self.agent.tally.add("train_cut_share", is_cut(self.agent.policy, action))
        self.in_episode = not step.last
        if step.last:
            so_far.add_to(self.agent.episodes, ())

    def state(self) -> dict[str, Any]:
        return {"in_episode": self.in_episode}

    def restore(self, state: dict[str, Any]) -> list[str]:
        return ["the episode that was open counts as cut"] if state["in_episode"] else []


class DrivenAgent:
    """The agent that `Runner.open_agent` yields. An episode is played in the `eval_mode` that it began in."""

    def __init__(
        self, env: ExternalEnv, collector: ExternalCollector, experiment: Experiment, players: Players, seed: int
    ) -> None:
        self.eval_mode = False
        self._env, self._agent, self._collector, self._experiment = env, collector.agent, collector, experiment
        self._lane = Lanes(lambda: env, 1, sys.maxsize, collector.agent.task.spec.writes_actions)
        self._evaluation_rng = np.random.default_rng(derive_seed(seed, "evaluation"))
        self._players = players
        self._evaluating = False
        self._newest: tuple[TimeStep, int] | None = None  # the open episode's last step, and our answer to it
        self._refusal: str | None = None

    @property
    def steps(self) -> int:
        """The run's training steps so far."""
        return self._agent.steps

    @property
    def finished(self) -> bool:
        """Whether `Runner.num_iterations` have ended. Training may go on."""
        return self._experiment.finished

    def begin_episode(self, observation: Any, action_mask: Any = None, valid_actions: Any = None) -> Any:
        """Returns the first action. An episode that is still open counts as cut."""
        self._env.outcome, self._newest = (observation, _info(action_mask, valid_actions)), None
        step = self._lane.reset(0, seed=-1)
        with self._deferring_signals():
            self._evaluating = self.eval_mode
            if self._evaluating:
                self._players.begin_episode(0)
            else:
                self._agent.begin(0, step)
            return self._act(step)

    def step(self, reward: float, observation: Any, action_mask: Any = None, valid_actions: Any = None) -> Any:
        """Takes the reward and observation that the last action led to, and returns the next action."""
        step = self._checked((observation, reward, False, False, _info(action_mask, valid_actions)))
        with self._deferring_signals():
            self._learn_from(step)
            return self._act(step)

    def end_episode(
        self,
        reward: float,
        terminal: bool = True,
        observation: Any = None,
        action_mask: Any = None,
        valid_actions: Any = None,
    ) -> None:
        """With `terminal=False` the episode was cut, as by a time limit, and is valued from its last observation."""
        if not terminal and valid_actions is None and self._lane.spec.lists_actions:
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
                is_consistent, self._refusal = self._refusal is None, "its `with` block has ended"
                if is_consistent:
                    self._experiment.save_progress()
        if trouble := self._experiment.trouble():
            self._experiment.say_ending(trouble)

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        if self._refusal:
            raise UserError(f"This agent cannot go on, because {self._refusal}. Call Runner.open_agent again.")
        signals = self._experiment.signals
        signals.at_once, self._refusal = False, "an earlier call failed"
        try:
            yield
            self._refusal = None
        finally:
            signals.at_once = True
        if signals.received:
            raise signals.pop_exception()

    def _checked(self, outcome: Any) -> TimeStep:
        if self._newest is None:
            raise UserError("No episode is open. Call begin_episode first.")
        self._env.outcome, self._lane.steps = outcome, self.steps
        return self._lane.step([self._newest[1]])[0]

    def _learn_from(self, step: TimeStep) -> None:
        if self._newest and not self._evaluating:
            self._collector.handed = (self._newest[1], step, EpisodeResult.of(self._lane.episodes[0], step))
            self._experiment.advance(lambda: None)

    def _act(self, step: TimeStep) -> Any:
        if self._evaluating:
            action = self._players.act({0: step}, {0: self._evaluation_rng})[0].action
        else:
            action = self._agent.act()[0]
        self._newest = (step, action)
        return step.env_action(self._lane.spec, action)


def _info(action_mask: Any, valid_actions: Any) -> dict[str, Any]:
    return {"action_mask": action_mask, "valid_actions": valid_actions}
