"""Splits a training step's time among its parts, and sets the Atari update beside a plain matrix product.

python benchmarks/where_time_goes.py
"""

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import dopamine_lm as dlm
from dopamine_lm.core.sources import LaneSource
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.utils.allocator import reusing_large_blocks

COMMON = ["DQNAgent.min_replay_history = 128", "DQNAgent.epsilon_decay_period = 0", "DQNAgent.batch_size = 32"]
# A config, its changes, lanes, timed rounds, and each layer's multiply-adds for one image.
CASES = {
    "CartPole, 32 lanes": (
        "classic/dqn.gin",
        ["MLP.hidden_sizes = (64, 64)", "DQNAgent.update_horizon = 1"],
        32,
        600,
        [],
    ),
    "Pong VALID, 8 lanes": (
        "atari/dqn.gin",
        ["NatureCNN.padding = 'valid'", "DQNAgent.optimizer = @Adam"],
        8,
        60,
        [20 * 20 * 256 * 32, 9 * 9 * 512 * 64, 7 * 7 * 576 * 64, 3136 * 512],
    ),
    "Pong SAME, 8 lanes": (
        "atari/dqn.gin",
        [],
        8,
        60,
        [21 * 21 * 256 * 32, 121 * 512 * 64, 121 * 576 * 64, 7744 * 512],
    ),
}
SIDE = 1024


def measure(name: str) -> None:
    config, bindings, lane_count, rounds, multiply_adds = CASES[name]
    dlm.load_gin_configs([config], [*COMMON, *bindings])
    lanes = Lanes(dlm.create_environment, lane_count, 27_000)
    agent = dlm.DQNAgent(lanes.env)
    agent.start_online()
    source = LaneSource(agent, lanes)
    source.start()
    seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            seconds[label].append(time.perf_counter() - started)
            return result

        return call

    for label, owner, method in (
        ("acting", agent, "act"),
        ("environments", lanes, "step"),
        ("environments", lanes, "reset"),
        ("replay", agent.replay, "add"),
        ("replay", agent.replay, "sample"),
        ("replay", agent.replay, "transitions"),
    ):
        setattr(owner, method, timed(label, getattr(owner, method)))
    one_round = timed("all", source.step)
    for timed_rounds in (20, rounds):  # the first ones compile
        seconds.clear()
        for _ in range(timed_rounds):
            one_round()
    total = sum(seconds.pop("all"))
    shares = {label: sum(times) / total for label, times in seconds.items()}
    shares["updates (what the rest does not hide) and bookkeeping"] = 1 - sum(shares.values())
    print(f"{name}: " + ", ".join(f"{label} {share:.0%}" for label, share in shares.items()))
    if not multiply_adds:
        return

    matrix = tf.ones([SIDE, SIDE])
    square = tf.function(lambda matrix: matrix @ matrix, jit_compile=True)
    batches = agent.learner.read(agent.replay, *agent.replay.sample(1, 32, np.random.default_rng(0)))
    for _ in range(rounds):  # in turn, because a shared machine's speed drifts
        timed("update", lambda: agent.learner.start_updates(batches, 0, 1.0)())()
        timed("product", lambda: square(matrix).numpy())()
    # Online and target forward, the weights' gradients, and the inputs' for all but the first layer.
    work = 2 * 32 * (4 * sum(multiply_adds) - multiply_adds[0])
    update = statistics.median(seconds["update"])
    rate = work / update / 1e9
    peak = 2 * SIDE**3 / statistics.median(seconds["product"]) / 1e9
    print(f"  an update: {update * 1e3:.0f} ms, {rate:.0f} GFLOP/s, {rate / peak:.0%} of the product's {peak:.0f}")


if __name__ == "__main__":
    with reusing_large_blocks():
        for case in CASES:
            measure(case)
