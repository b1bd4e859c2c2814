"""The replay buffer. It stores each step once, and makes frame stacks and n-step returns when it samples.

There are two rings. A row of `steps` holds an observation, the action and reward that led to it, and the slot of the
observation before. A row of `windows` names the first of `window_length` consecutive steps, and is added once they
have all happened or their episode has ended. Rows never change, so a checkpoint saves only the new ones.

An episode of three actions, with a `window_length` of 2:

    slot in `steps`   0     1     2     3
    observation       s0    s1    s2    s3
    action, reward    -     a0    a1    a2     (what led to the observation)
    previous          none  0     1     2
    onward            -     2     3     3      (the last step points to itself)

Its windows have the first steps 1, 2 and 3. The first is the transition (s0, a0, r0 + gamma * r1, s2).

A is the number of actions, B the batch size, and T the length of a window.
"""

import dataclasses
from typing import NamedTuple, cast

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.replay.batches import Batch, Window
from dopamine_lm.replay.samplers import Sampler
from dopamine_lm.replay.stores import DictStore, Observation, Stack, States, Store, index_states
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.machine_memory import machine_bytes, require_memory

_BYTES_PER_ROW = 32  # beside the observation and its mask


@dataclasses.dataclass
class _OpenEpisode:
    """Where the episode that a lane is playing stands in the `steps` ring."""

    newest: int  # the slot of its last observation
    waiting: list[int]  # the slots of the steps whose windows are not complete yet


