import math

import gin
import pytest
from helpers import cli, python, rows

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

IMPORTS = """
import dopamine.discrete_domains.atari_lib
import dopamine.discrete_domains.run_experiment
import dopamine.tf.agents.dqn.dqn_agent
import dopamine.tf.replay_memory.prioritized_replay_buffer
import gin.tf.external_configurables
"""
CARTPOLE = """
create_agent.agent_name = 'dqn'
create_agent.debug_mode = True
create_gym_environment.environment_name = 'CartPole'
create_gym_environment.version = 'v1'
Runner.create_environment_fn = @gym_lib.create_gym_environment
Runner.num_iterations = 2
Runner.training_steps = 60
Runner.evaluation_steps = 40
Runner.max_steps_per_episode = 200
DQNAgent.observation_shape = %gym_lib.CARTPOLE_OBSERVATION_SHAPE
DQNAgent.observation_dtype = %gym_lib.CARTPOLE_OBSERVATION_DTYPE
DQNAgent.stack_size = %gym_lib.CARTPOLE_STACK_SIZE
DQNAgent.network = @legacy_networks.CartpoleDQNNetwork
DQNAgent.epsilon_fn = @dqn_agent.identity_epsilon
DQNAgent.epsilon_train = 0.25
DQNAgent.min_replay_history = 70
DQNAgent.tf_device = '/gpu:0'
DQNAgent.optimizer = @tf.train.AdamOptimizer()
tf.train.AdamOptimizer.learning_rate = 0.002
WrappedReplayBuffer.replay_capacity = 5000
WrappedReplayBuffer.batch_size = 8
"""
PONG = "atari_lib.create_atari_environment.game_name = 'Pong'"
ONE_STEP = ["Runner.num_iterations = 1", "Runner.training_steps = 1", "Runner.evaluation_steps = 0"]


def old_spelling(text):
    return text.replace("dopamine.tf.", "dopamine.").replace("@legacy_networks.", "@gym_lib.")


def saved(tmp_path, text):
    (tmp_path / "dopamine.gin").write_text(text)
    return tmp_path / "dopamine.gin"


def config_of(folder):
    return dict(line.split(" = ") for line in (folder / "config.gin").read_text().splitlines() if " = " in line)


def bound(name):
    return str(gin.query_parameter(name)).replace("dopamine_lm.", "")


@pytest.mark.full
def test_a_classic_file_trains_continues_and_evaluates(tmp_path):
    file = saved(tmp_path, IMPORTS + CARTPOLE)
    run = tmp_path / "run"
    result = cli(
        "train", f"--base_dir={run}", f"--gin_files={file}", "--gin_bindings=run_experiment.Runner.num_iterations=1"
    )
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    dlm.train(run, saved(tmp_path, old_spelling(IMPORTS + CARTPOLE)))  # the same experiment, so it continues
    dlm.train(run, (), "TrainRunner.num_iterations = 3")
    assert [(row["epsilon"], row["updates"]) for row in rows(run)] == [(0.25, 0), (0.25, 13), (0.25, 28)]
    assert all(row["eval_episodes"] * row["eval_length"] >= 40 for row in rows(run))
    assert {
        "create_environment.name": "'CartPole-v1'",
        "create_environment.kwargs": "{'max_episode_steps': -1}",
        "MLP.hidden_sizes": "(512, 512)",
        "QHead.hidden_sizes": "()",
        "DQNAgent.stack_size": "1",
        "DQNAgent.batch_size": "8",
        "DQNAgent.replay_capacity": "5000",
        "Adam.learning_rate": "0.002",
        "Adam.epsilon": "1e-08",
        "Runner.clip_rewards": "True",
    }.items() <= config_of(run).items()
    assert str(math.pi / 12) in config_of(run)["MLP.input_bounds"] and "import" not in (run / "config.gin").read_text()
    assert dlm.load_policy(run).q_values([0.0] * 4).shape == (2,)


