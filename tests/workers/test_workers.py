"""Lanes and rewards in real worker processes, and on a real local Ray cluster."""

import collections
import functools
import os
import subprocess
import sys
import time

import psutil
import pytest
import worker_envs
from helpers import CARTPOLE, bindings, flags, process_environment, rows, slow
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.envs.worker_lanes import WorkerLanes
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.workers.pool import started_workers
from dopamine_lm.writing.generation import Generation

LANES = CARTPOLE | {"Runner.num_envs": 4, "create_environment.wrappers": "[@Mishap]", "Mishap.folder": "."}


def train(folder, changes=None, mishap=None, settings=LANES):
    folder.mkdir(exist_ok=True)
    if mishap:
        (folder / "mishap").write_text(mishap)
    # Each run's mishaps are in its working directory, so that all runs have the same settings.
    lines = ["import worker_envs", *bindings(settings | (changes or {}))]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        dlm.train("run", (), lines)
    return folder / "run"


def workers_of(folder):
    return {int(path.stem): path.read_text() for path in folder.glob("*.pid") if int(path.stem) != os.getpid()}


def have_ended(pids):
    deadline = time.time() + 30
    while time.time() < deadline:
        if not any(
            each.info["pid"] in pids and each.info["status"] != "zombie"
            for each in psutil.process_iter(["pid", "status"])
        ):
            return True
        time.sleep(0.1)
    return False


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"))


def test_a_run_is_the_same_under_any_workers_and_when_one_dies(alone, tmp_path):
    with pytest.warns(RunWarning, match=r"Worker \d died while running lanes"):
        train(tmp_path, {"Runner.num_workers": 3, "Runner.num_iterations": 1}, mishap="die")
    assert_same_run(train(tmp_path, {"Runner.num_workers": 2}), alone)
    assert list(workers_of(tmp_path).values()) == ["False"] * 6 and have_ended(workers_of(tmp_path))


@pytest.mark.parametrize(
    ("mishap", "changes", "message"),
    [
        slow("hang", {"Runner.worker_timeout": 3}, r"Worker \d has given no answer for 3 s while running lanes"),
        slow("always die", {"Runner.num_workers": 1}, r"died 3 times in a row .*\(exit code 9\)"),
        slow("die", {"Mishap.is_noisy": True}, "cannot be replayed"),
        ("raise", {}, r"CartPole-v1, lane [02], step 9[79] .* KeyError"),
    ],
)
def test_a_worker_that_cannot_go_on_is_named_and_none_is_left(tmp_path, mishap, changes, message):
    with pytest.raises(EnvironmentCrash, match=message) as caught:
        train(tmp_path, {"Runner.num_workers": 2, "DQNAgent.min_replay_history": 999} | changes, mishap)
    assert have_ended(workers_of(tmp_path)) and (mishap != "raise" or "in suffer" in str(caught.value.__cause__))


@pytest.mark.full
def test_no_worker_outlives_a_killed_run(tmp_path):
    (tmp_path / "mishap").write_text("hang")
    settings = flags({**LANES, "Runner.num_workers": 2})
    command = [sys.executable, "-m", "dopamine_lm", "train", "--base_dir=run", "--gin_bindings=import worker_envs"]
    with subprocess.Popen([*command, *settings], cwd=tmp_path, env=process_environment()) as run:
        while not (tmp_path / "taken").exists() and run.poll() is None:
            time.sleep(0.1)
        run.kill()
    assert len(workers_of(tmp_path)) == 3 and have_ended(workers_of(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        slow({"create_environment.name": "Pong", "NatureCNN.convolutions": ((2, 8, 8),), "MLP.hidden_sizes": None}),
        slow({"create_environment.name": "toy/Menu-v0", "DQNAgent.encoder": "@HashEncoder", "MLP.hidden_sizes": None}),
    ],
)
def test_pixels_and_listed_texts_are_the_same_in_workers(tmp_path, changes):
    settings = {name: value for name, value in (CARTPOLE | changes).items() if value is not None}
    runs = [train(tmp_path / str(count), {"Runner.num_workers": count}, settings=settings) for count in (0, 2)]
    assert_same_run(*runs)


def tuned(folder, model, changes, mishap=None):
    settings = {
        "Runner.generation": "@Generation",
        "Generation.prompts": ["north", "open the door"],
        "Generation.reward_fn": "@counts_letters",
        "counts_letters.letter": "o",
        "counts_letters.folder": ".",
        "TransformerEncoder.model_name": model,
        "Decoding.max_new_tokens": 4,
        "Decoding.top_k": 8,
        "DQNAgent.min_replay_history": 16,
        "Runner.num_envs": 4,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 64,
    }
    return train(folder, changes, mishap, settings)


