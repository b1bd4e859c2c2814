import gin
import numpy as np
import pytest
from helpers import CARTPOLE, SHORT, bindings, collecting, q_values, rows, slow, train
from run_contents import assert_same_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Endless

import dopamine_lm as dlm
from dopamine_lm.config.statements import shipped_configs
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

NO_UPDATES = {**SHORT, "DQNAgent.min_replay_history": 999}
QUICK_CONFIGS = ("classic/dqn.gin", "text/maze.gin")  # learning/test_shipped_agents.py has the agents learn
# Generation, dialogue and offline configs have tests of their own.
ON_LANES = [name for name in shipped_configs() if not name.startswith(("generation/", "dialogue/", "offline/"))]


@pytest.mark.parametrize("config", [name if name in QUICK_CONFIGS else slow(name) for name in ON_LANES])
def test_every_shipped_config_makes_real_updates(tmp_path, config):
    settings = {
        **SHORT,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 24,
        "Runner.max_steps_per_episode": 4,
        "Runner.evaluation_episodes": 0,
        "DQNAgent.min_replay_history": 12,
        "DQNAgent.update_period": 4,
        "DQNAgent.updates_per_period": 1,
        "DQNAgent.target_update_period": 99,
        "DQNAgent.batch_size": 4,
        "DQNAgent.replay_capacity": 200,  # holds a transformer's window in each lane
    }
    if config.endswith("pqn.gin"):
        del settings["DQNAgent.target_update_period"]
    if config.endswith("bbf.gin"):
        settings |= {"ImpalaCNN.channels": (4, 4, 4), "QHead.shared_sizes": (16,)}
    if config.startswith("agents/"):
        settings["create_environment.name"] = "CartPole-v1"
    if config.startswith("atari"):
        settings["QHead.hidden_sizes"] = (16,)  # or saving takes most of the time
    train(tmp_path, settings, [config])
    last = rows(tmp_path)[-1]
    assert last["updates"] == 3 and last["loss"] > 0 and last["gradient_norm"] > 0
    env = dlm.load_gin_configs(tmp_path / "config.gin") or dlm.create_environment()
    observation, info = env.reset(seed=0)
    offered = info.get("valid_actions")
    values = dlm.load_policy(tmp_path).q_values(observation, offered)
    assert values.shape == (len(offered) if offered else env.action_space.n,) and values.dtype == np.float32
    checkpoint = RunFolder(tmp_path).resume()
    online = checkpoint.policy()
    untrained = checkpoint.training()["agent"]["learner"]["target"]
    if not config.endswith("pqn.gin"):  # it has no target network to compare with
        assert (online["head/action_0/kernel"] != untrained["head/action_0/kernel"]).any()


def test_metrics_tensorboard_and_callbacks_agree(tmp_path, capsys):
    settings = {
        **SHORT,
        "create_environment.name": "toy/Scripted-v0",
        "create_environment.kwargs": {"rewards": [1, 2]},
        "create_environment.eval_kwargs": {"rewards": [4, 5, 6]},
        "Runner.log_info_keys": ["won"],
    }
    dlm.load_gin_configs([], bindings(settings))
    heard = []
    dlm.Runner(tmp_path, callbacks=[heard.append]).run_experiment()
    assert heard == rows(tmp_path)
    expected = {"iteration": 1, "steps": 200, "train_return": 3, "train_episodes": 50, "eval_return": 15, "eval_won": 1}
    assert expected.items() <= heard[1].items()
    assert dlm.load_metrics(tmp_path).to_dict("records") == heard

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, name in {
        "Train/AverageReturns": "train_return",
        "Train/NumEpisodes": "train_episodes",
        "Train/AverageStepsPerSecond": "steps_per_second",
        "Eval/AverageReturns": "eval_return",
        "Eval/NumEpisodes": "eval_episodes",
        "Train/Loss": "loss",
        "Train/MeanQ": "mean_q",
        "Train/Epsilon": "epsilon",
        "Train/GradientNorm": "gradient_norm",
    }.items():
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([row[name] for row in heard])
    output = capsys.readouterr()
    assert output.out == "" and "100% 200/200" in output.err


@pytest.mark.parametrize(("lanes", "episodes"), [(1, 4), (2, 4), (3, 6)])
def test_evaluation_steps_are_played_in_whole_episodes(tmp_path, lanes, episodes):
    scripted = {"create_environment.name": "toy/Scripted-v0", "create_environment.kwargs": {"rewards": [1, 2, 3]}}
    once = {"Runner.num_iterations": 1, "Runner.training_steps": 6, "Runner.num_envs": lanes}
    with pytest.warns(RunWarning, match="evaluation_steps replaces it|exact copies") as warnings:
        train(tmp_path, {**SHORT, **scripted, **once, "Runner.evaluation_steps": 10})
    assert "Runner.evaluation_episodes" in str(warnings[0].message)
    assert (rows(tmp_path)[0]["eval_episodes"], rows(tmp_path)[0]["eval_return"]) == (episodes, 6)


