import random
import signal
import subprocess
import sys

import gin
import kill_and_resume
import pytest
from helpers import CARTPOLE, SHORT, bindings, cli, files_in, flags, process_environment, rows, slow, train
from run_contents import assert_same_run, run_contents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Alarm

import dopamine_lm as dlm
from dopamine_lm.core import experiment
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.metrics import MetricsLog
from dopamine_lm.runs.stopping import StopSignals

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    train(folder, CARTPOLE)
    return folder


@gin.configurable
def announce(prefix=""):
    return lambda metrics: print(prefix, metrics["steps"])


def logged_steps(folder):
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    steps = [row["steps"] for row in rows(folder)]
    assert [event.step for event in events.Scalars("Eval/AverageReturns")] == steps
    return steps


@pytest.mark.parametrize("scenario", [name if name == "cartpole" else slow(name) for name in kill_and_resume.SCENARIOS])
def test_a_killed_run_ends_as_one_that_was_never_stopped(scenario, tmp_path, tiny_model):
    changes = {"TransformerEncoder.model_name": tiny_model("bert")} if scenario.startswith("text") else {}
    if scenario == "lora":
        changes["TransformerEncoder.model_name"] = tiny_model("llama")
        changes["ClassifierReward.model_name"] = tiny_model("llama-classifier")
    kill_and_resume.check(scenario, 1, tmp_path, random.Random(scenario), changes)


def test_stopping_anywhere_changes_nothing(tmp_path, reference, capsys):
    """Five rounds: in the warm-up, twice in training, in an evaluation, and after it."""
    dlm.load_gin_configs("agents/dqn.gin", bindings(CARTPOLE))
    runner = dlm.Runner(tmp_path, None, lambda: Alarm(dlm.create_environment()))
    resumed_steps = []
    handler = signal.getsignal(signal.SIGINT)
    restore = experiment.Experiment.restore
    alarms = iter([30, 20, 43, 60, -1])  # steps after each restore

    def restore_and_set_alarm(self, checkpoint):
        restore(self, checkpoint)
        resumed_steps.append((checkpoint.manifest["steps"], checkpoint.manifest["ends_iteration"]))
        Alarm.countdown = next(alarms)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment.Experiment, "restore", restore_and_set_alarm)
        Alarm.countdown = 10
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                runner.run_experiment()
        runner.run_experiment()
    assert resumed_steps[:4] == [(10, None), (40, None), (60, None), (100, None)] and 100 < resumed_steps[4][0] < 200
    assert "Stopped and saved at step 10. To continue, run the same command" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler
    assert logged_steps(tmp_path) == [100, 200]
    assert_same_run(tmp_path, reference)


@pytest.mark.full
def test_drawn_fractions_augmentation_spectral_norm_and_soft_targets_resume_exactly(tmp_path):
    settings = {
        **SHORT,
        "create_environment.name": "toy/Fork-v0",
        "create_environment.kwargs": {"side": 8},
        "Runner.training_steps": 40,
        "Runner.evaluation_episodes": 0,
        "DQNAgent.encoder": "@MLP",
        "MLP.hidden_sizes": (4,),
        "MLP.spectral_norm": True,
        "DQNAgent.stack_size": 1,
        "QHead.hidden_sizes": (4,),
        "DQNAgent.update_period": 4,
        "DQNAgent.batch_size": 4,
        "DQNAgent.augmentation": "@RandomShift",
        "DQNAgent.target_update_rate": 0.5,
    }
    train(tmp_path / "whole", settings, ["atari/btr.gin"])
    for iterations in (1, 2):
        train(tmp_path / "stopped", {**settings, "Runner.num_iterations": iterations}, ["atari/btr.gin"])
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.full
def test_repeated_random_actions_resume_exactly(tmp_path):
    settings = {**CARTPOLE, "DQNAgent.longest_random_repeat": 30, "DQNAgent.epsilon_train": 1.0}
    train(tmp_path / "whole", settings)
    for iterations in (1, 2):
        train(tmp_path / "stopped", {**settings, "Runner.num_iterations": iterations})
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.full
def test_sigterm_saves_and_a_second_process_is_refused(tmp_path):
    endless = {**CARTPOLE, "Runner.training_steps": 10**8, "Runner.checkpoint_period": 100}
    command = [sys.executable, "-m", "dopamine_lm.train", f"--base_dir={tmp_path}", *flags(endless)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=process_environment()) as process:
        try:
            kill_and_resume.wait_for_checkpoint(process, tmp_path, 2)
            with pytest.raises(UserError, match="in use by another process"):
                train(tmp_path, endless)
        finally:
            process.terminate()
        messages = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert f"Stopped and saved at step {RunFolder(tmp_path).resume().manifest['steps']}. To continue" in messages
    assert "Traceback" not in messages


@pytest.mark.full
def test_a_closed_terminal_saves_unless_the_run_is_under_nohup(tmp_path):
    outer = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("The run left SIGHUP to kill it."))
    dlm.load_gin_configs("agents/dqn.gin", bindings(CARTPOLE))
    try:
        with pytest.raises(SystemExit, match="129"):
            dlm.Runner(tmp_path, callbacks=[lambda _: signal.raise_signal(signal.SIGHUP)]).run_experiment()
        assert 100 <= RunFolder(tmp_path).resume().manifest["steps"] < 200
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        dlm.Runner(tmp_path, callbacks=[lambda _: signal.raise_signal(signal.SIGHUP)]).run_experiment()
    finally:
        signal.signal(signal.SIGHUP, outer)
    assert logged_steps(tmp_path) == [100, 200]