@pytest.mark.full
def test_rewards_are_the_same_from_workers(tiny_model, tmp_path):
    with pytest.warns(RunWarning, match="died while calling the reward function"):
        run = tuned(tmp_path / "workers", tiny_model("gpt2"), {"Runner.num_workers": 3}, mishap="die")
    assert_same_run(run, tuned(tmp_path / "alone", tiny_model("gpt2"), {}))
    assert rows(run)[0]["train_return"] > 0 and rows(run)[0]["train_reward/constant"] == 3
    assert len(workers_of(tmp_path / "workers")) == 4


def scored_in_workers(folder, function, texts, timeout=600, ray_address=None):
    """Returns the rewards, and how often each text was paid for."""
    task = Generation(["a"], functools.partial(function, folder=folder))
    with started_workers(2, ray_address, timeout) as workers:
        task.score_on(workers)
        (folder / "paid").write_text("")
        rewards = task.reward(task.train * len(texts), texts, [[]] * len(texts))
    assert task.reward.extras == {"text": texts}
    return rewards, collections.Counter((folder / "paid").read_text().splitlines())


def check_that_a_death_repeats_one_call(folder, function, ray_address=None):
    texts = [f"die {number}" if number in (3, 4, 6, 15) else "x" * number for number in range(1, 17)]
    with pytest.warns(RunWarning, match="died while calling the reward function"):
        rewards, paid = scored_in_workers(folder, function, texts, ray_address=ray_address)
    assert rewards == list(map(len, texts))
    assert paid == {text: 2 if "die" in text else 1 for text in texts}


def check_that_the_limit_is_for_one_call(folder, function, ray_address=None):
    texts = [f"wait {number}" for number in range(80)]
    assert scored_in_workers(folder, function, texts, 2, ray_address)[0] == list(map(len, texts))
    with pytest.raises(EnvironmentCrash, match="Worker 0 has given no answer for 2 s while calling the reward"):
        scored_in_workers(folder, function, ["a", "hang", "b", "c"], 2, ray_address)


def test_a_death_repeats_only_the_call_that_it_cut_short(tmp_path):
    check_that_a_death_repeats_one_call(tmp_path, worker_envs.paid)


@pytest.mark.full
@pytest.mark.parametrize("function", [worker_envs.paid, worker_envs.paid_in_turn])
def test_the_time_limit_is_for_one_call_of_a_reward_function(tmp_path, function):
    check_that_the_limit_is_for_one_call(tmp_path, function)


@pytest.mark.full
def test_the_time_limit_is_for_one_call_of_an_environment():
    with started_workers(1, None, 1) as workers:
        for _ in range(2):  # the first is made while a new worker still has longer
            lanes = WorkerLanes(workers, worker_envs.Sluggish, 25, 100)
        assert len(lanes.reset_each(dict.fromkeys(range(25), 0))) == len(lanes.step([0] * 25)) == 25
        workers[0].start(worker_envs.is_killed)
        with pytest.warns(RunWarning, match=r"died while running lanes .*\(signal 9, Killed"):
            assert len(lanes.step([0] * 25)) == 25
        lanes.close()


@pytest.mark.full
def test_workers_are_actors_of_a_ray_cluster(alone, tiny_model, tmp_path, ray_on_loopback):
    import ray

    ray.init("local", num_cpus=3, _node_ip_address="127.0.0.1", include_dashboard=False)
    try:
        on_ray = {"Runner.num_workers": 2, "Runner.ray_address": "auto"}
        with pytest.warns(RunWarning, match="died .*Ray says: .*worker process has died"):
            assert_same_run(train(tmp_path / "lanes", on_ray, mishap="die"), alone)
        assert len(workers_of(tmp_path / "lanes")) == 3 and have_ended(workers_of(tmp_path / "lanes"))
        runs = [tuned(tmp_path / name, tiny_model("gpt2"), changes) for name, changes in (("a", on_ray), ("b", {}))]
        assert_same_run(*runs)
        check_that_a_death_repeats_one_call(tmp_path, worker_envs.paid, "auto")
        check_that_the_limit_is_for_one_call(tmp_path, worker_envs.paid, "auto")
    finally:
        ray.shutdown()
    with pytest.raises(UserError, match="names the Ray cluster"):
        dlm.train(tmp_path / "lanes/run")


@pytest.mark.parametrize(
    ("changes", "message"), [({"Runner.num_workers": 5}, "there are 4 lanes"), ({"Runner.ray_address": "auto"}, "too")]
)
def test_settings_that_do_not_fit_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, changes)
