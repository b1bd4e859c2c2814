"""The replay buffer. It stores each step once, and makes frame stacks and n-step returns when it samples.

There are two rings. A row of `steps` holds an observation, the action and reward that led to it, and the slot of the
observation before. A row of `windows` names the first of `window_length` consecutive steps, and is added once they
have all happened or their episode has ended. Rows never change, so a checkpoint saves only the new ones.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.replay.batches import Batch, Window
from dopamine_lm.replay.samplers import Sampler
from dopamine_lm.replay.stores import Store, index_states
from dopamine_lm.utils.machine_memory import machine_bytes, require_memory

_BYTES_PER_ROW = 32  # beside the observation and its mask


@dataclasses.dataclass
class _OpenEpisode:
    newest: int  # the slot of its last observation
    waiting: list[int]  # the slots of the steps whose windows are not complete yet


class Steps(NamedTuple):
    """Rows of the `steps` ring, oldest first."""

    slots: np.ndarray
    previous: np.ndarray  # the slot of the observation before, or the capacity where an episode begins
    rewards: np.ndarray
    terminals: np.ndarray


class Replay:
    """Holds the last `capacity` steps of all lanes, and reads them back as n-step transitions or as windows.

    Args:
        store: keeps the observations.
        sampler: chooses which transitions to learn from.
        num_actions: A, or 0 where each state lists its own.
        stack_size: how many observations make a state.
        window_length: the most steps that will be read after a state.
    """

    hides_variables = True  # it has none, and a search through it would be slow

    def __init__(
        self, store: Store, sampler: Sampler, *, capacity: int, num_actions: int, stack_size: int, window_length: int
    ) -> None:
        self.capacity, self.window_length = capacity, window_length
        self._store, self.sampler, self._stack_size, self._num_actions = store, sampler, stack_size, num_actions
        self._require_memory(store.blank)
        store.allocate(capacity)
        sampler.allocate(capacity)

        self._step_count = 0
        self._forbidden = np.zeros((capacity, num_actions), bool)
        self._actions = np.zeros(capacity, np.int32)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminals = np.zeros(capacity, bool)
        self._previous = np.zeros(capacity + 1, np.int32)
        self._previous[capacity] = capacity  # the store's blank slot comes before every episode

        self._first_window = self._window_count = 0
        self._first_steps = np.zeros(capacity, np.int32)

        # These two follow from the rows, and are not saved.
        self._onward = np.zeros(capacity, np.int32)  # a step's successor, or itself where a return stops
        self._evicts_below = np.zeros(capacity, np.int64)  # overwriting a step evicts the windows numbered below this

        self._lanes: list[_OpenEpisode] = []

    def __len__(self) -> int:
        return self._window_count - self._first_window

    @property
    def num_lanes(self) -> int:
        """How many lanes have begun an episode."""
        return len(self._lanes)

    def begin_episode(self, lane: int, observation: Any, action_mask: np.ndarray | None) -> None:
        """Starts a lane's episode. One that is still open there counts as cut."""
        if lane == len(self._lanes):
            self._add_lane(observation)
        self.cut(lane)
        self._lanes[lane].newest = self._add_step(self.capacity, 0, 0.0, observation, action_mask, False)

    def cut(self, lane: int) -> None:
        """Makes all of a lane's steps available. Their returns bootstrap from its newest observation."""
        self._complete(self._lanes[lane], len(self._lanes[lane].waiting))

    def renew(self, lane: int, oldest: int) -> None:
        """Copies a slow lane's frame stack to new rows, if it needs one that came more than `oldest` rows ago."""
        episode = self._lanes[lane]
        first = self._previous[episode.waiting[0]] if episode.waiting else episode.newest
        needed, stack = (each[each != self.capacity] for each in self._stacks(np.array([first, episode.newest])))
        if (self._step_count - 1 - needed[0]) % self.capacity > oldest:
            self.cut(lane)
            episode.newest = self.capacity
            for slot in stack.tolist():
                observation, mask = self._store.get(slot), ~self._forbidden[slot]
                episode.newest = self._add_step(episode.newest, 0, 0.0, observation, mask, False)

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
        self._extend(self._lanes[lane], action, reward, observation, action_mask, terminal, last)

    def sample(self, batches: int, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots of windows and their importance weights, both [batches, batch_size]."""
        return self.sampler.sample(self.live_rows("windows"), (batches, batch_size), rng)

    def transitions(self, slots: np.ndarray, horizon: int, gamma: float) -> Batch:
        """Returns the first `horizon` steps of each window as one transition, without weights."""
        first = last = self._first_steps.take(slots)
        returns, discounts = self._rewards.take(first), np.full(slots.shape, gamma, np.float32)
        if horizon > 1:
            steps, valid = self._follow(first, horizon)
            powers = gamma ** np.arange(horizon + 1)
            returns = np.einsum("t,t...", powers[:-1], self._rewards.take(steps) * valid).astype(np.float32)
            last, discounts = steps[-1], powers.take(valid.sum(axis=0)).astype(np.float32)
        discounts[self._terminals.take(last)] = 0
        ends = np.array([self._previous.take(first), last])
        states, masks = self._states(ends), self._masks(ends)  # both ends at once, so that texts are padded alike
        before, after = index_states(states, 0), index_states(states, 1)
        return Batch(before, masks[0], self._actions.take(first), returns, discounts, after, masks[1], None)

    def windows(self, slots: np.ndarray, length: int) -> Window:
        """Returns the first `length` steps of each window. Their time axis comes just before the batch's."""
        steps, valid = self._follow(self._first_steps.take(slots), length)
        seen = np.concatenate([self._previous.take(steps[:1]), steps])
        seen, steps, valid = (np.moveaxis(array, 0, -2) for array in (seen, steps, valid))
        rewards, terminals = self._rewards.take(steps) * valid, self._terminals.take(steps) & valid
        return Window(self._states(seen), self._masks(seen), self._actions.take(steps), rewards, terminals, valid)

    def steps(self, rows: range) -> Steps:
        slots = np.arange(rows.start, rows.stop) % self.capacity
        return Steps(slots, self._previous[slots], self._rewards[slots], self._terminals[slots])

    def largest_reward(self, rows: range) -> float:
        return float(abs(self._rewards.take(np.arange(rows.start, rows.stop) % self.capacity)).max())

    def observations(self, slots: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
        """Returns the array at this path in each of these observations."""
        store: Any = self._store
        for name in path:
            store = store.entry(name)
        return store.take(slots)

    def newest_slots(self) -> set[int]:
        """Returns the slot of each lane's newest observation."""
        return {episode.newest for episode in self._lanes}

    def following(self, slots: np.ndarray) -> np.ndarray:
        """Returns, for each of these windows, the index of the one that begins a step later in its episode, or -1."""
        steps = self._first_steps.take(slots)
        after = dict(zip(self._previous.take(steps).tolist(), range(len(steps)), strict=True))
        return np.array([after.get(step, -1) for step in steps.tolist()])

    def take_over(self, other: "Replay") -> None:
        """Adds the steps of a replay that may have another capacity and window length, an episode at a time."""
        live, waiting = other.live_rows("windows"), (slot for each in other._lanes for slot in each.waiting)
        learned_from = {*other._first_steps[np.arange(live.start, live.stop) % other.capacity].tolist(), *waiting}
        episodes: dict[int, list[int]] = {}  # by the slot of the newest row
        for slot in (row % other.capacity for row in other.live_rows("steps")):
            episodes[slot] = episodes.pop(other._previous.item(slot), [])
            episodes[slot].append(slot)
        for slots in episodes.values():
            episode = _OpenEpisode(self.capacity, [])
            # Where an episode's beginning has been overwritten, its first rows only fill the frame stack.
            context = 1 if other._previous[slots[0]] == other.capacity else self._stack_size
            for index, slot in enumerate(slots):
                step = (other._actions[slot], other._rewards[slot], other._store.get(slot), ~other._forbidden[slot])
                if index >= context and slot in learned_from:
                    self._extend(episode, *step, other._terminals[slot], False)
                else:
                    self._complete(episode, len(episode.waiting))
                    episode.newest = self._add_step(episode.newest, *step, other._terminals[slot])
            self._complete(episode, len(episode.waiting))

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self.sampler.update(slots, errors)

    def open_episodes(self) -> list[tuple[tuple[Any, ...], np.ndarray]]:
        """Returns each lane's newest stack of observations, as they were added, and its action mask."""
        newest = np.array([episode.newest for episode in self._lanes], np.int32)
        stacks = [tuple(map(self._store.get, stack)) for stack in self._stacks(newest).tolist()]
        return list(zip(stacks, ~self._forbidden[newest], strict=True))

    def live_rows(self, ring: str) -> range:
        if ring == "windows":
            return range(self._first_window, self._window_count)
        return range(max(0, self._step_count - self.capacity), self._step_count)

    def export_rows(self, ring: str, rows: range) -> dict[str, Any]:
        slots = np.arange(rows.start, rows.stop) % self.capacity
        exported = {name: column[slots] for name, column in self._columns(ring).items()}
        return exported | self._store.export(slots) if ring == "steps" else exported

    def restore_rows(self, ring: str, rows: range, exported: dict[str, Any]) -> None:
        slots = np.arange(rows.start, rows.stop) % self.capacity
        for name, column in self._columns(ring).items():
            column[slots] = exported[name]
        if ring == "steps":
            self._store.restore(slots, exported)

    def state(self) -> dict[str, Any]:
        """Returns everything but the rows."""
        return {
            "capacity": self.capacity,
            "step_count": self._step_count,
            "first_window": self._first_window,
            "window_count": self._window_count,
            "lanes": [dataclasses.asdict(episode) for episode in self._lanes],
            "sampler": self.sampler.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call after `restore_rows`."""
        self._step_count = state["step_count"]
        self._first_window, self._window_count = state["first_window"], state["window_count"]
        self._lanes = [_OpenEpisode(**episode) for episode in state["lanes"]]
        self.sampler.restore(state["sampler"])

        numbers = np.arange(self._first_window, self._window_count)
        firsts = self._first_steps[numbers % self.capacity]
        stacks = self._stacks(self._previous[firsts])
        oldest = stacks[np.arange(len(stacks)), (stacks == self.capacity).sum(axis=1)]
        np.maximum.at(self._evicts_below, oldest, numbers + 1)

        steps = np.concatenate([firsts, np.array([slot for each in self._lanes for slot in each.waiting], np.int32)])
        self._onward[steps] = steps
        continuing = steps[~self._terminals[self._previous[steps]]]
        self._onward[self._previous[continuing]] = continuing

    def _follow(self, first: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots of `length` steps on a new first axis, and which of them are before the episode's end."""
        if not 1 <= length <= self.window_length:
            raise UserError(f"Replay's windows have up to {self.window_length} steps, and {length} were asked for.")
        steps = np.empty((length, *first.shape), np.int32)
        steps[0] = first
        for index in range(1, length):
            steps[index] = self._onward.take(steps[index - 1])
        valid = np.ones(steps.shape, bool)
        valid[1:] = steps[1:] != steps[:-1]
        return steps, valid

    def _stacks(self, newest: np.ndarray) -> np.ndarray:
        stacks = np.empty((*newest.shape, self._stack_size), np.int32)
        stacks[..., -1] = newest
        for index in range(self._stack_size - 1, 0, -1):
            stacks[..., index - 1] = self._previous.take(stacks[..., index])
        return stacks

    def _states(self, slots: np.ndarray) -> Any:
        return self._store.take(self._stacks(slots))

    def _masks(self, slots: np.ndarray) -> np.ndarray:
        if self._num_actions:
            return ~self._forbidden.take(slots, axis=0)
        return self._store.offered(slots)  # the states list their own actions

    def _columns(self, ring: str) -> dict[str, np.ndarray]:
        if ring == "windows":
            return {"first_steps": self._first_steps}
        return {
            "forbidden": self._forbidden,
            "actions": self._actions,
            "rewards": self._rewards,
            "terminals": self._terminals,
            "previous": self._previous,
        }

    def _require_memory(self, observation: Any) -> None:
        row_bytes = self._store.bytes_per_observation(observation) + self._num_actions + _BYTES_PER_ROW
        advice = f"Set DQNAgent.replay_capacity well below {machine_bytes() // row_bytes:,}."
        require_memory(self.capacity * row_bytes, f"A replay of {self.capacity:,} observations needs about", advice)

    def _add_lane(self, observation: Any) -> None:
        self._require_memory(observation)  # only a real frame shows how well frames compress
        self._lanes.append(_OpenEpisode(self.capacity, []))
        # A lane writes up to two rows a step, and none that an open episode needs may be overwritten.
        if self.capacity < 2 * len(self._lanes) * (self._stack_size + self.window_length):
            raise UserError(
                f"DQNAgent.replay_capacity is {self.capacity}, too small to hold the open episodes. It must be at "
                "least 2 * Runner.num_envs * (DQNAgent.stack_size + DQNAgent.update_horizon or the loss's window)."
            )

    def _extend(
        self, episode: _OpenEpisode, action: int, reward: float, observation: Any, mask: Any, terminal: bool, last: bool
    ) -> None:
        episode.newest = self._add_step(episode.newest, action, reward, observation, mask, terminal)
        if episode.waiting:
            self._onward[episode.waiting[-1]] = episode.newest
        episode.waiting.append(episode.newest)
        if terminal or last:
            self._complete(episode, len(episode.waiting))
        elif len(episode.waiting) == self.window_length:
            self._complete(episode, 1)

    def _add_step(
        self, previous: int, action: int, reward: float, observation: Any, mask: np.ndarray | None, terminal: bool
    ) -> int:
        slot = self._step_count % self.capacity
        self._step_count += 1
        self._first_window = max(self._first_window, self._evicts_below.item(slot))
        self._store.put(slot, observation)
        self._forbidden[slot] = False if mask is None else ~mask
        self._actions[slot], self._rewards[slot], self._terminals[slot] = action, reward, terminal
        self._previous[slot], self._onward[slot] = previous, slot
        return slot

    def _complete(self, episode: _OpenEpisode, count: int) -> None:
        """Adds the windows that begin with the episode's oldest `count` waiting steps."""
        for first in episode.waiting[:count]:
            self._first_steps[self._window_count % self.capacity] = oldest = first
            self._window_count += 1
            for _ in range(self._stack_size):
                if (before := self._previous.item(oldest)) != self.capacity:
                    oldest = before
            self._evicts_below[oldest] = self._window_count
        del episode.waiting[:count]
