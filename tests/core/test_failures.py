"""When the user's code fails or hangs, the run saves, and continues as if nothing had happened."""

import asyncio
import collections
import math
import multiprocessing
import os
import signal
import sys
import time

import gymnasium
import pytest
from helpers import CARTPOLE, bindings, rows, slow
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.context import set_to
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.errors import EnvironmentCrash, UserError
from dopamine_lm.runs import stopping
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.heartbeat import Heartbeat
from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.stopping import StopSignals, run_signals, waiting_for

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

PRIORITIES = CARTPOLE | {"DQNAgent.sampler": "@PrioritizedSampler", "DQNAgent.longest_random_repeat": 3}
PRIORITIES |= {"DQNAgent.update_period": 2}  # so that every step has updates under way
PRIORITIES |= {"DQNAgent.hooks": "[@ReDo]", "ReDo.period": 46, "ReDo.threshold": 1.0}  # it reads replay as a step fails
RECURRENT = CARTPOLE | {"DQNAgent.memory": "@RecurrentMemory", "RecurrentMemory.units": 4, "DQNAgent.update_period": 2}
RECURRENT |= {"RecurrentMemory.burn_in": 1, "RecurrentMemory.length": 2}


class Flaky(gymnasium.Wrapper):
    """Goes wrong once at each of `faults`, in training's lanes. A fault is due from its step count on."""

    def __init__(self, env, faults, counts):
        super().__init__(env)
        self.faults = faults
        self.counts = counts

    def is_due(self, kind):
        if not (self.faults and self.faults[0][0] == kind and self.counts["steps"] >= self.faults[0][1]):
            return False
        self.faults.pop(0)
        return True

    def reset(self, **arguments):
        if self.is_due("reset"):
            raise OSError("the simulator is down")
        return super().reset(**arguments)

    def step(self, action):
        self.counts["steps"] += 1
        observation, reward, *others = super().step(action)
        if self.is_due("step"):
            raise OSError("the simulator is down")
        if self.is_due("hang"):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGHUP)
            pytest.fail("The second signal was not heard.")
        return observation, math.nan if self.is_due("nan") else reward, *others


def saved_steps(folder):
    return RunFolder(folder).resume().manifest["steps"]


