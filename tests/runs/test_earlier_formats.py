"""The folders in fixtures/ stand for what users have stored. Never make them again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TESTS, files_in, rows, slow
from public_surface import surface
from run_contents import assert_same_run
from stored_runs import DATA_SETS, NO_LONGER_MADE, RUNS, behaviour, command, serve

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import RunWarning
from dopamine_lm.offline.formats import read_episodes

# On a machine unlike the one that made them.
pytestmark = pytest.mark.filterwarnings("ignore:The run continues validly")
ONE_MORE = "Runner.num_iterations = 3"
FIXTURES = TESTS / "fixtures"
MODELS = str(FIXTURES / "models")
NEW_IN_FORMAT_2 = ("dict_observations", "text_actions", "recurrent_with_hooks", "rollouts", "lora", "dialogue")
NEW_IN_FORMAT_2 += ("rainbow", "normalized", "critic", "express")
NEW_IN_FORMAT_3 = ("turn_critic", "reader", "attention", "table", "fine_tuned")
UP_TO_FORMAT_2 = [kind for kind in RUNS if kind not in NEW_IN_FORMAT_3]
KINDS = [f"format_1_kinds/{kind}" for kind in UP_TO_FORMAT_2 if kind not in NEW_IN_FORMAT_2]
KINDS += [f"format_2_kinds/{kind}" for kind in UP_TO_FORMAT_2 if kind != "idle_average"]  # which 2 refused
KINDS += [f"format_3_kinds/{kind}" for kind in RUNS if kind not in NO_LONGER_MADE]
QUICK_KINDS = [f"format_1_kinds/{kind}" for kind in ("atari", "dopamine_gin", "text", "own_modules", "logged_arrays")]
QUICK_KINDS += ["format_2_kinds/atari", "format_2_kinds/lora", "format_3_kinds/table", "format_3_kinds/fine_tuned"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes into a fixture's copy, and returns what is expected of it."""

    def enter_copy(name):
        monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
        for config in Path().glob("run/config.gin"):  # a model may move, because the run knows its digest
            config.write_text(config.read_text().replace("'/models/", f"'{MODELS}/"))
        return json.loads(Path("expected.json").read_text()) if Path("expected.json").exists() else None

    return enter_copy


def test_a_stored_run_opens_and_continues(enter):
    expected = enter("format_1")
    run = Path()
    for checkpoint, values in expected["q_values"].items():
        assert dlm.load_policy(run, checkpoint).q_values(expected["observation"]) == pytest.approx(values, abs=1e-5)
    earlier = rows(run)
    dlm.train(run, gin_bindings=[ONE_MORE])
    assert rows(run)[:2] == earlier and dlm.load_metrics(run).steps.tolist() == [100, 200, 300]
    assert rows(run)[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)
    assert json.loads(Path("format.json").read_text()) == {"format_version": 3, "began_in": 1}
    dlm.train(run, gin_bindings=[ONE_MORE])  # it opens again, from the converted replay


@pytest.mark.full
@pytest.mark.parametrize("name", ["format_1_text_actions", "format_1_logged"])
def test_stored_runs_on_text_and_on_a_data_set_open_and_continue(enter, name):
    expected = enter(name)
    assert dlm.load_policy("run").q_values(*expected["query"]) == pytest.approx(expected["q_values"], abs=1e-4)
    dlm.train("run", gin_bindings=[ONE_MORE])
    assert rows("run")[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)


@pytest.mark.full
def test_a_stored_tuned_model_opens_and_continues(enter):
    def says_red(prompts, completions):
        return ["red" in text for text in completions]

    expected = enter("format_1_tuned")
    prompts = ["go north", "open the door"]
    assert dlm.load_policy("run").generate(prompts * 2, beta=1000, seed=0) == expected["completions"]
    dlm.tune("run", f"{MODELS}/gpt2", prompts, says_red, [*expected["bindings"], ONE_MORE])
    assert rows("run")[2]["loss"] == pytest.approx(expected["next_loss"], rel=0.05)


@pytest.mark.full
def test_a_stored_run_still_reads_the_last_512_tokens_of_a_prompt(enter):
    enter("format_2_kinds/lora")
    for _ in range(2):  # as it was stored, and as today's release saves it
        with pytest.warns(RunWarning, match="lose their beginning, to fit in 508 tokens"):
            (completion,) = dlm.load_policy("run")._sampler.complete(["a" * 600 + "b" * 508], 0)
        assert len(set(completion.prompt)) == 1
        dlm.train("run", (), "Runner.num_iterations = 2")


