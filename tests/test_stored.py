"""The folders in fixtures/ stand for what users have stored. Never make them again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import TESTS, files_in, rows

import dopamine_lm as dlm
from dopamine_lm.cli import main

# On a machine unlike the one that made them.
pytestmark = pytest.mark.filterwarnings("ignore:The run continues validly")
ONE_MORE = "Runner.num_iterations = 3"
MODELS = {"format_1_text_actions": "bert", "format_1_tuned": "gpt2"}


@pytest.fixture
def enter(tmp_path, monkeypatch, tiny_model):
    """Goes into a fixture's copy, and returns what is expected of it."""

    def enter_copy(name):
        monkeypatch.chdir(shutil.copytree(TESTS / "fixtures" / name, tmp_path / name))
        if name in MODELS:  # it has moved, and the run accepts it only if tiny_models still makes the same bytes
            shutil.copytree(tiny_model(MODELS[name]), "model")
            config = Path("run/config.gin")
            config.write_text(re.sub(r"'/models/\w+'", repr(str(Path("model").absolute())), config.read_text()))
        return json.loads(Path("expected.json").read_text()) if Path("expected.json").exists() else None

    return enter_copy


def test_a_stored_run_opens_and_continues(enter):
    expected, run = enter("format_1"), Path()
    for checkpoint, values in expected["q_values"].items():
        assert dlm.load_policy(run, checkpoint).q_values(expected["observation"]) == pytest.approx(values, abs=1e-5)
    earlier = rows(run)
    dlm.train(run, gin_bindings=[ONE_MORE])
    assert rows(run)[:2] == earlier and dlm.load_metrics(run).steps.tolist() == [100, 200, 300]
    assert rows(run)[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)


@pytest.mark.parametrize("name", ["format_1_text_actions", "format_1_logged"])
def test_stored_runs_on_text_and_on_a_data_set_open_and_continue(enter, name):
    expected = enter(name)
    assert dlm.load_policy("run").q_values(*expected["query"]) == pytest.approx(expected["q_values"], abs=1e-4)
    dlm.train("run", gin_bindings=[ONE_MORE])
    assert rows("run")[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)


def test_a_stored_tuned_model_opens_and_continues(enter):
    def says_red(prompts, completions):
        return ["red" in text for text in completions]

    expected, prompts = enter("format_1_tuned"), ["go north", "open the door"]
    assert dlm.load_policy("run").generate(prompts * 2, beta=1000, seed=0) == expected["completions"]
    dlm.tune("run", "model", prompts, says_red, [*expected["bindings"], ONE_MORE])
    assert rows("run")[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)


def test_a_stored_sweep_is_read_and_known_to_be_finished(enter):
    enter("format_1_sweep")
    (run,) = Path().glob("runs/*/seed_0")
    before = files_in(run)
    assert main(["sweep", "--base_dir=runs", "--sweep_file=sweep.toml"]) == 0
    assert files_in(run) == before and list(Path().glob("runs/*/seed_*")) == [run]
    assert dlm.load_metrics("runs")[["DQNAgent.gamma", "steps"]].to_numpy().tolist() == [[0.5, 100]]
