"""Going on online from a run on logs."""

import contextlib
import re
import subprocess
import sys

import gymnasium
import numpy as np
import pandas
import pytest
from helpers import flags, process_environment, rows
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.replay.samplers import RecentSampler
from dopamine_lm.runs.folder import RunFolder

pytestmark = [
    pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning"),
    pytest.mark.filterwarnings("ignore:.*exact copies"),
]


class Stall(gymnasium.Env):
    """In the logs, 'many' paid whatever the weather. Since then, 'few' pays more in the rain."""

    observation_space = gymnasium.spaces.Dict(rain=gymnasium.spaces.Box(0, 500), day=gymnasium.spaces.Text(3))
    action_space = gymnasium.spaces.Text(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = {"rain": float(self.np_random.choice([0, 500])), "day": str(self.np_random.choice(["Sat", "Sun"]))}
        return self.row, {}

    def step(self, action):
        return self.row, 100.0 if action == "many" else 0.6 * self.row["rain"], True, False, {}


gymnasium.register("toy/Stall-v0", Stall, disable_env_checker=True)
BRIEF = {"Runner.num_iterations": 1, "Runner.training_steps": 64, "create_environment.name": "toy/Stall-v0"}


def from_logs(folder, method):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"rain": rng.choice([0, 500], 400), "day": rng.choice(["Sat", "Sun"], 400), "done": True})
    frame["action"] = rng.choice(["few", "many"], 400)
    frame["reward"] = 100 * (frame.action == "many")
    settings = {"Dataset.observation_columns": ["rain", "day"], "MLP.hidden_sizes": (24,), "DQNAgent.gamma": 0.9}
    settings |= {"Runner.dataset": frame, "Runner.num_iterations": 1, "Runner.training_steps": 320}
    dlm.train(folder, f"offline/{method}.gin", settings | {"Runner.evaluation_episodes": 0})
    return str(folder)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return from_logs(tmp_path_factory.mktemp("logged"), "cql")


def test_it_starts_as_that_run_with_its_logs_in_replay_whatever_config_comes_first(logged, tmp_path):
    settings = BRIEF | {"Runner.init_from": logged, "DQNAgent.min_replay_history": 99}
    dlm.train(tmp_path, ["classic/rainbow.gin", "offline/fine_tune.gin"], settings)
    row = {"rain": 250, "day": "Sun"}
    assert dlm.load_policy(tmp_path).q_values(row) == pytest.approx(dlm.load_policy(logged).q_values(row), abs=1e-4)
    assert rows(tmp_path)[0]["untuned_return"] == 100
    assert RunFolder(tmp_path).checkpoints.resume().training()["agent"]["replay"]["window_count"] == 360 + 64
    config = (tmp_path / "config.gin").read_text()
    assert "DQNAgent.gamma = 0.9\n" in config and "DQNAgent.loss = @CQLLoss\n" in config


@pytest.mark.full
@pytest.mark.parametrize("method", ["cql", "implicit"])
def test_it_learns_what_has_changed_and_continues_exactly(tmp_path, method):
    settings = {"Runner.init_from": from_logs(tmp_path / "logged", method), "create_environment.name": "toy/Stall-v0"}
    settings |= {"Runner.training_steps": 1000, "CosineDecay.warm_up": 100, "Adam.learning_rate": 3e-3}
    settings |= {"DQNAgent.epsilon_train": 0.5, "DQNAgent.epsilon_decay_period": 0}
    for name, iterations in (("whole", 3), ("cut", 1), ("cut", 3)):
        dlm.train(tmp_path / name, "offline/fine_tune.gin", settings | {"Runner.num_iterations": iterations})
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    weather = [{"rain": rain, "day": "Sat"} for rain in (0, 500)]
    assert dlm.load_policy(tmp_path / "cut").act_batch(weather).tolist() == ["many", "few"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Runner.init_from": None}, "needs a run in Runner.init_from"),
        ({"MLP.hidden_sizes": (8,)}, "do not fit the configured network"),
        ({"DQNAgent.replay_capacity": 500}, "its replay has 720 rows"),
        ({"DQNAgent.loss": "@CloningLoss"}, "imitates its logs"),
        ({"Runner.clip_rewards": True}, "need Runner.clip_rewards = False"),
    ],
)
def test_what_would_lose_the_network_or_the_logs_is_refused(logged, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        dlm.train(tmp_path, "offline/fine_tune.gin", BRIEF | {"Runner.init_from": logged} | changes)


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "dopamine_lm", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=process_environment()) as process:
        try:
            addresses = (re.search(r"Listening on (\S+),", line) for line in process.stderr)
            yield process, dlm.PolicyClient(next(filter(None, addresses))[1], timeout=60)
        finally:
            process.kill()


@pytest.mark.full
def test_behind_the_server_it_takes_rows_and_names_with_no_spaces_declared(logged, tmp_path):
    settings = {"Runner.init_from": logged, "Runner.num_iterations": 1, "Runner.training_steps": 40}
    with serving(f"--base_dir={tmp_path}", "--gin_files=offline/fine_tune.gin", *flags(settings)) as (process, client):
        episode = client.start_episode()
        with pytest.raises(ValueError, match="should hold a category of the logs"):
            client.get_action(episode, {"rain": 0, "day": "Mon"})
        client.log_action(episode, {"rain": 0, "day": "Sun"}, "few")
        actions = [client.get_action(episode, {"rain": 500, "day": "Sat", "other": [1]}) for _ in range(39)]
        client.end_episode(episode)
        assert process.wait(60) == 0
    assert actions.count("many") > 35 and rows(tmp_path)[0]["updates"] == 10
    assert RunFolder(tmp_path).checkpoints.resume().training()["agent"]["replay"]["window_count"] == 360 + 40


def test_half_of_each_batch_is_recent():
    sampler = RecentSampler(newest=10)
    sampler.allocate(1000)
    slots, _ = sampler.sample(range(500, 1500), (50, 20), np.random.default_rng(0))
    is_recent = (slots >= 490) & (slots < 500)
    assert is_recent.sum(axis=1).min() == 10 and is_recent.mean() < 0.52 and len(np.unique(slots)) > 300
