"""Decides which updates are due, feeds them from replay, and runs the hooks between them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.learning.hooks import Hook
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.scaler import Scaler
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.utils.tally import Tally


class UpdateSchedule(NamedTuple):
    """After `warm_up` agent steps, each `period` steps make `updates` updates due."""

    warm_up: int = 0
    period: int = 1
    updates: int = 1


@dataclasses.dataclass
class Updater:
    learner: Learner
    replay: Replay
    schedule: UpdateSchedule
    rate_schedule: Any
    hooks: Sequence[Hook]
    rng: np.random.Generator
    call_sizes: Sequence[int]  # the counts of updates that one call of the learner may make, largest first
    learned_up_to: int = 0  # the step count at the last call of `updating`
    hooks_due_since: int | None = None  # set while the hooks wait for a step that has failed

    def __post_init__(self) -> None:
        self.scaler = Scaler(self.learner, self.replay)
        for hook in self.hooks:
            if hasattr(hook, "begin_training"):
                hook.begin_training(self.learner, self.replay)

    @contextlib.contextmanager
    def updating(self, step: int, metrics: Tally) -> Iterator[None]:
        """Makes the updates that are due at this step count, while the block steps the environments.

        The batches are drawn before the block and the weights are not read in it, so timing changes nothing.
        If the block raises, the updates are finished. The hooks may read replay, so they wait for the next call.
        """
        warm_up, period, updates = self.schedule
        since, self.learned_up_to = max(self.learned_up_to, warm_up), step
        due = (step // period - since // period) * updates if len(self.replay) else 0
        self.scaler.catch_up(updates_follow=due > 0)
        label = getattr(self.learner.objective.loss, "label_replay", None)
        returns = label(self.learner, self.replay) if label and due > 0 else None
        under_way: list[Callable[[], None]] = []
        while due > 0:
            if len(under_way) == 2:  # one runs and one waits, which leaves the cores no gap
                under_way.pop(0)()
            count = next(size for size in self.call_sizes if size <= due)
            under_way.append(self._start(count, step, metrics, returns))
            due -= count
        if self.hooks_due_since is not None:
            since = self.hooks_due_since
            self.hooks_due_since = None
        try:
            yield
        finally:
            for finish in under_way:
                finish()
            self.hooks_due_since = since
        self.hooks_due_since = None
        for hook in self.hooks if step > since else ():
            hook.after_updates(self.learner, since, step)

    def _start(self, count: int, step: int, metrics: Tally, returns: np.ndarray | None) -> Callable[[], None]:
        learner, replay = self.learner, self.replay
        slots, weights = replay.sample(count * learner.batches_per_update, learner.batch_size, self.rng)
        rate_factor = self.rate_schedule.factor(step) if self.rate_schedule else 1.0
        sample = learner.read(replay, slots, weights)
        if returns is not None:
            labelled = sample.batch._replace(rewards=returns[slots], discounts=np.zeros_like(sample.batch.discounts))
            sample = sample._replace(batch=labelled)
        wait = learner.start_updates(sample, step, rate_factor)

        def finish() -> None:
            errors, scalars = wait()
            replay.update_priorities(slots, errors)
            for name, values in scalars.items():
                metrics.add(name, sum(values.tolist()), len(values))

        return finish
