import json
import shutil

import gymnasium
import pytest
from helpers import CARTPOLE, SHORT, bindings, cli, flags, python, rows, train

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import RunWarning, UserError

PLUGIN = """
import pathlib, gin, gymnasium, keras
pathlib.Path("imported").touch()
gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv")

@gin.configurable
def Tanh(units=4):
    return keras.layers.Dense(units, "tanh")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, CARTPOLE)
    return folder


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["configs"]])
def test_help_and_configs_answer_without_tensorflow(arguments):
    result = cli(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0 and "dopamine_lm.cli" in result.stderr and "tensorflow" not in result.stderr
    assert {"--help": "evaluate", "train": "--gin_files", "configs": "text/maze.gin"}[arguments[0]] in result.stdout


def test_evaluate_prints_one_json_object(run, capsys):
    result = cli("evaluate", "--base_dir", run, "--episodes", 3, "--checkpoint", "best")
    figures = json.loads(result.stdout)
    assert len(figures["returns"]) == 3 and figures["lengths"] == figures["returns"]
    assert figures["mean_return"] == pytest.approx(sum(figures["returns"]) / 3)

    assert main(["evaluate", f"--base_dir={run}", "--episodes=3", "--checkpoint=best"]) == 0
    assert json.loads(capsys.readouterr().out) == figures
    assert main(["evaluate", f"--base_dir={run}", "--gin_bindings=Runner.max_steps_per_episode=2"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--gin_files=classic/dqn.gin"], "--base_dir is required"),
        (["train", "--base_dir=a", "--gin_file=x"], "Did you mean: gin_files"),
        (["train", "--base_dir=a", "--gin_bindings", "DQNAgent.gamma", "=", "1"], "Quote each binding"),
        (["train", "--base_dir=a", "--gin_files=classic/dqm.gin"], "Did you mean 'classic/dqn.gin'"),
        (["train", "--base_dir=a"], "No environment is named"),
        (
            [
                "train",
                "--base_dir=a",
                *flags({**CARTPOLE, "DQNAgent.encoder": "@NatureCNN"})[:-2],
                "--gin_bindings=DQNAgent.encoder=@NatureCNN",
            ],
            "@MLP.\n",
        ),
        (["evaluate", "--base_dir=a"], "There is no run in"),
        (["evaluate", "--base_dir=a", "--episodes=0"], "episodes"),
    ],
)
def test_a_mistake_ends_with_a_few_lines(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert output.out == "" and message in output.err and len(output.err.splitlines()) <= 2


@pytest.mark.full
def test_a_mistake_in_a_real_process_has_no_traceback_and_no_noise(tmp_path):
    result = cli("train", f"--base_dir={tmp_path}", "--gin_bindings=create_environment.name='Breakot'")
    assert result.returncode == 1
    assert result.stderr == "Error: 'Breakot' is neither a Gymnasium id nor an Atari game. Did you mean 'Breakout'?\n"


@pytest.mark.full
def test_a_run_starts_quietly_with_its_model_its_device_and_its_folder(tmp_path, tiny_model):
    settings = {**SHORT, "create_environment.name": "dopamine_lm/Maze-v0", "Runner.num_iterations": 1}
    settings |= {"TransformerEncoder.model_name": tiny_model("gpt2"), "QHead.hidden_sizes": ()}
    result = cli(
        "train", f"--base_dir={tmp_path}", *flags(settings), CUDA_VISIBLE_DEVICES="", TF_NUM_INTRAOP_THREADS="1"
    )
    warning, first, second, third, *_ = result.stderr.splitlines()
    assert warning.startswith("Warning: The model's vocabulary lacks")
    assert first == f"Training {tiny_model('gpt2')} with QHead (68 weights learn) on the CPU (1 thread)."
    assert second == f"Logs and checkpoints are in {tmp_path}." and third.startswith("iteration 0 ")


def test_a_gpu_that_tensorflow_cannot_load_is_reported(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
    with pytest.warns(RunWarning, match=r"GPU 0: Tesla T4, which TensorFlow could not load.*\[gpu\]"):
        train(tmp_path / "run", {**CARTPOLE, "Runner.num_iterations": 1, "Runner.training_steps": 2})


def test_an_exception_in_the_users_env_keeps_its_traceback(tmp_path, capsys):
    settings = {**SHORT, "create_environment.name": "toy/Faulty-v0", "create_environment.kwargs": {"fault": "raises"}}
    assert main(["train", f"--base_dir={tmp_path}", *flags(settings)]) == 1
    messages = capsys.readouterr().err
    assert "toy_envs.py" in messages and "return 1 / 0" in messages and "toy/Faulty-v0, lane 0, step 5" in messages


@pytest.mark.full
def test_a_run_folder_imports_nothing_unless_it_is_trusted(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "mine.gin").write_text("import plugin\ncreate_environment.name = 'Mine-v0'\nDQNAgent.encoder = @Tanh\n")
    assert cli("train", "--base_dir=run", "--gin_files=mine.gin", *flags(SHORT), cwd=tmp_path).returncode == 0
    (tmp_path / "imported").unlink()

    untrusting = """
