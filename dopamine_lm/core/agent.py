"""An agent in training: its policy acts, its recorder fills replay, and its updater learns from replay."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.task import Task
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.learning.part_state import restore_part, state_of
from dopamine_lm.learning.updater import Updater
from dopamine_lm.replay.chunks import restore_chunks
from dopamine_lm.runs.checkpoint import Chunks
from dopamine_lm.utils.tally import Tally


@dataclasses.dataclass(eq=False)
class Agent:
    task: Task
    policy: Policy
    recorder: Recorder
    updater: Updater
    parts: Mapping[str, Any]  # by role: the loss, the exploration rule, the hooks and whatever else may have state
    noise_seed: int

    def __post_init__(self) -> None:
        self.steps, self.exploration = 0, self.parts["exploration"]
        self.learner, self.replay, self.rng = self.updater.learner, self.updater.replay, self.updater.rng
        self.tally = Tally()  # the learner's metrics since the last iteration
        self.episodes = Tally()  # the returns and lengths of the episodes that ended since then
        self.samples: list[dict[str, Any]] = []  # the texts that have been scored, and not logged yet

    def begin(self, lane: int, first: TimeStep) -> None:
        if hasattr(self.exploration, "begin_episode"):
            self.exploration.begin_episode(lane)
        self.recorder.begin(lane, first)
        self._count_truncated(lane)

    def act(self) -> list[Any]:
        """Returns an action for each lane."""
        try:
            return self.policy.act(self.recorder.memories, self.exploration, self.rng, self.steps, self.noise_seed)[0]
        except UserError as error:
            raise UserError(f"Training stopped at step {self.steps}: {error}") from None

    def observe(self, lane: int, action: Any, step: TimeStep) -> None:
        self.recorder.add(lane, action, step)
        self.steps += 1
        self._count_truncated(lane)

    def learning(self) -> contextlib.AbstractContextManager[None]:
        """Makes the updates that are due, while the block steps the lanes."""
        return self.updater.updating(self.steps, self.tally)

    def learn(self) -> None:
        with self.learning():
            pass

    def state(self) -> dict[str, Any]:
        """Returns everything but the online weights and replay's rows."""
        return {
            "steps": self.steps,
            "learned_up_to": self.updater.learned_up_to,
            "rng": self.rng.bit_generator.state,
            "tally": self.tally.state(),
            "learner": self.learner.state(),
            "scaler": self.updater.scaler.state(),
            "parts": {role: state_of(part) for role, part in self.parts.items()},
            "text_caches": [cache.state() for cache in self.task.caches],
            **self.recorder.state(),
        }

    def restore(self, state: dict[str, Any], replay_chunks: Chunks) -> None:
        self.steps, self.updater.learned_up_to = state["steps"], state["learned_up_to"]
        self.rng.bit_generator.state = state["rng"]
        self.tally = Tally(state["tally"])
        self.learner.restore(state["learner"])
        self.updater.scaler.restore(state["scaler"])
        restore_chunks(self.replay, replay_chunks)
        self.replay.restore(state["replay"])
        for cache, saved in zip(self.task.caches, state["text_caches"], strict=True):
            cache.restore(saved)
        for role, part in self.parts.items():
            restore_part(part, state["parts"][role])
        self.recorder.restore(state)

    def _count_truncated(self, lane: int) -> None:
        if self.task.caches and (count := self.task.truncated_texts(self.recorder.memories[lane].stack)):
            self.tally.add("truncated_texts", count)