@pytest.mark.parametrize(
    ("agent", "parameters", "expected"),
    [
        (
            "dqn",
            4_046_502,
            {
                "DQNAgent.optimizer": "@RMSprop",
                "RMSprop.learning_rate": "0.00025",
                "RMSprop.rho": "0.95",
                "RMSprop.epsilon": "1e-05",
                "RMSprop.centered": "True",
                "RMSprop.initial_mean_square": "1.0",
                "DQNAgent.sampler": "@UniformSampler",
                "QLearningLoss.huber_delta": "1.0",
            },
        ),
        (
            "rainbow",
            4_046_502 + 513 * 6 * 50,
            {
                "Adam.learning_rate": "0.00025",
                "Adam.epsilon": "0.0003125",
                "Categorical.vmax": "10.0",
                "DQNAgent.sampler": "@PrioritizedSampler",
            },
        ),
        (
            "implicit_quantile",
            4_046_502 + 65 * 7744,
            {"ImplicitQuantiles.num_samples": "32", "DQNAgent.sampler": "@UniformSampler"},
        ),
    ],
)
def test_bindings_alone_build_dopamines_agents_with_its_defaults(tmp_path, agent, parameters, expected):
    dlm.train(tmp_path, (), [PONG, f"create_agent.agent_name = '{agent}'", *ONE_STEP])
    shared = {
        "DQNAgent.stack_size": "4",
        "DQNAgent.update_horizon": "1",
        "DQNAgent.target_update_period": "8000",
        "QLearningLoss.double": "False",
        "QHead.dueling": "False",
        "QHead.noisy": "False",
        "Runner.clip_rewards": "True",
        "Runner.num_envs": "1",
    }
    assert (shared | expected).items() <= config_of(tmp_path).items()
    _, weights = RunFolder(tmp_path).checkpoints.policy("latest")
    assert sum(array.size for array in weights.values()) == parameters


def test_iqn_takes_its_own_parameters_and_the_rest_through_rainbow(tmp_path):
    lines = """
import dopamine.agents.implicit_quantile.implicit_quantile_agent
create_agent.agent_name = 'implicit_quantile'
ImplicitQuantileAgent.kappa = 2.0
ImplicitQuantileAgent.num_tau_samples = 3
ImplicitQuantileAgent.num_tau_prime_samples = 4
ImplicitQuantileAgent.num_quantile_samples = 5
ImplicitQuantileAgent.double_dqn = True
rainbow_agent.RainbowAgent.update_horizon = 3
RainbowAgent.replay_scheme = 'uniform'
WrappedPrioritizedReplayBuffer.batch_size = 7
create_atari_environment.sticky_actions = False
AtariPreprocessing.terminal_on_life_loss = True
AtariPreprocessing.screen_size = 42
"""
    dlm.load_gin_configs(saved(tmp_path, lines))
    counts = [f"ImplicitQuantiles.num_{kind}samples" for kind in ("", "target_", "acting_")]
    names = [
        "QLearningLoss.huber_delta",
        "QLearningLoss.double",
        *counts,
        "DQNAgent.update_horizon",
        "DQNAgent.batch_size",
    ]
    assert [gin.query_parameter(name) for name in names] == [2.0, True, 3, 4, 5, 3, 7]
    kwargs = {"sticky_actions": False, "terminal_on_life_loss": True, "screen_size": 42}
    assert gin.query_parameter("create_environment.kwargs") == kwargs


def test_a_file_for_several_agents_with_scopes_and_macros(tmp_path):
    lines = """
AGENT = 'rainbow'
RATE = 0.5
create_agent.agent_name = %AGENT
DQNAgent.gamma = %RATE
DQNAgent.optimizer = @a/tf.train.AdamOptimizer()
RainbowAgent.optimizer = @b/tf.compat.v1.train.RMSPropOptimizer()
a/tf.train.AdamOptimizer.learning_rate = 0.1
b/tf.train.RMSPropOptimizer.decay = 0.7
WrappedReplayBuffer.batch_size = 3
"""
    with pytest.warns(RunWarning) as caught:
        dlm.train(tmp_path / "run", saved(tmp_path, IMPORTS + lines), [PONG, *ONE_STEP, "DQNAgent.update_period = 9"])
    ignored = ["DQNAgent.gamma", "DQNAgent.optimizer", "WrappedReplayBuffer.batch_size", "a/Adam.learning_rate"]
    assert [str(each.message).split()[0] for each in caught if each.category is RunWarning] == ignored
    expected = {
        "DQNAgent.gamma": "0.99",
        "DQNAgent.update_period": "9",
        "b/RMSprop.rho": "0.7",
        "b/RMSprop.epsilon": "1e-10",
    }
    assert expected.items() <= config_of(tmp_path / "run").items()


