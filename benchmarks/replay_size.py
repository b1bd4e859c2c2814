"""Measures the memory of a million Atari transitions, and how sampling time grows with capacity.

python benchmarks/replay_size.py
"""

import itertools
import multiprocessing
import statistics
import time

import numpy as np
import psutil

import dopamine_lm as dlm
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.samplers import PrioritizedSampler, UniformSampler
from dopamine_lm.replay.stores import array_store

DISTINCT_FRAMES = 10_000  # of random play, fed in a cycle. Replay compresses and keeps each copy anew.


def measure(game: str, capacity: int, sampler: type) -> None:
    env = dlm.create_environment(game)
    rng = np.random.default_rng(0)
    frames = []
    env.reset(seed=0)
    while len(frames) < DISTINCT_FRAMES:
        frame, _, ended, _, _ = env.step(int(rng.integers(env.action_space.n)))
        frames.append(frame)
        if ended:
            env.reset()
    blank = np.zeros_like(frames[0])
    before = psutil.Process().memory_info().rss
    shape = {"num_actions": int(env.action_space.n), "stack_size": 4, "window_length": 3}
    replay = Replay(array_store(blank), sampler(), capacity=capacity, **shape)
    replay.begin_episode(0, frames[0], None)
    for frame in itertools.islice(itertools.cycle(frames), capacity):
        replay.add(0, 0, 0.0, frame, None, False, False)
    seconds = []
    for _ in range(2000):
        started = time.perf_counter()
        slots, _ = replay.sample(1, 32, rng)
        replay.transitions(slots, horizon=3, gamma=0.99)
        replay.update_priorities(slots, rng.random(slots.shape))
        seconds.append(time.perf_counter() - started)
    size = (psutil.Process().memory_info().rss - before) / 1e9
    print(
        f"{game}, {len(replay):,}, {sampler.__name__}: {size:.2f} GB, {statistics.median(seconds) * 1e3:.2f} ms a batch"
    )


if __name__ == "__main__":
    cases = [*itertools.product(["Pong"], (100_000, 1_000_000), (UniformSampler, PrioritizedSampler))]
    for case in (*cases, ("MsPacman", 1_000_000, PrioritizedSampler)):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=case)  # a heap of its own
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