def test_a_stored_sweep_is_read_and_known_to_be_finished(enter):
    enter("format_1_sweep")
    (run,) = Path().glob("runs/*/seed_0")
    before = files_in(run)
    assert main(["sweep", "--base_dir=runs", "--sweep_file=sweep.toml"]) == 0
    assert files_in(run) == before and list(Path().glob("runs/*/seed_*")) == [run]
    assert dlm.load_metrics("runs")[["DQNAgent.gamma", "steps"]].to_numpy().tolist() == [[0.5, 100]]


def draws_other_prompts():
    """Format 1 also drew the blank prompt of this table, so the run goes on with other completions."""
    return Path.cwd().match("format_1_kinds/tuned_on_a_table")


def assert_next_row(expected):
    if Path.cwd().match("format_2_kinds/dialogue"):  # it goes on by another loss
        del expected["next_row"]["loss"]
    for name, value in expected["next_row"].items():
        share = 0.5 if draws_other_prompts() and name in ("loss", "train_return") else 0.05
        assert rows("run")[1][name] == (value and pytest.approx(value, rel=share)), name


@pytest.mark.parametrize("kind", [kind if kind in QUICK_KINDS else slow(kind) for kind in KINDS])
def test_each_kind_of_stored_run_acts_as_it_did(enter, kind):
    expected = enter(kind)
    assert behaviour("run") == pytest.approx(expected["behaviour"], abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_stored_run_continues_with_its_first_command(enter, kind):
    expected = enter(kind)
    given = [binding.replace("MODELS", MODELS) for binding in expected["gin_bindings"]]
    dlm.train("run", expected["gin_files"], [*given, "Runner.num_iterations = 2"])
    assert_next_row(expected)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_stored_run_evaluates_and_continues_by_its_own_config(enter, kind):
    expected = enter(kind)
    if "returns" in expected:
        returns = command("evaluate", "--base_dir=run", "--episodes=2", "--trust_code")["returns"]
        assert returns == pytest.approx(expected["returns"], abs=0.05 if draws_other_prompts() else 1e-4)
    dlm.train("run", (), "Runner.num_iterations = 2", trust_code=True)
    assert_next_row(expected)


@pytest.mark.full
def test_a_stored_dialogue_goes_on_with_a_critic_that_learns_from_its_old_replay_too(enter):
    enter("format_2_kinds/dialogue")
    assert dlm.load_metrics("run")["steps"].tolist() == [40]
    with pytest.warns(RunWarning, match="goes on with its adapters and replay, and a new TurnCritic"):
        dlm.train(shutil.copytree("run", "whole"), (), ONE_MORE)
    assert rows("whole")[1]["mean_q"] < 0 and rows("whole")[1]["updates"] == 30
    for iterations in (2, 3):
        dlm.train("run", (), f"Runner.num_iterations = {iterations}")
    assert_same_run("run", "whole")


@pytest.mark.full
@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_served_run_acts_as_it_did_and_continues(enter, version):
    expected = enter(f"format_{version}_kinds/served")
    assert behaviour("run") == pytest.approx(expected["behaviour"], abs=1e-4)
    serve("run", *expected["flags"], "--gin_bindings=Runner.num_iterations = 2")
    assert_next_row(expected)


@pytest.mark.full
@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_sweep_whose_shipped_config_has_changed_is_finished_and_goes_on(enter, version):
    enter(f"format_{version}_kinds/sweep")
    runs = sorted(Path().glob("runs/*/seed_0"))
    before = [files_in(run / "checkpoints") for run in runs]
    sweep = ["sweep", "--base_dir=runs", "--sweep_file=sweep.toml"]
    assert main(sweep) == 0
    assert [files_in(run / "checkpoints") for run in runs] == before
    assert main([*sweep, "--gin_bindings=Runner.num_iterations = 2"]) == 0
    steps = dlm.load_metrics("runs")[["DQNAgent.gamma", "steps"]].to_numpy().tolist()
    assert steps == [[0.5, 40], [0.5, 80], [0.9, 40], [0.9, 80]]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["atari", "tuned_on_a_table"])
def test_a_stored_run_that_was_converted_continues_exactly(enter, kind):
    enter(f"format_1_kinds/{kind}")
    dlm.train(shutil.copytree("run", "whole"), (), ONE_MORE)
    for iterations in (2, 3):
        dlm.train("run", (), f"Runner.num_iterations = {iterations}")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", DATA_SETS)
def test_a_stored_data_set_is_read_whole(enter, name, version):
    expected = enter(f"format_{version}_kinds/data_sets")[name]
    episodes = list(read_episodes(name))
    assert expected == {
        "episodes": len(episodes),
        "transitions": sum(len(episode.actions) for episode in episodes),
        "mean_return": pytest.approx(sum(sum(episode.rewards) for episode in episodes) / len(episodes)),
    }


def test_the_released_public_surface_is_all_there():
    released = (FIXTURES / "public_surface.txt").read_text().splitlines()
    assert len(released) > 1000 and sorted(set(released) - set(surface())) == []
