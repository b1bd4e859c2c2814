"""Replay: a ring of observations, each stored once, and a ring of n-step transitions that point into it.

A row of either ring never changes once it is written, so a checkpoint saves only the new rows.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.replay.samplers import Sampler
from dopamine_lm.replay.stores import Store
from dopamine_lm.replay.text_stores import TextStateStore
from dopamine_lm.utils.machine_memory import require_memory


class Batch(NamedTuple):
    """B transitions among A actions. A loss gets them as tensors."""

    observations: Any  # [B, ...], to be passed to a network
    action_mask: Any  # [B, A] bool, true where an action is allowed
    actions: Any  # [B] int32
    rewards: Any  # [B] float32, discounted and summed over up to n steps
    discounts: Any  # [B] float32, gamma to the power of those steps, or 0 after a true ending
    next_observations: Any  # [B, ...], after those steps
    next_action_mask: Any  # [B, A] bool
    weights: Any  # [B] float32 importance weights


@dataclasses.dataclass
class _OpenEpisode:
    stack: list[int]  # the slots of the newest observations, oldest first
    waiting: list[tuple[list[int], int, float]]  # stack, action and reward of the steps short of n successors


class Replay:
    def __init__(
        self,
        store: Store,
        sampler: Sampler,
        blank: Any,
        *,
        capacity: int,
        num_actions: int,
        stack_size: int,
        horizon: int,
        gamma: float,
    ) -> None:
        self.capacity = capacity
        self._store, self._sampler = store, sampler
        self._stack_size, self._horizon, self._gamma = stack_size, horizon, gamma
        self._bytes_beside_observation = num_actions + 8 * stack_size + 28
        self._require_memory(blank)
        store.allocate(capacity)
        sampler.allocate(capacity)

        self._observation_count = 0
        self._forbidden = np.zeros((capacity, num_actions), bool)
        # Overwriting an observation evicts the transitions numbered below its entry here.
        self._evicts_below = np.zeros(capacity, np.int64)

        self._first_transition = self._transition_count = 0
        self._stacks = np.zeros((capacity, 2, stack_size), np.int32)  # before and after
        self._actions = np.zeros(capacity, np.int32)
        self._rewards = np.zeros(capacity, np.float32)
        self._discounts = np.zeros(capacity, np.float32)

        self._lanes: list[_OpenEpisode] = []

    def __len__(self) -> int:
        return self._transition_count - self._first_transition

    def begin_episode(self, lane: int, observation: Any, action_mask: np.ndarray | None) -> None:
        """Starts a lane's episode. One that is still open there counts as cut."""
        if lane == len(self._lanes):
            self._add_lane(observation)
        self._complete(self._lanes[lane], len(self._lanes[lane].waiting), terminal=False)
        padding = [self.capacity] * (self._stack_size - 1)
        self._lanes[lane].stack = [*padding, self._add_observation(observation, action_mask)]

    def add(
        self,
        lane: int,
        action: int,
        reward: float,
        observation: Any,
        action_mask: np.ndarray | None,
        terminal: bool,
        last: bool,
    ) -> None:
        """Adds a step. `terminal` stops returns and bootstrapping; `last` alone is a cut, which bootstraps."""
        episode = self._lanes[lane]
        episode.waiting.append((episode.stack, action, reward))
        episode.stack = [*episode.stack[1:], self._add_observation(observation, action_mask)]
        if terminal or last:
            self._complete(episode, len(episode.waiting), terminal)
        elif len(episode.waiting) == self._horizon:
            self._complete(episode, 1, terminal=False)

    def current_states(self) -> Any:
        """Returns what each lane acts on: [lanes, stack, ...]."""
        return self._store.take(np.array([episode.stack for episode in self._lanes]))

    def current_masks(self) -> np.ndarray:
        return self._masks(np.array([episode.stack[-1] for episode in self._lanes]))

    def sample(self, batches: int, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """Returns slots for `update_priorities`, and batches stacked on a first axis."""
        slots, weights = self._sampler.sample(self.live_rows("transitions"), (batches, batch_size), rng)
        return slots, self.transitions(slots)._replace(weights=weights)

    def transitions(self, slots: np.ndarray) -> Batch:
        stacks = np.moveaxis(self._stacks.take(slots, axis=0), -2, 0)
        states = self._store.take(stacks)  # in one call, so that texts are padded alike
        before, after = states if isinstance(states, np.ndarray) else map(states._make, zip(*states, strict=True))
        masks = self._masks(stacks[..., -1])
        actions, rewards, discounts = self._actions[slots], self._rewards[slots], self._discounts[slots]
        return Batch(before, masks[0], actions, rewards, discounts, after, masks[1], None)

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._sampler.update(slots, errors)

    def live_rows(self, ring: str) -> range:
        if ring == "transitions":
            return range(self._first_transition, self._transition_count)
        return range(max(0, self._observation_count - self.capacity), self._observation_count)

    def export_rows(self, ring: str, rows: range) -> dict[str, Any]:
        slots = np.arange(rows.start, rows.stop) % self.capacity
        exported = {name: column[slots] for name, column in self._columns(ring).items()}
        return exported | self._store.export(slots) if ring == "observations" else exported

    def restore_rows(self, ring: str, rows: range, exported: dict[str, Any]) -> None:
        slots = np.arange(rows.start, rows.stop) % self.capacity
        for name, column in self._columns(ring).items():
            column[slots] = exported[name]
        if ring == "observations":
            self._store.restore(slots, exported)

    def state(self) -> dict[str, Any]:
        """Returns everything but the rows."""
        return {
            "observation_count": self._observation_count,
            "first_transition": self._first_transition,
            "transition_count": self._transition_count,
            "lanes": [dataclasses.asdict(episode) for episode in self._lanes],
            "sampler": self._sampler.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call after `restore_rows`."""
        self._observation_count = state["observation_count"]
        self._first_transition, self._transition_count = state["first_transition"], state["transition_count"]
        self._lanes = [_OpenEpisode(**episode) for episode in state["lanes"]]
        self._sampler.restore(state["sampler"])
        numbers = np.arange(self._first_transition, self._transition_count)
        stacks = self._stacks[numbers % self.capacity, 0]
        oldest = stacks[np.arange(len(stacks)), (stacks == self.capacity).sum(axis=1)]
        np.maximum.at(self._evicts_below, oldest, numbers + 1)

    def _masks(self, slots: np.ndarray) -> np.ndarray:
        if not self._forbidden.shape[1] and isinstance(self._store, TextStateStore):
            return self._store.offered(slots)
        return ~self._forbidden.take(slots, axis=0)

    def _columns(self, ring: str) -> dict[str, np.ndarray]:
        if ring == "observations":
            return {"forbidden": self._forbidden}
        return {
            "stacks": self._stacks,
            "actions": self._actions,
            "rewards": self._rewards,
            "discounts": self._discounts,
        }

    def _require_memory(self, observation: Any) -> None:
        require_memory(self.capacity, self._store.bytes_per_observation(observation) + self._bytes_beside_observation)

    def _add_lane(self, observation: Any) -> None:
        self._require_memory(observation)  # only a real frame shows how well frames compress
        self._lanes.append(_OpenEpisode([], []))
        # A lane writes up to two observations a step, and none that an open episode needs may be overwritten.
        needed = 2 * len(self._lanes) * (self._stack_size + self._horizon)
        if self.capacity < needed:
            raise UserError(
                f"DQNAgent.replay_capacity is {self.capacity}, too small to hold the open episodes. It must "
                "be at least 2 * Runner.num_envs * (DQNAgent.stack_size + DQNAgent.update_horizon)."
            )

    def _add_observation(self, observation: Any, action_mask: np.ndarray | None) -> int:
        slot = self._observation_count % self.capacity
        self._observation_count += 1
        self._first_transition = max(self._first_transition, self._evicts_below.item(slot))
        self._store.put(slot, observation)
        self._forbidden[slot] = False if action_mask is None else ~action_mask
        return slot

    def _complete(self, episode: _OpenEpisode, count: int, terminal: bool) -> None:
        """Turns the oldest waiting steps into transitions that end at the newest observation."""
        total, discount, sums = 0.0, 1.0, []
        for _, _, reward in reversed(episode.waiting):
            total, discount = reward + self._gamma * total, discount * self._gamma
            sums.append((total, discount))
        completed, episode.waiting = episode.waiting[:count], episode.waiting[count:]
        for stack, action, _ in completed:
            total, discount = sums.pop()
            slot = self._transition_count % self.capacity
            self._transition_count += 1
            self._stacks[slot] = stack, episode.stack
            self._actions[slot] = action
            self._rewards[slot] = total
            self._discounts[slot] = 0.0 if terminal else discount
            self._evicts_below[stack[stack.count(self.capacity)]] = self._transition_count
