"""The gin files of Dopamine's JAX agents mean here what they mean there."""

import os
import subprocess

import gin
import gymnasium
import numpy as np
import pytest
from dopamine_reference import ACTIONS, BATCH_SIZE, UPDATES
from helpers import TESTS, rows, slow

import dopamine_lm as dlm
from compat.test_dopamine_gin import PONG, bound, config_of, saved
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.replay.batches import Sample

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

IMPORTS = "import dopamine.jax.agents.dqn.dqn_agent\nimport dopamine.jax.agents.rainbow.rainbow_agent\n"
ATARI_100K = "import dopamine.labs.atari_100k.atari_100k_rainbow_agent\nAtari100kRainbowAgent.data_augmentation = True"


def agent_named(name, *lines):
    return "\n".join([f"create_agent.agent_name = '{name}'", *lines])


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("dqn", []),
        (
            "dqn",
            [
                "JaxDQNAgent.loss_type = 'huber'",
                "JaxDQNAgent.optimizer = 'rmsprop'",
                "create_optimizer.centered = True",
            ],
        ),
        ("rainbow", ["JaxRainbowAgent.update_horizon = 3", "JaxRainbowAgent.vmax = 5.0"]),
    ],
)
def test_updates_are_dopamines_on_the_same_weights_and_batch(tmp_path, kind, lines):
    file = saved(tmp_path, IMPORTS + agent_named(f"jax_{kind}", *lines))
    script = [os.environ["DOPAMINE_PYTHON"], TESTS / "dopamine_reference.py", file, kind, tmp_path / "theirs.npz"]
    subprocess.run(script, check=True)
    theirs = np.load(tmp_path / "theirs.npz")

    dlm.load_gin_configs(file)
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    env.action_space = gymnasium.spaces.Discrete(ACTIONS)
    learner = dlm.DQNAgent(env, batch_size=BATCH_SIZE).learner
    for role, network in (("before", learner.online), ("target", learner.target)):
        network.load({name: theirs[f"{role}_{index}"] for index, name in enumerate(network.variables)})
    weights = theirs["probabilities"] ** (-0.5 if kind == "rainbow" else 0)
    states, next_states = (np.moveaxis(theirs[name], -1, 1) for name in ("state", "next_state"))
    discounts = (learner.gamma**learner.horizon * ~theirs["is_terminal"]).astype(np.float32)
    mask = np.ones((BATCH_SIZE, ACTIONS), bool)
    fields = (states, mask, theirs["action"], theirs["reward"], discounts, next_states, mask, weights / weights.max())
    for update in range(UPDATES):
        errors, _ = learner.start_updates(Sample(dlm.Batch(*(each[None] for each in fields))), 0, 1.0)()
        for index, ours in enumerate(learner.online.weights().values()):
            before = theirs[f"before_{index}"]
            after = theirs[f"after_{update}_{index}"]
            assert np.linalg.norm(ours - after) < 0.01 * np.linalg.norm(after - before)
        if kind == "rainbow":
            assert np.sqrt(errors[0]) == pytest.approx(theirs["priorities"][update], rel=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            agent_named("jax_dqn"),
            {"QLearningLoss.huber_delta": "None", "QLearningLoss.scale": "2.0", "AdamW.epsilon": "0.00015"},
        ),
        (agent_named("jax_dqn", "JaxDQNAgent.optimizer = 'sgd'"), {"SGD.learning_rate": "6.25e-05"}),
        (
            agent_named("jax_quantile", "JaxQuantileAgent.kappa = 2.0"),
            {"QLearningLoss.scale": "2.0", "PrioritizedSampler.importance_exponent": "0.0"},
        ),
        (
            agent_named("full_rainbow", "JaxDQNAgent.update_horizon = 3", "ReplayBuffer.max_capacity = 500"),
            {
                "QHead.shared_sizes": "(512,)",
                "QHead.noisy": "True",
                "DQNAgent.epsilon_train": "0.0",
                "DQNAgent.update_horizon": "3",
                "DQNAgent.replay_capacity": "500",
            },
        ),
        (f"{ATARI_100K}\nJaxFullRainbowAgent.noisy = False", {"Runner.evaluation_episodes": "100"}),
    ],
)
def test_what_a_file_leaves_unbound_is_dopamines_default(tmp_path, text, expected):
    dlm.load_gin_configs(saved(tmp_path, IMPORTS + text), PONG)
    assert {name: bound(name) for name in expected} == expected


def test_atari_100k_starts_with_no_ops(tmp_path):
    dlm.load_gin_configs(saved(tmp_path, ATARI_100K), PONG)
    assert gin.query_parameter("create_environment.kwargs") == {"noop_max": 30}


CLASSIC = """
import dopamine.jax.networks
Runner.create_environment_fn = @gym_lib.create_gym_environment
create_gym_environment.environment_name = 'CartPole'
create_gym_environment.version = 'v1'
JaxDQNAgent.observation_shape = %gym_lib.CARTPOLE_OBSERVATION_SHAPE
JaxDQNAgent.network = @networks.ClassicControlDQNNetwork
ClassicControlDQNNetwork.hidden_units = 16
ClassicControlDQNNetwork.min_vals = %jax_networks.CARTPOLE_MIN_VALS
ClassicControlDQNNetwork.max_vals = %jax_networks.CARTPOLE_MAX_VALS
"""
MINATAR = """
import dopamine.labs.environments.minatar.minatar_env
Runner.create_environment_fn = @minatar_env.create_minatar_env
create_minatar_env.game_name = 'space_invaders'
JaxDQNAgent.observation_shape = %minatar_env.SPACE_INVADERS_SHAPE
JaxDQNAgent.network = @minatar_env.MinatarDQNNetwork
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLASSIC, {"MLP.hidden_sizes": "(16, 16)"}),
        slow(MINATAR, {"create_environment.name": "'MinAtar/SpaceInvaders-v0'"}),
    ],
)
def test_a_file_trains(tmp_path, text, expected):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 60", "Runner.evaluation_steps = 0"]
    short += ["JaxDQNAgent.min_replay_history = 40", "JaxDQNAgent.stack_size = 1", "ReplayBuffer.max_capacity = 100"]
    dlm.train(tmp_path / "run", saved(tmp_path, IMPORTS + agent_named("jax_dqn", text)), short)
    assert rows(tmp_path / "run")[0]["updates"] == 5 and expected.items() <= config_of(tmp_path / "run").items()


def test_an_epsilon_that_dopamine_would_not_use_is_a_warning(tmp_path):
    with pytest.warns(RunWarning, match="with noisy layers"):
        dlm.load_gin_configs(saved(tmp_path, IMPORTS + agent_named("full_rainbow", "JaxDQNAgent.epsilon_train = 0.1")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import dopamine.jax.agents.sac.sac_agent", "cannot honour dopamine.jax.agents.sac"),
        ("create_agent.agent_name = 'jax_ppo'", "'jax_ppo'. We have"),
        ("create_optimizer.anneal_learning_rate = True", "anneal_learning_rate"),
        ("JaxDQNAgent.network = @networks.JaxFourierDQNNetwork", "JaxFourierDQNNetwork. We have"),
        ("JaxDQNAgent.optimizer = 'lion'", "lion"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        dlm.load_gin_configs(saved(tmp_path, IMPORTS + agent_named("jax_dqn", line)))
