"""Hooks, which run between updates and may change the networks, the optimizer, or the learner's n and gamma."""

from typing import Protocol

from dopamine_lm.learning.learner import Learner


class Hook(Protocol):
    """Its variables are saved in checkpoints, and so is its `state()` if it also has `restore(state)`.

    It may have `begin_training(learner, replay)`, which runs once the agent is built and before a checkpoint is loaded.
    """

    def after_updates(self, learner: Learner, previous_step: int, step: int) -> None:
        """Runs once the updates that were due between these two agent steps are complete."""


class TargetSync:
    """Moves the target network `rate` of the way to the online one, once for each `period` agent steps."""

    def __init__(self, period: int, rate: float) -> None:
        self._period, self._rate = period, rate

    def after_updates(self, learner: Learner, previous_step: int, step: int) -> None:
        if syncs := step // self._period - previous_step // self._period:
            learner.sync_target(1 - (1 - self._rate) ** syncs)
