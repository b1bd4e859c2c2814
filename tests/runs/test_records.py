"""What a run records beside its metrics: the user's code, and each scored sample."""

import json
import sys

import numpy as np
import pytest
from helpers import CARTPOLE, cli, flags, python, rows, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dopamine_lm as dlm
from dopamine_lm.errors import EnvironmentCrash, RunWarning

BRIEF = CARTPOLE | {"Runner.num_iterations": 1, "Runner.training_steps": 4, "Runner.evaluation_episodes": 0}
SCRIPT = """
import sys, gymnasium, dopamine_lm as dlm
def limit(): return 9
def make(): return gymnasium.make("CartPole-v1", max_episode_steps=limit())
dlm.Runner(sys.argv[1], None, make, num_iterations=1, training_steps=2, evaluation_episodes=0).run_experiment()
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a module that gin imports, and the helper that it imports, as a new process would find them."""
    monkeypatch.chdir(tmp_path)

    def write(scale, newline="\n"):
        (tmp_path / "my_part.py").write_text("from my_helper import scale\n")
        (tmp_path / "my_helper.py").write_text(f"def scale():\n    return {scale}\n", newline=newline)
        for name in ("my_part", "my_helper"):
            sys.modules.pop(name, None)

    return write


def run(folder, iterations=1, seed=0):
    lines = [flag.partition("=")[2] for flag in flags(BRIEF | {"Runner.num_iterations": iterations})]
    dlm.train(folder, (), ["import my_part", *lines], seed)


@pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")
def test_an_edit_is_named_and_both_versions_are_kept(edit, tmp_path):
    edit(1)
    run("run")
    edit(1, newline="\r\n")
    run("run", 2)
    edit(20)
    with pytest.warns(RunWarning, match=r"my_helper\.py has been edited since step 0"):
        run("run", 3)
    record = json.loads((tmp_path / "run/code.json").read_text())
    copies = [
        (each["from_step"], (tmp_path / "run" / each["copy"]).read_text().split()[-1]) for each in record["my_helper"]
    ]
    assert sorted(record) == ["my_helper", "my_part"] and copies == [(0, "1"), (8, "20")]
    (tmp_path / "my_helper.py").write_text("an edit that Python has not imported")
    with pytest.warns(RunWarning, match="uses the earlier code"):
        run("run", 4)
    assert json.loads((tmp_path / "run/code.json").read_text()) == record


def test_runs_of_different_code_are_never_pooled_silently(edit):
    for seed, scale in enumerate([1, 1, 20]):
        edit(scale)
        run(f"runs/mine_{seed}", seed=seed)
    with pytest.warns(RunWarning, match=r"differ in their code \(my_helper\.py\)"):
        assert dlm.load_metrics("runs").method.tolist() == ["mine (1)", "mine (1)", "mine (2)"]


@pytest.mark.full
def test_a_sweep_warns_of_an_edit_and_counts_a_stopped_run_as_finished(edit, tmp_path):
    (tmp_path / "stopper.py").write_text(
        "import gin, dopamine_lm\n@gin.configurable\ndef stop(m): raise dopamine_lm.StopTraining"
    )
    settings = flags(BRIEF | {"Runner.num_iterations": 5, "Runner.callbacks": "[@stop]"})
    command = ["sweep", "--base_dir=sweep", "--gin_bindings=import my_part", "--gin_bindings=import stopper", *settings]
    for seeds, scale in (("0", 1), ("0,1", 20)):
        edit(scale)
        result = cli(*command, f"--seeds={seeds}", cwd=tmp_path)
        assert ("differ in their code: my_helper.py" in result.stderr) == (scale == 20), result.stderr
    assert [(each["status"], each["steps"]) for each in map(json.loads, result.stdout.splitlines())] == [
        ("done", 4)
    ] * 2


@pytest.mark.full
def test_of_a_script_only_the_functions_that_the_run_uses_are_kept(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python(tmp_path / "script.py", tmp_path / "run").returncode == 0
    assert list(json.loads((tmp_path / "run/code.json").read_text())) == ["__main__.limit", "__main__.make"]


def samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.full
def test_each_sample_is_logged_once(tiny_model, tmp_path):
    def length(prompts, completions, trainer_state):
        if trainer_state.global_step in crashes:
            raise OSError(crashes.pop())
        return [1e9 + len(text) for text in completions]

    def northern(prompts, completions):
        return [1 if prompt == "north" else None for prompt in prompts]

    def tune(name, **changes):
        settings = {"Runner.num_envs": 4, "Runner.num_iterations": 2, "Runner.training_steps": 40, "Decoding.top_k": 8}
        settings |= {"Decoding.max_new_tokens": 4, "Runner.evaluation_episodes": 2, "DQNAgent.min_replay_history": 999}
        prompts = [{"prompt": "north", "step": "first"}, {"prompt": "open the door", "step": "second"}]
        settings |= {f"Runner.{key}": value for key, value in changes.items()}
        dlm.tune(tmp_path / name, tiny_model("gpt2"), prompts, [(0, length), northern], settings)
        return samples(tmp_path / name)

    crashes = []
    logged = tune("whole")
    crashes = [4]
    with pytest.raises(EnvironmentCrash):
        tune("cut", log_samples_every=3)
    assert tune("cut", log_samples_every=3) == logged[::3]
    first, _ = metrics = rows(tmp_path / "whole")
    trained = [each for each in logged if each["phase"] == "train"]
    assert len(trained) == sum(row["train_episodes"] for row in metrics) == len(logged) - 6
    assert {(each["column/step"], each["rewards/northern"], each["reward"]) for each in logged} == {
        ("first", 1, 1),
        ("second", None, 0),
    }
    lengths = [len(each["completion"]) for each in trained if each["step"] <= first["steps"]]
    assert first["train_rewards/length/mean"] - 1e9 == pytest.approx(np.mean(lengths), abs=1e-4)
    assert first["train_rewards/length/std"] == pytest.approx(np.std(lengths), abs=1e-4)
    assert [each["step"] for each in logged[:2]] == [0, 0] and (first["untuned_return"], first["untuned_kl"]) == (
        0.5,
        0,
    )
    events = EventAccumulator(str(tmp_path / "whole/tensorboard")).Reload()
    assert [each.step for each in events.Scalars("Eval/AverageReturns")] == [0, *(row["steps"] for row in metrics)]


@pytest.mark.full
def test_a_dialogue_logs_its_turns(tiny_model, tmp_path):
    settings = {"create_environment.name": "Password-v0", "TransformerEncoder.model_name": tiny_model("llama")}
    settings |= {"Runner.num_envs": 1, "Runner.num_iterations": 1, "Runner.training_steps": 5}
    train(
        tmp_path, settings | {"DQNAgent.min_replay_history": 99, "Runner.evaluation_episodes": 1}, "dialogue/online.gin"
    )
    turns = [(each["step"], each["turn"], each["prompt"]) for each in samples(tmp_path)]
    assert turns == [(1, 1, "open"), (2, 2, "door"), (3, 3, "door"), (4, 4, "door"), (5, 1, "open")]
    assert rows(tmp_path)[0]["untuned_length"] == 4
