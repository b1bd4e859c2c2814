"""Trains an agent that is written to Dopamine's protocol, as Dopamine does: one whole episode at a time."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.sources import Source
from dopamine_lm.envs.actions import NumberedActions
from dopamine_lm.envs.lanes import EpisodeResult, Lanes
from dopamine_lm.envs.observations import Observation
from dopamine_lm.errors import UserError, located
from dopamine_lm.runs import bundles
from dopamine_lm.runs.checkpoint import Checkpoint, Snapshot, State
from dopamine_lm.utils.seeding import derive_seed

_METHODS = ("begin_episode", "step", "end_episode")


class DopamineAgent(Protocol):
    """Dopamine's protocol. It may also have `bundle_and_checkpoint` and `unbundle`."""

    eval_mode: bool

    def begin_episode(self, observation: Observation) -> object:
        """Returns the first action."""

    def step(self, reward: float, observation: Observation) -> object:
        """Returns the next action."""

    def end_episode(self, reward: float) -> None:
        """Takes the last reward."""


@dataclasses.dataclass
class ForeignSource(Source):
    """Plays whole episodes on one lane, with an agent that learns and saves by itself."""

    agent: DopamineAgent
    lanes: Lanes
    evaluation_lanes: Lanes | None
    folder: Path  # for the agent's own files
    seed: int
    clip_rewards: bool
    info_keys: Sequence[str]

    def __post_init__(self) -> None:
        if missing := [name for name in _METHODS if not callable(getattr(self.agent, name, None))]:
            raise UserError(
                "create_agent_fn must return a new DQNAgent or an agent of Dopamine's protocol, "
                f"and {self.agent!r} has no {' or '.join(missing)}."
            )
        actions = self.lanes.spec.actions
        if not isinstance(actions, NumberedActions):
            raise UserError(f"Dopamine's protocol cannot offer text actions to {self.agent!r}. It needs Discrete ones.")
        super().__init__()
        self.spec = self.lanes.spec
        self.foreign_agent = type(self.agent).__name__
        self._actions = actions
        self._steps = 0
        self._episodes = 0

    @property
    def steps(self) -> int:
        return self._steps

    def describe(self) -> str:
        return f"your own {self.foreign_agent}"

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        return began_at + training_steps

    def advance(self, until: int, check: StopCheck) -> None:
        self.agent.eval_mode = False
        outcome = self._play(self.lanes, derive_seed(self.seed, "episode", self._episodes), check)
        self.episodes.add_episode(outcome.figures(self.info_keys))
        self._episodes += 1
        self._steps += outcome.length

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        outcomes = []
        steps = 0
        for seed in seeds:
            if self.evaluation_lanes is None or (min_steps is not None and steps >= min_steps):
                break
            self.agent.eval_mode = True
            outcomes.append(self._play(self.evaluation_lanes, seed, check))
            steps += outcomes[-1].length
        return Evaluation(outcomes, {}, {})

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        state: State = {"episodes": self._episodes}
        if hasattr(self.agent, "bundle_and_checkpoint"):
            self.folder.mkdir(parents=True, exist_ok=True)
            bundle = self.agent.bundle_and_checkpoint(str(self.folder), iteration)
            state["bundle"] = bundles.encode(bundle, "bundle_and_checkpoint()")
        return Snapshot({}, state, {})

    def restore(self, checkpoint: Checkpoint, state: State) -> list[str]:
        self._episodes = state["episodes"]
        self._steps = checkpoint.manifest["steps"]
        self.lanes.steps = self._steps
        if "bundle" not in state:
            return [f"{self.foreign_agent} had no bundle_and_checkpoint, so whatever it had learned is gone"]
        iteration = checkpoint.manifest["ends_iteration"]
        bundle = bundles.decode(state["bundle"])
        if not hasattr(self.agent, "unbundle") or not self.agent.unbundle(str(self.folder), iteration, bundle):
            raise UserError(
                f"{self.foreign_agent}.unbundle is missing or did not return True for iteration {iteration} in "
                f"{self.folder}. We will not restart the run from zero: mend that, or use a new base_dir."
            )
        return []

    def _play(self, lanes: Lanes, seed: int, check: StopCheck) -> EpisodeResult:
        step = lanes.reset(0, seed)
        fingerprints = [step.fingerprint()]
        action = self.agent.begin_episode(step.raw_observation)
        while True:
            check()
            with located(f"{self.foreign_agent}'s choice"):
                index = self._actions.number_of(action)
            step = lanes.step([index])[0]
            fingerprints.append(step.fingerprint())
            reward = step.clipped_reward if self.clip_rewards else step.reward
            if step.last or step.terminal:
                self.agent.end_episode(reward)
                if step.last:
                    return EpisodeResult.of(lanes.episodes[0], step, fingerprints)
                action = self.agent.begin_episode(step.raw_observation)  # a life was lost
            else:
                action = self.agent.step(reward, step.raw_observation)