@pytest.mark.filterwarnings("ignore:.*exact copies")
def test_a_save_does_not_hold_earlier_transcripts_and_tensorboard_keeps_them(tmp_path):
    settings = {**SHORT, "create_environment.name": "dopamine_lm/Maze-v0", "DQNAgent.encoder": "@HashEncoder"}
    settings |= {"HashEncoder.width": 4, "Runner.training_steps": 2}
    for iterations in (2, 4):
        train(tmp_path, settings | {"Runner.num_iterations": iterations})
    history = RunFolder(tmp_path).resume().training()["history"]
    assert [bool(texts) for _, _, texts, _ in history] == [False, False, False, True]
    events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("Eval/Transcript")] == [2, 4, 6, 8]


@pytest.mark.full
def test_evaluation_does_not_affect_training_and_the_seed_does(tmp_path, reference):
    train(tmp_path / "a", {**CARTPOLE, "Runner.evaluation_episodes": 5})
    train(tmp_path / "b", CARTPOLE, seed=1)
    replays = [run_contents(folder)["replay"] for folder in (reference, tmp_path / "a", tmp_path / "b")]
    assert replays[0] == replays[1] != replays[2]


def test_logs_that_a_crash_left_short_or_long_are_put_right(tmp_path, reference, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MetricsLog, "append", lambda *arguments: 1 / 0)
        train(tmp_path, CARTPOLE)
    assert rows(tmp_path) == []
    (tmp_path / "metrics.jsonl").write_bytes((reference / "metrics.jsonl").read_bytes() + b'{"iterat')
    for events in (reference / "tensorboard").iterdir():
        (tmp_path / "tensorboard" / events.name).write_bytes(events.read_bytes()[:-3])
    with pytest.warns(RunWarning, match="went past the checkpoint"):
        train(tmp_path, CARTPOLE)
    assert logged_steps(tmp_path) == [100, 200]
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("name", ["toy/Unseeded-v0", "toy/Scripted-v0"])
def test_an_env_that_its_seed_does_not_determine_continues_and_says_so(tmp_path, name):
    settings = {**CARTPOLE, "create_environment.name": name, "DQNAgent.update_horizon": 3}
    train(tmp_path, {**settings, "Runner.num_iterations": 1})
    with pytest.warns(RunWarning, match="not exact: its seed does not determine the environment"):
        train(tmp_path, settings)
    assert logged_steps(tmp_path) == [100, 200]


@pytest.mark.full
def test_another_thread_count_continues_and_says_so(tmp_path):
    train(tmp_path, {**CARTPOLE, "Runner.num_iterations": 1})
    result = cli(
        "train", f"--base_dir={tmp_path}", "--gin_bindings=Runner.num_iterations=2", TF_NUM_INTRAOP_THREADS="97"
    )
    assert "not exact: the thread count was" in result.stderr
    assert logged_steps(tmp_path) == [100, 200]


def test_other_settings_are_refused_with_the_difference(reference):
    before = files_in(reference)
    with pytest.raises(UserError) as caught:
        train(reference, {**CARTPOLE, "DQNAgent.gamma": 0.5, "DQNAgent.sampler": "@PrioritizedSampler"}, seed=4)
    for line in (
        "DQNAgent.gamma: was 0.99, now 0.5",
        "was @UniformSampler, now @PrioritizedSampler",
        "seed: was 0, now 4",
    ):
        assert line in str(caught.value)
    assert files_in(reference) == before


def test_arguments_passed_in_python_count_as_settings(reference):
    dlm.load_gin_configs([], bindings(CARTPOLE))
    runner = dlm.Runner(reference, lambda _, env, summary_writer: dlm.DQNAgent(env, update_period=2))
    with pytest.raises(UserError, match=r"DQNAgent\.update_period: was 4, now 2"):
        runner.run_experiment()


def test_safe_settings_may_change_and_the_seed_is_remembered(tmp_path):
    train(tmp_path, CARTPOLE, seed=5)
    safe = {
        "Runner.num_iterations": 3,
        "Runner.evaluation_episodes": 1,
        "Runner.checkpoint_period": 30,
        "DQNAgent.epsilon_eval": 0.5,
        "DQNAgent.replay_capacity": 1.5e2,  # the same, spelled otherwise
        "MLP.hidden_sizes": [16],
        "announce.prefix": "Done:",
    }
    dlm.train(tmp_path, "agents/dqn.gin", [*bindings({**CARTPOLE, **safe}), "Runner.callbacks = [@announce()]"])
    assert [row["eval_episodes"] for row in rows(tmp_path)] == [2, 2, 1]
    assert "Runner.num_iterations = 3\n" in (tmp_path / "config.gin").read_text()


@pytest.mark.full
def test_init_from_starts_a_new_run_from_anothers_weights(tmp_path, reference):
    frozen = {**CARTPOLE, "Runner.init_from": str(reference), "Adam.learning_rate": 0, "DQNAgent.gamma": 0.5}
    frozen["DQNAgent.scale_observations"] = False  # the statistics that it takes over then stay as they are
    train(tmp_path / "a", frozen, seed=9)
    values = [dlm.load_policy(folder).q_values([0.1] * 4).tolist() for folder in (reference, tmp_path / "a")]
    assert values[0] == values[1] and logged_steps(tmp_path / "a") == [100, 200]

    with pytest.warns(RunWarning, match="fits head/state_0/kernel, head/state_0/bias, which start afresh"):
        train(tmp_path / "b", {**frozen, "QHead.dueling": True})
    with pytest.raises(UserError, match="none of the weights"):
        train(tmp_path / "c", {**frozen, "MLP.hidden_sizes": (5,), "create_environment.name": "Acrobot-v1"})


def test_a_second_ctrl_c_stops_at_once():
    with StopSignals() as signals:
        signal.raise_signal(signal.SIGINT)
        assert signals.received == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