def test_the_runners_limit_replaces_gymnasiums(tmp_path):
    changes = [
        "create_gym_environment.environment_name = 'MountainCar'",
        "create_gym_environment.version = 'v0'",
        "DQNAgent.network = @gym_lib.MountainCarDQNNetwork",
        "TrainRunner.max_steps_per_episode = 230",
        "Runner.evaluation_episodes = 1",
        "DQNAgent.epsilon_eval = 1.0",
        "Runner.num_iterations = 1",
    ]
    dlm.train(tmp_path / "run", saved(tmp_path, IMPORTS + CARTPOLE), changes)
    assert (rows(tmp_path / "run")[0]["eval_episodes"], rows(tmp_path / "run")[0]["eval_length"]) == (1, 230)


def test_dopamines_names_over_a_config_of_ours_change_nothing_else():
    changes = ["WrappedReplayBuffer.batch_size = 5", "create_atari_environment.sticky_actions = True"]
    dlm.load_gin_configs("atari100k/laptop.gin", changes)
    assert (bound("DQNAgent.batch_size"), bound("QHead.hidden_sizes")) == ("5", "(256,)")
    assert gin.query_parameter("create_environment.kwargs") == {
        "sticky_actions": True,
        "terminal_on_life_loss": True,
        "noop_max": 30,
    }
    assert "evaluation_steps" not in gin.config_str()
    with pytest.raises(UserError, match="a config of ours, which chooses the agent"):
        dlm.load_gin_configs("atari/dqn.gin", "create_agent.agent_name = 'rainbow'")


@pytest.mark.full
def test_a_part_of_the_users_keeps_a_name_that_dopamine_has_too(tmp_path):
    (tmp_path / "mine.py").write_text("import gin\n@gin.configurable\ndef create_agent(agent_name): return agent_name")
    (tmp_path / "a.gin").write_text("import mine\ncreate_agent.agent_name = 'mine'\nWrappedReplayBuffer.batch_size = 4")
    check = "import dopamine_lm as dlm; dlm.load_gin_configs('a.gin'); import mine; print(mine.create_agent())"
    assert python("-c", check, cwd=tmp_path).stdout == "mine\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("DQNAgent.use_staging = True", "use_staging .* has no effect"),
        ("DQNAgent.tf_device = '/gpu:1'", "tf_device .* CUDA_VISIBLE_DEVICES"),
        ("DQNAgent.observation_shape = (3, 3)", "shapes come from the environment"),
        ("Runner.log_every_n = 5", "log_every_n"),
        ("RainbowAgent.gamma = 0.5", "Dopamine's 'dqn' agent does not read it"),
        ("tf.train.RMSPropOptimizer.decay = 0.5", "`optimizer` is not bound"),
        ("create_gym_environment.version = 'v1'", "another kind of environment"),
    ],
)
def test_what_changes_nothing_is_a_warning(line, message):
    with pytest.warns(RunWarning, match=message):
        dlm.load_gin_configs((), ["create_agent.agent_name = 'dqn'", line])


def test_a_retired_environment_is_replaced_and_named(tmp_path):
    lander = CARTPOLE.replace("'CartPole'", "'LunarLander'").replace("'v1'", "'v2'")
    with pytest.warns(RunWarning, match="LunarLander-v3"):
        dlm.load_gin_configs(saved(tmp_path, lander))
    assert bound("create_environment.name") == "LunarLander-v3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("AtariPreprocessing.frame_skip = 2", "frame_skip = 2. It is always 4"),
        ("DQNAgent.network = @gym_lib.CartpoleFourierDQNNetwork", "CartpoleFourierDQNNetwork. We have"),
        ("DQNAgent.epsilon_fn = @my_epsilon", "@my_epsilon. We have"),
        ("DQNAgent.optimizer = @tf.train.MomentumOptimizer()", "MomentumOptimizer. We have"),
        ("RainbowAgent.num_atom = 3", "Did you mean 'num_atoms'"),
        ("atari_lib.create_atari_enviroment.game_name = 'Pong'", "Did you mean 'create_atari_environment'"),
        ("DQNAgent.stack_size = %gym_lib.CARTPOLE_STAK_SIZE", "is not defined"),
    ],
)
def test_what_we_cannot_honour_is_an_error(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        dlm.load_gin_configs(saved(tmp_path, IMPORTS + line))
