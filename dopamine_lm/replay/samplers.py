"""Chooses which transitions to learn from. B is the batch size.

Transitions are numbered as they are completed. Number n lies in slot n % capacity.
"""

from typing import Protocol

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, PositiveCount
from dopamine_lm.errors import UserError, warn
from dopamine_lm.replay.sum_tree import SumTree
from dopamine_lm.runs.checkpoint import State

_SMALLEST_ERROR = 1e-10  # keeps every transition reachable, and its weight finite


class Sampler(Protocol):
    """Draws batches from the transitions that replay holds."""

    def allocate(self, capacity: int) -> None:
        """Prepares for a replay of this many slots. It is called once, before the other methods."""

    def sample(self, live: range, shape: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws among the transitions numbered in `live`. Returns slots and importance weights, both [batches, B]."""

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Takes in the loss's errors on the transitions in these slots. Both are [batches, B]."""

    def state(self) -> State:
        """Returns what a checkpoint needs."""

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""


@configurable()
class UniformSampler:
    """Draws every transition with the same probability, with replacement, as DQN does."""

    def __init__(self) -> None:
        self._capacity = 0

    def allocate(self, capacity: int) -> None:
        """Notes how many slots there are."""
        self._capacity = capacity

    def sample(self, live: range, shape: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns slots, and weights of 1, both [batches, B]."""
        slots = rng.integers(live.start, live.stop, shape) % self._capacity
        return slots, np.ones(shape, np.float32)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Errors do not matter to uniform sampling."""

    def state(self) -> State:
        """Returns nothing to save."""
        return {}

    def restore(self, state: State) -> None:
        """There is no state."""


@configurable()
class RecentSampler(UniformSampler):
    """Draws half of each batch from the `newest` transitions, so that large logs in replay do not drown those."""

    def __init__(self, newest: PositiveCount = 20_000) -> None:
        self._newest = newest

    def sample(self, live: range, shape: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns slots, and weights of 1, both [batches, B]."""
        slots, weights = super().sample(live, shape, rng)
        recent, _ = super().sample(live[-self._newest :], shape, rng)
        slots[:, ::2] = recent[:, ::2]
        return slots, weights


@configurable()
class RolloutSampler:
    """Deals out the transitions that came since the last updates, in shuffled epochs, and never an older one."""

    def __init__(self) -> None:
        self._rollout = range(0)
        self._undealt = np.zeros(0, np.int64)
        self.skips_overwritten = False  # a server sets it, because episodes that clients abandon take up rows too

    def allocate(self, capacity: int) -> None:
        """Notes how many slots there are."""
        self._capacity = capacity

    def rollout(self, live: range) -> np.ndarray:
        """Returns the [N] slots of the newest rollout, oldest first. Any new transitions make a new rollout."""
        if live.stop > self._rollout.stop:
            self._rollout = range(self._rollout.stop, live.stop)
            self._undealt = self._undealt[:0]
        if self._rollout.start < live.start:
            if not self.skips_overwritten:
                raise UserError(
                    f"DQNAgent.replay_capacity, {self._capacity:,}, cannot hold a rollout of {len(self._rollout):,} "
                    "steps. Make it more than twice DQNAgent.update_period plus min_replay_history."
                )
            warn("Steps of a rollout were overwritten before they were learned from. Raise DQNAgent.replay_capacity.")
            self._rollout = live
            self._undealt = self._undealt[:0]
        return np.arange(self._rollout.start, self._rollout.stop) % self._capacity

    def sample(self, live: range, shape: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the next slots of the shuffled rollout, and weights of 1, both [batches, B]."""
        slots = self.rollout(live)
        count = shape[0] * shape[1]
        epochs = [rng.permutation(slots) for _ in range(len(self._undealt), count, len(slots))]
        deck = np.concatenate([self._undealt, *epochs])
        self._undealt = deck[count:]
        return deck[:count].reshape(shape), np.ones(shape, np.float32)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Errors do not matter to it."""

    def state(self) -> State:
        """Returns the rollout's bounds and the rest of its epoch, for a checkpoint."""
        return {"rollout": [self._rollout.start, self._rollout.stop], "undealt": self._undealt}

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""
        self._rollout = range(*state["rollout"])
        self._undealt = state["undealt"]


@configurable()
class PrioritizedSampler:
    """Stratified proportional sampling (Schaul et al. 2016). The defaults are Dopamine's.

    Args:
        priority_exponent: a transition's priority is its loss to this power.
        importance_exponent: a transition's weight is priority ** -exponent, divided by the batch's largest weight.
    """

    def __init__(self, priority_exponent: Fraction = 0.5, importance_exponent: Fraction = 0.5) -> None:
        self._priority_exponent = priority_exponent
        self._importance_exponent = importance_exponent
        self._largest_priority = 1.0
        self._known = range(0)  # the numbers of the transitions that are in the tree

    def allocate(self, capacity: int) -> None:
        """Makes the tree of priorities."""
        self._capacity = capacity
        self._tree = SumTree(capacity)

    def sample(self, live: range, shape: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns slots and importance weights, both [batches, B]. A batch draws once from each of B equal strata."""
        self._catch_up(live)
        strata = (np.arange(shape[1]) + rng.random(shape)) / shape[1]
        masses = strata.ravel() * self._tree.total
        slots = self._tree.find(masses).reshape(shape)
        weights = self._tree.priorities[slots] ** -self._importance_exponent
        weights /= weights.max(axis=1, keepdims=True)
        return slots, weights.astype(np.float32)

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Sets the priorities of these slots from their errors. Both are [batches, B]."""
        priorities = (np.abs(errors.astype(np.float64)) + _SMALLEST_ERROR) ** self._priority_exponent
        self._largest_priority = max(self._largest_priority, float(priorities.max()))
        self._tree.set(slots.ravel(), priorities.ravel())

    def state(self) -> State:
        """Returns the priorities, for a checkpoint."""
        return {
            "known": [self._known.start, self._known.stop],
            "priorities": self._tree.priorities[self._slots(self._known.start, self._known.stop)],
            "largest_priority": self._largest_priority,
        }

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""
        self._known = range(*state["known"])
        self._largest_priority = state["largest_priority"]
        self._tree.set(self._slots(*state["known"]), state["priorities"])

    def _catch_up(self, live: range) -> None:
        """Forgets evicted transitions, and gives new ones the largest priority seen."""
        evicted = self._slots(self._known.start, min(self._known.stop, live.start))
        added = self._slots(max(self._known.stop, live.start), live.stop)
        self._tree.priorities[evicted] = 0
        self._tree.priorities[added] = self._largest_priority
        changed = np.concatenate([evicted, added])
        self._tree.set(changed, self._tree.priorities[changed])
        self._known = live

    def _slots(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self._capacity
