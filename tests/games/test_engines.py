"""TextWorld and TextWorldExpress, against their real engines. .ci/full installs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SHORT, flags, rows, train
from run_contents import assert_same_run

from dopamine_lm.errors import UserError
from games.test_listed_games import make, random_episode

pytestmark = pytest.mark.full

TWC = "numLocations=1,numItemsToPutAway=1,includeDoors=0,limitInventorySize=0"
COINS = {"challenge": "tw-coin_collector", "settings": {"level": 2}, "num_games": 2}
SMALL = {**SHORT, "DQNAgent.encoder": "@HashEncoder", "HashEncoder.width": 16, "Combiner.width": 16}


@pytest.mark.parametrize(("game", "params"), [("twc", TWC), ("arithmetic", ""), ("sorting", ""), ("mapreader", "")])
def test_express_lanes_play_as_the_packages_own_class(game, params):
    from textworld_express import TextWorldExpressEnv

    theirs = TextWorldExpressEnv()
    ours, neighbour = (make("TextWorldExpress", game=game, params=params, split=split) for split in ("test", "train"))
    observation, info = theirs.reset(20_007, "test", game, params, generateGoldPath=True)
    assert ours.reset(seed=7)[0] == f"{info['taskDescription']}\n\n{observation.strip()}"
    rewards = []
    for action in theirs.getGoldActionSequence():
        random_episode(neighbour, 0)
        observation, reward, done, info = theirs.step(action)
        step = ours.step(action)
        assert step[:3] == (observation.strip(), reward, done)
        assert sorted(step[4]["valid_actions"]) == sorted(info["validActions"])
        rewards.append(step[1])
    assert sum(rewards) == pytest.approx(1) and step[4]["won"]


def test_express_splits_are_apart_and_a_failure_scores_nothing():
    envs = [make("TextWorldExpress", params=TWC, split=split, num_games=20) for split in ("train", "dev", "test")]
    starts = [{env.reset(seed=seed)[0] for seed in range(5, 45)} for env in envs]
    assert all(10 < len(each) <= 20 for each in starts) and len(set.union(*starts)) == sum(map(len, starts))
    env = make("TextWorldExpress", game="arithmetic")
    failures = [steps for seed in range(30) if len(steps := random_episode(env, seed)) < 50 and not steps[-1][2]["won"]]
    assert {sum(reward for _, reward, _ in steps) for steps in failures} == {0}
    assert any(steps[-1][1] == -0.5 for steps in failures)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("TextWorldExpress", {"game": "tvc"}, "Valid game names: .*twc"),
        ("TextWorldExpress", {"params": "rooms=1"}, "Known properties: numLocations"),
        ("TextWorldExpress", {"params": "numLocations=a"}, "name=number"),
        ("TextWorldExpress", {"split": "valid"}, "'train', 'dev' or 'test'"),
        ("TextWorld", {}, "either games"),
        ("TextWorld", {"games": "nowhere"}, "no TextWorld game or folder"),
        ("TextWorld", {"challenge": "coin_collector"}, "Did you mean 'tw-coin_collector'"),
        ("TextWorld", {"challenge": "tw-coin_collector"}, "required: --level"),
    ],
)
def test_a_mistake_in_the_kwargs_is_named(name, kwargs, message):
    with pytest.raises(UserError, match=message):
        make(name, **kwargs)


def test_textworld_games_files_and_splits(tmp_path):
    train_env, test_env = (make("TextWorld", **COINS, split=split) for split in ("train", "test"))
    starts = [env.reset(seed=seed)[0] for env in (train_env, test_env) for seed in range(4)]
    assert len(set(starts)) == 4 and not any("$$" in start for start in starts)
    assert train_env.step("look")[0] == train_env.step("look")[0]  # no status line counts the turns
    game = train_env.unwrapped._games[0]
    for folder in ("Train", "valid"):
        (tmp_path / folder).mkdir()
        for suffix in (".z8", ".json"):
            shutil.copy(game.with_suffix(suffix), tmp_path / folder)
    for kwargs in ({"games": game}, {"games": game.parent}, {"games": tmp_path}, {"games": tmp_path, "split": "dev"}):
        assert random_episode(make("TextWorld", **kwargs), 0) == random_episode(train_env, 0)
    with pytest.raises(UserError, match="no folder named test"):
        make("TextWorld", games=tmp_path, split="test")
    next(tmp_path.glob("Train/*.json")).unlink()
    with pytest.raises(UserError, match=r"needs the \.json file"):
        make("TextWorld", games=tmp_path)


def test_tw_make_is_found_when_it_is_neither_beside_python_nor_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setenv("DOPAMINE_LM_CACHE", str(tmp_path))
    assert "coin" in make("TextWorld", **COINS).reset(seed=0)[0]


def test_textworlds_running_score_becomes_rewards():
    env = make("TextWorld", challenge="tw-simple", settings={"rewards": "dense", "goal": "brief"}, num_games=1)
    walkthrough = json.loads(env.unwrapped._games[0].with_suffix(".json").read_text())["metadata"]["walkthrough"]
    env.reset(seed=0)
    steps = [env.step(command) for command in walkthrough]
    assert {step[1] for step in steps} <= {0, 1} and sum(step[1] for step in steps) > 5
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True] and steps[-1][4]["won"]


@pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")
@pytest.mark.parametrize(("name", "kwargs"), [("TextWorldExpress", {"params": TWC}), ("TextWorld", COINS)])
def test_a_run_on_an_engine_continues_exactly(tmp_path, name, kwargs):
    settings = {**SMALL, "create_environment.name": f"dopamine_lm/{name}-v0", "create_environment.kwargs": kwargs}
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", {**settings, "Runner.num_iterations": 1})
    train(tmp_path / "parts", settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("name", ["TextWorldExpress", "ChessEndgame"])
def test_ctrl_c_in_a_terminal_spares_the_engine_and_saves(tmp_path, name):
    settings = {**SMALL, "create_environment.name": f"dopamine_lm/{name}-v0", "Runner.num_iterations": 10**6}
    settings |= {"DQNAgent.min_replay_history": 10**9}
    command = [Path(sys.executable).with_name("dopamine-lm"), "train", f"--base_dir={tmp_path}", *flags(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if (tmp_path / "metrics.jsonl").exists() and rows(tmp_path))
        os.killpg(process.pid, signal.SIGINT)
        assert "Stopped and saved" in process.stderr.read()
    assert process.returncode == 130
