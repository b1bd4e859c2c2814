"""Splits a training step's time among its parts, and sets the update of several networks beside a matrix product.

python benchmarks/where_time_goes.py
"""

import collections
import math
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

NO_WARM_UP = ["DQNAgent.min_replay_history = 128", "DQNAgent.epsilon_decay_period = 0"]
CARTPOLE = ["classic/dqn.gin", "MLP.hidden_sizes = (64, 64)", "DQNAgent.update_horizon = 1", "DQNAgent.batch_size = 32"]
VALID = ["atari/dqn.gin", "NatureCNN.padding = 'valid'", "DQNAgent.optimizer = @Adam"]
LAPTOP = ["atari/laptop.gin"]
# A config with its changes, the lanes, and the timed rounds.
STEPS = {
    "CartPole": (CARTPOLE, 32, 600),
    "Pong, atari/laptop.gin": (LAPTOP, 16, 600),
    "Pong, the trial": (["benchmarks/pong_trial.gin"], 8, 200),
    "Pong, VALID": (VALID, 8, 60),
    "Pong, Dopamine's network": (["atari/dqn.gin"], 8, 60),
}
UPDATES = {
    "Dopamine's network": ["atari/dqn.gin"],
    "VALID": VALID,
    "Stream Q's convolutions": [*VALID, "NatureCNN.convolutions = ((32, 8, 5), (64, 4, 3), (64, 3, 2))"],
    "The laptop's": LAPTOP,
    "With layer norm": [*LAPTOP, "NatureCNN.layer_norm = True", "QHead.layer_norm = True"],
    "With strides that divide no kernel": [*LAPTOP, "NatureCNN.convolutions = ((16, 7, 3), (32, 5, 2), (32, 3, 1))"],
    "With a kernel larger than its output": [*LAPTOP, "NatureCNN.convolutions = ((16, 6, 3), (32, 8, 2), (32, 3, 1))"],
}
SIDE = 1024


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            self.seconds[label].append(time.perf_counter() - started)
            return result

        return call


def warmed_up(settings: list[str], lane_count: int) -> LaneSource:
    config, *bindings = settings
    dlm.load_gin_configs([config], [*NO_WARM_UP, *bindings])
    lanes = Lanes(dlm.create_environment, lane_count, 27_000)
    agent = dlm.DQNAgent(lanes.env)
    agent.start_online()
    source = LaneSource(agent, lanes)
    source.start()
    for _ in range(40):  # the first updates compile
        source.step()
    return source


def split_a_step(name: str) -> None:
    settings, lane_count, rounds = STEPS[name]
    source = warmed_up(settings, lane_count)
    watch = Stopwatch()
    for label, owner, method in (
        ("acting", source.agent, "act"),
        ("environments", source.lanes, "step"),
        ("environments", source.lanes, "reset"),
        ("replay", source.agent.replay, "add"),
        ("replay", source.agent.replay, "sample"),
        ("replay", source.agent.replay, "transitions"),
    ):
        setattr(owner, method, watch.timed(label, getattr(owner, method)))
    cpu_before = time.process_time()
    for _ in range(rounds):
        watch.timed("all", source.step)()
    total = sum(watch.seconds.pop("all"))
    cores = (time.process_time() - cpu_before) / total
    shares = {label: sum(times) / total for label, times in watch.seconds.items()}
    shares["updates (what the rest does not hide) and bookkeeping"] = 1 - sum(shares.values())
    listed = ", ".join(f"{label} {share:.0%}" for label, share in shares.items())
    print(f"{name}: {rounds * lane_count / total:.0f} steps a second on {cores:.2f} cores; {listed}")


def multiply_adds(agent: dlm.DQNAgent) -> list[int]:
    """Returns each layer's count for one image."""
    network = agent.task.network
    shape = (1, *agent.environment.observation_space.shape, agent.stack_size)
    counts = []
    for layer in network.encoders[0].convolutions:
        shape = layer.compute_output_shape(shape)
        counts.append(shape[1] * shape[2] * math.prod(layer.kernel.shape))
    return counts + [math.prod(each.shape) for each in network.trainable_variables if len(each.shape) == 2]


def time_an_update(name: str) -> None:
    agent = warmed_up(UPDATES[name], 8).agent
    watch = Stopwatch()
    matrix = tf.ones([SIDE, SIDE])
    square = tf.function(lambda matrix: matrix @ matrix, jit_compile=True)
    batches = agent.learner.read(agent.replay, *agent.replay.sample(1, agent.batch_size, np.random.default_rng(0)))
    for _ in range(60):  # in turn, because a shared machine's speed drifts
        watch.timed("update", lambda: agent.learner.start_updates(batches, 0, 1.0)())()
        watch.timed("product", lambda: square(matrix).numpy())()
    layers = multiply_adds(agent)
    # Online and target forward, the weights' gradients, and the inputs' for all but the first layer.
    work = 2 * agent.batch_size * (4 * sum(layers) - layers[0])
    update = statistics.median(watch.seconds["update"])
    rate = work / update / 1e9
    peak = 2 * SIDE**3 / statistics.median(watch.seconds["product"]) / 1e9
    print(f"{name}: {update * 1e3:.1f} ms, {rate:.0f} GFLOP/s, {rate / peak:.0%} of the product's {peak:.0f}")


if __name__ == "__main__":
    with reusing_large_blocks():
        for case in STEPS:
            split_a_step(case)
        for case in UPDATES:
            time_an_update(case)