import dopamine_lm.cli
for command in ("evaluate", "train"):
    dopamine_lm.cli.main([command, "--base_dir=run"])
dopamine_lm.load_metrics("run")
dopamine_lm.load_policy("run")
"""
    assert python("-c", untrusting, cwd=tmp_path).stderr.count("pass --trust_code") == 3
    assert not (tmp_path / "imported").exists()
    assert len(json.loads(cli("evaluate", "--base_dir=run", "--trust_code", cwd=tmp_path).stdout)["returns"]) == 2


def test_a_policy_loads_without_the_envs_module_and_evaluate_asks_for_trust(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    config = shutil.copytree(run, tmp_path / "run") / "config.gin"
    config.write_text("import plugin\n" + config.read_text().replace("'CartPole-v1'", "'plugin:Mine-v0'"))
    assert dlm.load_policy("run").act([0.0] * 4) in (0, 1)
    assert main(["evaluate", "--base_dir=run"]) == 1
    assert "names the module 'plugin'" in capsys.readouterr().err
    assert not (tmp_path / "imported").exists()


def test_a_python_object_that_a_run_needs_is_named(tmp_path, capsys):
    def create_env():
        return dlm.create_environment("CartPole-v1")

    dlm.Runner(tmp_path, None, create_env, num_iterations=1, training_steps=5, evaluation_episodes=0).run_experiment()
    assert main(["evaluate", f"--base_dir={tmp_path}"]) == 1
    assert "Runner.create_environment_fn. %python.create_env stands for" in capsys.readouterr().err


@pytest.mark.full
def test_generate_replies_for_a_dialogue_whose_environment_came_from_python(tmp_path, capsys):
    class Interview(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(200)

        def reset(self, *, seed=None, options=None):
            return "Ask me.", {}

        def step(self, action):
            return "Thanks.", float(len(action)), True, False, {}

    settings = {"TransformerEncoder.model_name": "random:16x2", "TransformerEncoder.max_length": 64, "Lora.blocks": 1}
    settings |= {"Runner.num_iterations": 1, "Runner.training_steps": 2, "Runner.num_envs": 2}
    settings |= {"Runner.evaluation_episodes": 0, "Decoding.max_new_tokens": 6, "Decoding.temperature": 0.0}
    dlm.load_gin_configs("dialogue/online.gin", bindings(settings))
    dlm.Runner(tmp_path, create_environment_fn=Interview).run_experiment()

    def replies(*options):
        capsys.readouterr()
        assert main(["generate", f"--base_dir={tmp_path}", "--prompt=Ask me.", *options]) == 0
        return [json.loads(line)["completion"] for line in capsys.readouterr().out.splitlines()]

    greedy = dlm.load_policy(tmp_path).act("Ask me.")
    assert greedy and replies() == [greedy]
    assert len(set(replies("--temperature=1", "--num_samples=3", "--seed=0"))) == 3


def test_generate_sends_other_agents_to_what_works_for_them(run, capsys):
    assert main(["generate", f"--base_dir={run}", "--prompt=Hello"]) == 1
    assert "writes no text. dopamine_lm.load_policy" in capsys.readouterr().err


def test_load_metrics_skips_a_line_that_is_being_written_and_names_a_damaged_one(run, tmp_path):
    metrics = shutil.copytree(run, tmp_path / "run") / "metrics.jsonl"
    metrics.write_text(metrics.read_text() + '{"iter')
    assert len(dlm.load_metrics(metrics.parent)) == len(rows(run))
    metrics.write_text(metrics.read_text() + "\n")
    with pytest.raises(UserError, match="line 3"):
        dlm.load_metrics(metrics.parent)


def test_a_module_that_the_command_itself_names_needs_no_trust(tmp_path):
    settings = {**SHORT, "create_environment.name": "toy_envs:toy/Endless-v0", "DQNAgent.min_replay_history": 999}
    for iterations in (1, 2):
        assert main(["train", f"--base_dir={tmp_path}", *flags({**settings, "Runner.num_iterations": iterations})]) == 0
    assert len(rows(tmp_path)) == 2
    assert main(["train", f"--base_dir={tmp_path}"]) == 1