def test_a_return_with_no_finished_episode_is_null(tmp_path):
    settings = {**SHORT, "create_environment.name": "toy/Endless-v0", "Runner.max_steps_per_episode": 70}
    del settings["Runner.evaluation_episodes"]
    dlm.load_gin_configs([], bindings({**settings, "Runner.num_envs": 3, "DQNAgent.min_replay_history": 999}))
    dlm.create_runner(tmp_path, schedule="continuous_train").run_experiment()
    assert [(row["steps"], row["train_return"], row["eval_return"]) for row in rows(tmp_path)] == [
        (102, None, None),
        (201, None, None),
    ]
    assert dlm.load_metrics(tmp_path).train_return.isna().all()
    with pytest.raises(UserError, match="nothing has been evaluated"):
        dlm.load_policy(tmp_path, "best")


@pytest.mark.full
def test_runs_in_one_process_do_not_affect_each_other(tmp_path):
    dlm.load_gin_configs([], ["DQNAgent.gamma = 0.25"])
    train(tmp_path / "first", CARTPOLE, [])
    train(tmp_path / "rainbow", CARTPOLE, ["agents/rainbow.gin"])
    dlm.load_policy(tmp_path / "rainbow")
    for _ in range(2):  # as when a cell is run again
        train(tmp_path / "second", CARTPOLE, [])
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert gin.query_parameter("DQNAgent.gamma") == 0.25


def test_a_factorys_arguments_reach_the_saved_policy(tmp_path):
    agents = []

    def create_agent(sess, environment, summary_writer=None):
        agents.append(dlm.DQNAgent(environment, stack_size=3, replay_capacity=100))
        return agents[0]

    dlm.Runner(
        tmp_path, create_agent, Endless, num_iterations=1, training_steps=9, evaluation_episodes=0
    ).run_experiment()
    expected = q_values(agents[0], [[0], [0], [1]])[0]
    assert (dlm.load_policy(tmp_path).q_values([1]) == expected).all()


def test_an_info_key_that_never_comes_is_reported(tmp_path):
    with pytest.warns(RunWarning, match="episode ended with wonn"):
        train(tmp_path, {**CARTPOLE, "Runner.log_info_keys": ["wonn"]})


def test_a_folder_with_the_users_own_config_gin_is_not_written_over(tmp_path):
    (tmp_path / "config.gin").write_text("include 'classic/dqn.gin'")
    with pytest.raises(UserError, match="will not write over it"):
        train(tmp_path, CARTPOLE, [tmp_path / "config.gin"])
    assert (tmp_path / "config.gin").read_text() == "include 'classic/dqn.gin'"


def test_a_diverging_run_keeps_its_last_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"Training stopped at step 1\d\d"):
        train(tmp_path, {**CARTPOLE, "DQNAgent.min_replay_history": 110, "Adam.learning_rate": 1e30})
    assert len(rows(tmp_path)) == 1 and np.isfinite(dlm.load_policy(tmp_path).q_values([0.1] * 4)).all()


def test_a_run_that_ends_with_the_update_that_overflows_is_not_complete(tmp_path):
    once = {"Runner.num_iterations": 1, "DQNAgent.min_replay_history": 96, "Runner.evaluation_episodes": 0}
    with pytest.raises(UserError, match="Training stopped at step 100"):
        train(tmp_path, CARTPOLE | once | {"Adam.learning_rate": 1e30})


def test_values_that_are_not_finite_are_an_error_when_acting():
    agent, source = collecting(Endless, epsilon_start=0, epsilon_train=0, min_replay_history=0)
    agent.task.network.trainable_variables[-1].assign([np.nan, 0])
    for act in (
        source.step,
        lambda: SavedPolicy(agent.task).act([0]),
        lambda: SavedPolicy(agent.task).q_values([0]),
    ):
        with pytest.raises(UserError, match="NaN"):
            act()


def test_evaluation_says_when_its_episodes_are_copies(tmp_path):
    settings = {**NO_UPDATES, "create_environment.name": "toy/Bandit-v0", "Runner.evaluation_episodes": 10}
    with pytest.warns(RunWarning, match="8 of 10 evaluation episodes are exact copies") as warnings:
        train(tmp_path / "a", settings)
    assert len(warnings) == 1  # and not in each iteration
    with pytest.warns(RunWarning, match="rests on 2"):
        assert dlm.evaluate(tmp_path / "a", episodes=6)["distinct_episodes"] == 2
    train(tmp_path / "b", {**settings, "create_environment.name": "CartPole-v1"})
    assert dlm.evaluate(tmp_path / "b", episodes=6)["distinct_episodes"] == 6