@pytest.mark.parametrize("settings", [PRIORITIES, slow(RECURRENT)])
def test_a_run_saves_when_its_environment_fails_and_continues_exactly(tmp_path, settings, capsys):
    faults = []
    counts = collections.Counter()
    dlm.load_gin_configs("agents/dqn.gin", bindings(settings))

    def run(name):
        dlm.Runner(tmp_path / name, None, lambda: Flaky(dlm.create_environment(), faults, counts)).run_experiment()

    def fail(kind, after_steps, error):
        """Counts the steps from the resume on, because that plays the open episodes again."""
        restore = Experiment.restore

        def restore_and_arm(self, checkpoint):
            faults.clear()
            restore(self, checkpoint)
            faults.append((kind, counts["steps"] + after_steps))

        faults[:] = [(kind, counts["steps"] + after_steps)]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            patch.setattr(Experiment, "restore", restore_and_arm)
            run("cut")
        return saved_steps(tmp_path / "cut")

    run("whole")
    assert fail("step", 48, EnvironmentCrash) == 46  # in the second lane
    assert "Saved at step 46. The same command continues from there." in capsys.readouterr().err
    assert fail("nan", 3, UserError) == 48
    assert fail("hang", 4, SystemExit) == 50
    at_reset = fail("reset", 1, EnvironmentCrash)
    assert 50 <= at_reset < 100
    assert fail("step", 100 - at_reset + 5, EnvironmentCrash) == 100  # in the evaluation
    assert rows(tmp_path / "cut") == []
    run("cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_callback_that_fails_is_called_again_and_those_before_it_are_not(tmp_path):
    heard = []
    outages = [1, 0]

    def first(metrics):
        heard.append(metrics["iteration"])
        return {"double": 2 * metrics["steps"]}

    def second(metrics):
        if outages and metrics["iteration"] == outages[-1]:
            raise OSError(outages.pop())
        return {"triple": metrics["double"] + metrics["steps"]}

    settings = bindings(CARTPOLE | {"DQNAgent.min_replay_history": 999, "Runner.evaluation_episodes": 0})
    for _ in range(2):  # the second failure follows the last iteration
        with pytest.raises(OSError):
            dlm.train(tmp_path, (), settings, callbacks=[first, second])
    for _ in range(2):
        dlm.train(tmp_path, (), settings, callbacks=[first, second])
    assert heard == [0, 1]
    assert [(row["double"], row["triple"]) for row in rows(tmp_path)] == [(200, 300), (400, 600)]


@pytest.mark.full
@pytest.mark.parametrize("config", ["generation/tune.gin", "generation/lora.gin"])
def test_a_reward_that_fails_or_hangs_is_paid_again_for_that_batch_alone(tmp_path, tiny_model, config, capsys):
    is_lora = "lora" in config
    settings = {"Runner.num_envs": 4, "Runner.num_iterations": 2, "Runner.training_steps": 12 if is_lora else 40}
    settings |= {"Decoding.max_new_tokens": 4, "Runner.evaluation_episodes": 5, "Decoding.top_k": 8}
    settings |= {"DQNAgent.min_replay_history": 4, "DQNAgent.batch_size": 4}
    paid = []
    faults = {}  # by the count of batches that have been paid for

    async def judge(completions):
        if len(completions) == 3:  # the trial at each start
            return [0, 1, 2]
        fault = faults.pop(len(paid), None)
        if fault == "raises":
            raise OSError("too many requests")
        if fault == "nan":
            return [math.nan] * len(completions)
        if fault == "hangs":
            os.kill(os.getpid(), signal.SIGTERM)
            said = ""
            for _ in range(1000):
                await asyncio.sleep(0.02)
                said += capsys.readouterr().err
                if "Waiting for the reward function before stopping" in said:
                    os.kill(os.getpid(), signal.SIGINT)
                    await asyncio.sleep(60)
                    break
            return None
        paid.append(completions)
        return [len(text) for text in completions]

    def tune(name):
        model = tiny_model("llama" if is_lora else "gpt2")
        dlm.tune(tmp_path / name, model, ["north", "open the door"], judge, settings, gin_files=config)

    tune("whole")
    expected = list(paid)
    paid.clear()
    evaluation = [len(batch) for batch in expected].index(5, 1)
    faults |= {1: "raises", 2: "hangs", evaluation: "nan"}  # the first comes right after the untuned evaluation
    for error in (EnvironmentCrash, KeyboardInterrupt, UserError):
        with pytest.raises(error):
            tune("cut")
    tune("cut")
    assert paid == expected
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert (tmp_path / "cut/samples.jsonl").read_bytes() == (tmp_path / "whole/samples.jsonl").read_bytes()


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_second_signal_of_any_kind_stops_at_once(first, second):
    outer = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with StopSignals() as signals:
            signal.raise_signal(first)
            signals.received_at -= stopping._ECHO_SECONDS
            with pytest.raises(KeyboardInterrupt if second == signal.SIGINT else SystemExit):
                signal.raise_signal(second)
    finally:
        signal.signal(signal.SIGHUP, outer)


def test_a_signal_that_is_delivered_twice_lets_the_run_save(monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 60)
    with StopSignals() as signals:
        for _ in range(2):  # as `timeout` sends it, to the process and to its group
            signal.raise_signal(signal.SIGTERM)
    assert signals.received == signal.SIGTERM


def test_a_reward_function_can_end_a_process_that_it_forks():
    context = multiprocessing.get_context("fork")
    has_started = context.Event()

    def check_an_answer():
        has_started.set()
        sum(range(10**12))  # native code, during which no Python handler runs

    with StopSignals():
        child = context.Process(target=check_an_answer)
        child.start()
        has_started.wait(30)
        child.terminate()
        child.join(30)
        child.kill()
    assert child.exitcode == -signal.SIGTERM


def test_a_forked_childs_own_handler_survives_its_own_fork():
    def in_a_fork(function):
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(function()))
        child.start()
        child.join()
        return child.exitcode

    def ignore_and_fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return in_a_fork(lambda: signal.raise_signal(signal.SIGTERM))

    with StopSignals():
        assert in_a_fork(ignore_and_fork) == 0


def test_a_piped_run_says_how_far_it_is_and_what_it_waits_for(capsys):
    signals = StopSignals()
    progress = ["steps 16 of 512"]
    beat = Heartbeat(Display(), signals, lambda: progress[0])

    def said_after(seconds):
        beat.look(time.monotonic() + seconds)
        return capsys.readouterr().err

    assert said_after(0) == ""
    assert said_after(30) == "steps 16 of 512\n"
    assert said_after(30) == ""  # nothing has changed
    progress[0] = "steps 32 of 512"
    assert said_after(30) == "steps 32 of 512\n"
    with set_to(run_signals, signals), waiting_for("the environment"):
        for seconds, line in {30: "Waiting for the environment, for 30 s so far.\n", 45: ""}.items():
            beat.look(signals.wait.since + seconds + 0.01)
            assert capsys.readouterr().err == line
        assert "Waiting for the environment" in said_after(90)


@pytest.mark.full
def test_a_second_signal_ends_the_wait_for_a_worker_and_the_run_continues_exactly(tmp_path, monkeypatch):
    settings = CARTPOLE | {"Runner.num_workers": 1, "create_environment.wrappers": "[@Mishap]"}
    settings = ["import worker_envs", *bindings(settings | {"Mishap.folder": str(tmp_path)})]
    dlm.train(tmp_path / "whole", (), settings)
    (tmp_path / "mishap").write_text("hang")

    def interrupt_the_hang(self, now):
        if (tmp_path / "taken").exists() and self._signals.wait:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Heartbeat, "look", interrupt_the_hang)
        dlm.train(tmp_path / "cut", (), settings)
    assert saved_steps(tmp_path / "cut") == 48
    dlm.train(tmp_path / "cut", (), settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
