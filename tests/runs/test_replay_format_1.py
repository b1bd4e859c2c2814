"""Format 1 stored n-step transitions. Read back, they must give the replay that the same steps give today."""

import numpy as np
import pytest
from helpers import live_slots

from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.chunks import restore_chunks
from dopamine_lm.replay.samplers import UniformSampler
from dopamine_lm.replay.stores import array_store
from dopamine_lm.runs.migrate import replay_of_format_1


class Format1:
    """Writes what release 01e32ec did for these steps."""

    def __init__(self, capacity, stack_size, horizon, gamma):
        self.capacity = capacity
        self.stack_size = stack_size
        self.horizon = horizon
        self.gamma = gamma
        self.observations = []
        self.transitions = []
        self.lanes = {}

    def begin_episode(self, lane, observation, mask):
        self.lanes[lane] = {"stack": [self.capacity] * (self.stack_size - 1) + [self.put(observation)], "waiting": []}

    def add(self, lane, action, reward, observation, mask, terminal, last):
        episode = self.lanes[lane]
        waiting = episode["waiting"]
        waiting.append((episode["stack"], action, reward))
        episode["stack"] = [*episode["stack"][1:], self.put(observation)]
        while waiting and (terminal or last or len(waiting) == self.horizon):
            total = sum(self.gamma**delay * step[2] for delay, step in enumerate(waiting))
            discount = 0 if terminal else self.gamma ** len(waiting)
            stack, first_action, _ = waiting.pop(0)
            self.transitions.append(([stack, episode["stack"]], first_action, np.float32(total), discount))

    def put(self, observation):
        self.observations.append(observation)
        return (len(self.observations) - 1) % self.capacity

    def checkpoint(self, first_transition):
        count = len(self.observations)
        columns = map(np.array, zip(*self.transitions, strict=True))
        rows = np.array(self.observations[-self.capacity :], np.float32)
        transitions = dict(zip(("stacks", "actions", "rewards", "discounts"), columns, strict=True))
        chunks = {
            f"observations-{count - len(rows)}-{count}": lambda: {"rows": rows, "forbidden": np.zeros((len(rows), 3))},
            f"transitions-0-{len(self.transitions)}": lambda: transitions,
        }
        counts = {"observation_count": count, "transition_count": len(self.transitions)}
        return {**counts, "first_transition": first_transition, "lanes": [*self.lanes.values()], "sampler": {}}, chunks


@pytest.mark.parametrize("seed", range(40))
def test_a_format_1_replay_gives_the_same_transitions_and_goes_on(seed):
    rng = np.random.default_rng(seed)
    lanes, stack_size, horizon = (int(size) for size in rng.integers(1, 5, 3))
    capacity = 2 * lanes * (stack_size + horizon) + int(rng.integers(200))
    gamma = (0.9, 1.0, 0.5, 0.0)[seed % 4]
    sizes = {"capacity": capacity, "num_actions": 3, "stack_size": stack_size, "window_length": horizon}
    today, migrated = (Replay(array_store(np.zeros(1, "f4")), UniformSampler(), **sizes) for _ in range(2))
    old = Format1(capacity, stack_size, horizon, gamma)
    frames = iter(range(1, 10**6))

    def begin(lane, *replays):
        frame = [next(frames)]
        for replay in replays:
            replay.begin_episode(lane, frame, None)

    def play(steps, *replays):
        for lane in [*range(lanes)] * steps:
            terminal, last = rng.random(2) < 0.12  # terminal alone is a lost life
            step = (int(rng.integers(3)), float(rng.normal()), [next(frames)], None, terminal, last)
            for replay in replays:
                replay.add(lane, *step)
            if last:
                begin(lane, *replays)

    for lane in range(lanes):
        begin(lane, today, old)
    play(int(rng.integers(10, 80)), today, old)
    state, chunks = replay_of_format_1(*old.checkpoint(today.live_rows("windows").start), capacity, horizon, gamma)
    restore_chunks(migrated, chunks)
    migrated.restore(state)
    for _ in range(4):
        assert migrated.live_rows("windows") == today.live_rows("windows")
        batches = (replay.transitions(live_slots(today), horizon, gamma)[:-1] for replay in (migrated, today))
        for got, expected in zip(*batches, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5)
        play(5, today, migrated)
