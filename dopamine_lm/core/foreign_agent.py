"""Trains an agent that is written to Dopamine's protocol, as Dopamine does: one whole episode at a time."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dopamine_lm.core.evaluation import EpisodeResult, Evaluation, StopCheck
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.errors import UserError, located
from dopamine_lm.runs import bundles
from dopamine_lm.runs.checkpoint import Checkpoint, Snapshot
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally

_METHODS = ("begin_episode", "step", "end_episode")


@dataclasses.dataclass
class ForeignTraining:
    agent: Any
    lanes: Lanes
    evaluation_lanes: Lanes | None
    folder: Path  # for the agent's own files
    seed: int
    clip_rewards: bool
    info_keys: Sequence[str]

    writes_text = False

    def __post_init__(self) -> None:
        if missing := [name for name in _METHODS if not callable(getattr(self.agent, name, None))]:
            raise UserError(
                "create_agent_fn must return a new DQNAgent or an agent of Dopamine's protocol, "
                f"and {self.agent!r} has no {' or '.join(missing)}."
            )
        if self.lanes.spec.lists_actions:
            raise UserError(f"Dopamine's protocol cannot offer text actions to {self.agent!r}. It needs Discrete ones.")
        self.spec, self.tally, self.steps, self._episodes = self.lanes.spec, Tally(), 0, 0
        self.foreign_agent: str | None = type(self.agent).__name__

    def describe(self) -> str:
        return f"your own {self.foreign_agent}"

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        return began_at + training_steps

    def advance(self, until: int, check: StopCheck) -> None:
        self.agent.eval_mode = False
        outcome = self._play(self.lanes, derive_seed(self.seed, "episode", self._episodes), check)
        outcome.add_to(self.tally, self.info_keys)
        self._episodes += 1
        self.steps += outcome.length

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        outcomes, steps = [], 0
        for seed in seeds:
            if self.evaluation_lanes is None or (min_steps is not None and steps >= min_steps):
                break
            self.agent.eval_mode = True
            outcomes.append(self._play(self.evaluation_lanes, seed, check))
            steps += outcomes[-1].length
        return Evaluation(outcomes, {}, {})

    def pop_metrics(self) -> Metrics:
        return {}

    def pop_samples(self) -> list[Any]:
        return []

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        state = {"episodes": self._episodes}
        if hasattr(self.agent, "bundle_and_checkpoint"):
            self.folder.mkdir(parents=True, exist_ok=True)
            bundle = self.agent.bundle_and_checkpoint(str(self.folder), iteration)
            state["bundle"] = bundles.encode(bundle, "bundle_and_checkpoint()")
        return Snapshot({}, state, {})

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> list[str]:
        self._episodes = state["episodes"]
        self.steps = self.lanes.steps = checkpoint.manifest["steps"]
        if "bundle" not in state:
            return [f"{self.foreign_agent} had no bundle_and_checkpoint, so whatever it had learned is gone"]
        iteration, bundle = checkpoint.manifest["ends_iteration"], bundles.decode(state["bundle"])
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
                index = self.spec.action_index(action)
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