class Steps(NamedTuple):
    """N rows of the `steps` ring, oldest first. Each field is [N]."""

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
        self.capacity = capacity
        self.window_length = window_length
        self._store = store
        self.sampler = sampler
        self._stack_size = stack_size
        self._num_actions = num_actions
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

        self._first_window = 0
        self._window_count = 0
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

    def begin_episode(self, lane: int, observation: Observation, action_mask: np.ndarray | None) -> None:
        """Starts a lane's episode. One that is still open there counts as cut. The mask is [A] bool, or None."""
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
        first_stack, newest_stack = self._stacks(np.array([first, episode.newest]))
        oldest_needed = first_stack[first_stack != self.capacity][0]
        age = (self._step_count - 1 - oldest_needed) % self.capacity
        if age > oldest:
            self.cut(lane)
            episode.newest = self.capacity
            for slot in newest_stack[newest_stack != self.capacity].tolist():
                observation = self._store.get(slot)
                mask = ~self._forbidden[slot]
                episode.newest = self._add_step(episode.newest, 0, 0.0, observation, mask, False)

    def add(
        self,
        lane: int,
        action: int,
        reward: float,
        observation: Observation,
        action_mask: np.ndarray | None,
        terminal: bool,
        last: bool,
    ) -> None:
        """Adds an action, and the step that followed. Its mask is [A] bool, or None to allow every action.

        `terminal` stops returns and bootstrapping; `last` alone is a cut, which bootstraps.
        """
        self._extend(self._lanes[lane], action, reward, observation, action_mask, terminal, last)

    def sample(self, batches: int, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots of windows and their importance weights, both [batches, batch_size]."""
        return self.sampler.sample(self.live_rows("windows"), (batches, batch_size), rng)

    def transitions(self, window_slots: np.ndarray, horizon: int, gamma: float) -> Batch:
        """Returns the first `horizon` steps of each window as one transition, without weights.

        With k ≤ `horizon` steps before the episode's end, the reward is Σ γᵗ rₜ over those, and the discount is γᵏ, or
        0 after a true ending. `window_slots` is [..., B], and every array of the batch begins with those axes.
        """
        first = self._first_steps.take(window_slots)  # like `last` and `steps`, these are slots of the `steps` ring
        last = first
        returns = self._rewards.take(first)
        discounts = np.full(first.shape, gamma, np.float32)
        if horizon > 1:
            steps, valid = self._follow(first, horizon)
            powers = gamma ** np.arange(horizon + 1)
            rewards = self._rewards.take(steps) * valid
            returns = np.einsum("t,t...", powers[:-1], rewards).astype(np.float32)  # sums over the steps
            last = steps[-1]
            step_counts = valid.sum(axis=0)
            discounts = powers.take(step_counts).astype(np.float32)
        discounts[self._terminals.take(last)] = 0
        ends = np.array([self._previous.take(first), last])
        states = self._states(ends)  # both ends at once, so that texts are padded alike
        masks = self._masks(ends)
        return Batch(
            observations=index_states(states, 0),
            action_mask=masks[0],
            actions=self._actions.take(first),
            rewards=returns,
            discounts=discounts,
            next_observations=index_states(states, 1),
            next_action_mask=masks[1],
            weights=None,
        )

    def windows(self, slots: np.ndarray, length: int) -> Window:
        """Returns the first `length` steps of each window. Slots [..., B] give actions [..., T, B], and so on."""
        steps, valid = self._follow(self._first_steps.take(slots), length)
        seen = np.concatenate([self._previous.take(steps[:1]), steps])
        seen = np.moveaxis(seen, 0, -2)
        steps = np.moveaxis(steps, 0, -2)
        valid = np.moveaxis(valid, 0, -2)
        rewards = self._rewards.take(steps) * valid
        terminals = self._terminals.take(steps) & valid
        return Window(self._states(seen), self._masks(seen), self._actions.take(steps), rewards, terminals, valid)

    def steps(self, rows: range) -> Steps:
        """Returns these rows of the `steps` ring, without their observations and actions."""
        slots = np.arange(rows.start, rows.stop) % self.capacity
        return Steps(slots, self._previous[slots], self._rewards[slots], self._terminals[slots])

    def largest_reward(self, rows: range) -> float:
        """Returns the largest absolute reward in these rows of the `steps` ring."""
        slots = np.arange(rows.start, rows.stop) % self.capacity
        return float(abs(self._rewards.take(slots)).max())

    def observations(self, slots: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
        """Maps [N] slots of steps to [N, ...]: the array at this path of dict keys in each observation."""
        store = self._store
        for name in path:
            store = cast(DictStore, store).entry(name)
        return store.take(slots)

    def newest(self, lane: int) -> Observation:
        """Returns a lane's newest observation, as it was added."""
        return self._store.get(self._lanes[lane].newest)

    def newest_slots(self) -> set[int]:
        """Returns the slot of each lane's newest observation."""
        return {episode.newest for episode in self._lanes}

    def following(self, slots: np.ndarray) -> np.ndarray:
        """Maps [N] slots of windows to [N] indices into them: of the episode's next window, or -1 for none."""
        steps = self._first_steps.take(slots)
        starts = self._previous.take(steps).tolist()
        window_from = {start: index for index, start in enumerate(starts)}
        return np.array([window_from.get(step, -1) for step in steps.tolist()])

    def take_over(self, other: "Replay") -> None:
        """Adds the steps of a replay that may have another capacity and window length, an episode at a time."""
        live = other.live_rows("windows")
        window_slots = np.arange(live.start, live.stop) % other.capacity
        learned_from = {*other._first_steps[window_slots].tolist(), *other._waiting_slots()}
        episodes: dict[int, list[int]] = {}  # by the slot of the newest row
        for row in other.live_rows("steps"):
            slot = row % other.capacity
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
        """Tells the sampler the loss's errors on these windows. Both are [batches, B]."""
        self.sampler.update(slots, errors)

    def open_episodes(self) -> list[tuple[Stack, np.ndarray]]:
        """Returns each lane's newest stack of observations, as they were added, and its [A] action mask."""
        newest = np.array([episode.newest for episode in self._lanes], np.int32)
        stacks = [tuple(map(self._store.get, stack)) for stack in self._stacks(newest).tolist()]
        return list(zip(stacks, ~self._forbidden[newest], strict=True))

    def live_rows(self, ring: str) -> range:
        """Returns the numbers of the rows that "steps" or "windows" still holds. Row n is in slot n % capacity."""
        if ring == "windows":
            return range(self._first_window, self._window_count)
        return range(max(0, self._step_count - self.capacity), self._step_count)

    def export_rows(self, ring: str, rows: range) -> State:
        """Returns these rows of a ring, in a form that a checkpoint can store."""
        slots = np.arange(rows.start, rows.stop) % self.capacity
        exported = {name: column[slots] for name, column in self._columns(ring).items()}
        if ring == "steps":
            exported |= self._store.export(slots)
        return exported

    def restore_rows(self, ring: str, rows: range, exported: State) -> None:
        """Takes what `export_rows` returned."""
        slots = np.arange(rows.start, rows.stop) % self.capacity
        for name, column in self._columns(ring).items():
            column[slots] = exported[name]
        if ring == "steps":
            self._store.restore(slots, exported)

    def state(self) -> State:
        """Returns everything but the rows."""
        return {
            "capacity": self.capacity,
            "step_count": self._step_count,
            "first_window": self._first_window,
            "window_count": self._window_count,
            "lanes": [dataclasses.asdict(episode) for episode in self._lanes],
            "sampler": self.sampler.state(),
        }

    def restore(self, state: State) -> None:
        """Takes what `state` returned. Call it after `restore_rows`."""
        self._step_count = state["step_count"]
        self._first_window = state["first_window"]
        self._window_count = state["window_count"]
        self._lanes = [_OpenEpisode(**episode) for episode in state["lanes"]]
        self.sampler.restore(state["sampler"])

        numbers = np.arange(self._first_window, self._window_count)
        firsts = self._first_steps[numbers % self.capacity]
        stacks = self._stacks(self._previous[firsts])
        blanks = (stacks == self.capacity).sum(axis=1)
        oldest = stacks[np.arange(len(stacks)), blanks]
        np.maximum.at(self._evicts_below, oldest, numbers + 1)

        steps = np.concatenate([firsts, np.array(self._waiting_slots(), np.int32)])
        self._onward[steps] = steps
        continuing = steps[~self._terminals[self._previous[steps]]]
        self._onward[self._previous[continuing]] = continuing

    def _waiting_slots(self) -> list[int]:
        return [slot for episode in self._lanes for slot in episode.waiting]

    def _follow(self, first: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots of `length` steps on a new first axis, and which of them are before the episode's end."""
        if not 1 <= length <= self.window_length:
            raise UserError(f"Replay's windows have up to {self.window_length} steps, and {length} were asked for.")
        steps = np.empty((length, *first.shape), np.int32)
        steps[0] = first
        for index in range(1, length):
            steps[index] = self._onward.take(steps[index - 1])
        valid = np.ones(steps.shape, bool)
        valid[1:] = steps[1:] != steps[:-1]  # an episode's last step leads to itself
        return steps, valid

    def _stacks(self, newest: np.ndarray) -> np.ndarray:
        """Maps slots [...] to the slots [..., stack] of the frame stacks that end in them."""
        stacks = np.empty((*newest.shape, self._stack_size), np.int32)
        stacks[..., -1] = newest
        for index in range(self._stack_size - 1, 0, -1):
            stacks[..., index - 1] = self._previous.take(stacks[..., index])
        return stacks

    def _states(self, slots: np.ndarray) -> States:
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

    def _require_memory(self, observation: Observation) -> None:
        row_bytes = self._store.bytes_per_observation(observation) + self._num_actions + _BYTES_PER_ROW
        advice = f"Set DQNAgent.replay_capacity well below {machine_bytes() // row_bytes:,}."
        require_memory(self.capacity * row_bytes, f"A replay of {self.capacity:,} observations needs about", advice)

    def _add_lane(self, observation: Observation) -> None:
        self._require_memory(observation)  # only a real frame shows how well frames compress
        self._lanes.append(_OpenEpisode(self.capacity, []))
        # A lane writes up to two rows a step, and none that an open episode needs may be overwritten.
        if self.capacity < 2 * len(self._lanes) * (self._stack_size + self.window_length):
            raise UserError(
                f"DQNAgent.replay_capacity is {self.capacity}, too small to hold the open episodes. It must be at "
                "least 2 * Runner.num_envs * (DQNAgent.stack_size + DQNAgent.update_horizon or the loss's window)."
            )

    def _extend(
        self,
        episode: _OpenEpisode,
        action: int,
        reward: float,
        observation: Observation,
        mask: np.ndarray | None,
        terminal: bool,
        last: bool,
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
        self,
        previous: int,
        action: int,
        reward: float,
        observation: Observation,
        mask: np.ndarray | None,
        terminal: bool,
    ) -> int:
        slot = self._step_count % self.capacity
        self._step_count += 1
        self._first_window = max(self._first_window, self._evicts_below.item(slot))
        self._store.put(slot, observation)
        self._forbidden[slot] = False if mask is None else ~mask
        self._actions[slot] = action
        self._rewards[slot] = reward
        self._terminals[slot] = terminal
        self._previous[slot] = previous
        self._onward[slot] = slot
        return slot

    def _complete(self, episode: _OpenEpisode, count: int) -> None:
        """Adds the windows that begin with the episode's oldest `count` waiting steps."""
        for first in episode.waiting[:count]:
            self._first_steps[self._window_count % self.capacity] = first
            self._window_count += 1
            oldest = first
            for _ in range(self._stack_size):
                before = self._previous.item(oldest)
                if before != self.capacity:
                    oldest = before
            self._evicts_below[oldest] = self._window_count
        del episode.waiting[:count]
