"""A transformer over the episode's last steps, as the agent's memory."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from helpers import SHORT, collecting, rows, run_steps, train
from run_contents import assert_same_run
from toy_envs import Bandit, Menu, Recall

from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import UserError
from dopamine_lm.networks.attention import Block, TransformerMemory
from dopamine_lm.networks.encoders import MLP

SMALL = {"encoder": functools.partial(MLP, (4,)), "jit_compile": False, "min_replay_history": 10**6}
CONFIG = ["classic/transformer.gin"]


def test_a_step_reads_neither_later_steps_nor_padding():
    block = Block(TransformerMemory(length=4, width=8))
    steps = tf.random.stateless_normal([1, 4, 8], [0, 0])
    is_real = tf.constant([[False, True, True, True]])
    with tf.GradientTape() as tape:
        tape.watch(steps)
        outputs = block(steps, is_real, count=4)[0, 1:, 0]
    reads = np.abs(tape.jacobian(outputs, steps, experimental_use_pfor=True)[:, 0]).sum(axis=-1) > 0
    assert reads.tolist() == [[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]]
    assert block(steps, is_real, count=1)[0, 0, 0].numpy() == pytest.approx(outputs[-1].numpy(), abs=1e-6)


def test_training_sees_the_values_that_acting_saw_and_nothing_beyond_the_length():
    greedy = {"epsilon_start": 0, "scale_observations": False}
    agent, source = collecting(lambda: Recall(delay=5), memory=TransformerMemory(length=3), **greedy, **SMALL)
    run_steps(agent, source, 6)
    states = agent.replay.transitions(np.arange(6), 1, 1.0).observations
    policy = SavedPolicy(agent.task)
    acted = []
    for observation in states["observation"][:, -1]:
        acted.append(policy.q_values(observation))
        policy.act(observation)
    trained = agent.task.network(tf.nest.map_structure(tf.constant, states)).q_values.numpy()
    assert trained == pytest.approx(np.array(acted), abs=1e-5)
    assert np.abs(states["observation"]).any(axis=(1, 2)).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("create_env", "parts", "message"),
    [
        (Bandit, {"stack_size": 4}, "stack_size = 1"),
        (Menu, {}, "TransformerMemory needs Discrete actions"),
        (Bandit, {"memory": functools.partial(TransformerMemory, width=10)}, "heads do not divide"),
    ],
)
def test_what_does_not_fit_is_refused(create_env, parts, message):
    with pytest.raises(UserError, match=message):
        collecting(create_env, **SMALL | {"memory": TransformerMemory} | parts)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*exact copies")
@pytest.mark.parametrize(
    "changes",
    [
        {"create_environment.kwargs": {"delay": 30}},
        {"create_environment.kwargs": {"delay": 5, "side": 36}, "TransformerMemory.length": 6},
    ],
    ids=["30 steps", "images"],
)
def test_the_config_recalls_a_cue(tmp_path, changes):
    settings = {"create_environment.name": "toy/Recall-v0", "Runner.num_iterations": 1, "Runner.training_steps": 8000}
    train(tmp_path, settings | changes, CONFIG)
    assert rows(tmp_path)[-1]["eval_return"] == 1


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*exact copies")
@pytest.mark.parametrize("side", [None, 36])
def test_a_run_continues_exactly(tmp_path, side):
    settings = SHORT | {"create_environment.name": "toy/Recall-v0", "TransformerMemory.length": 5}
    settings |= {"create_environment.kwargs": {"delay": 7, "side": side}}
    train(tmp_path / "whole", settings, CONFIG)
    train(tmp_path / "parts", settings | {"Runner.num_iterations": 1}, CONFIG)
    train(tmp_path / "parts", settings, CONFIG)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
