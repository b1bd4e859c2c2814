"""Callbacks, Python's side of the commands, tables, forks, and the command line's own help."""

import csv
import io
import json
import shlex

import numpy as np
import pytest
from absl import flags as absl_flags
from helpers import CARTPOLE, all_transitions, collecting, flags, rows, run_steps
from run_contents import assert_same_run, run_contents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Menu, Recall, Scripted

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.cli.dispatch import COMMANDS
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import UserError
from dopamine_lm.networks.recurrent import RecurrentMemory
from dopamine_lm.text.hashing import HashEncoder


class Tracker:
    def __init__(self, stop_at=None):
        self.heard = []
        self.stop_at = stop_at

    def start(self, run):
        self.heard.append((run.base_dir.name, run.seed, run.config["DQNAgent.batch_size"]))

    def __call__(self, metrics):
        self.heard.append(metrics["twice"])
        if metrics["iteration"] == self.stop_at:
            raise dlm.StopTraining

    def end(self, run):
        self.heard.append(run.status)


def doubling(metrics):
    return {"twice": 2 * metrics["steps"]}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "whole"
    dlm.train(folder, (), CARTPOLE, seed=3, callbacks=[doubling])
    return folder


def test_a_callback_hears_of_the_run_adds_a_scalar_and_stops_it(whole, tmp_path):
    tracker = Tracker(stop_at=0)
    folder = tmp_path / "mine"
    longer = CARTPOLE | {"Runner.num_iterations": 9}
    for _ in range(2):  # the second time, it counts as finished
        assert dlm.train(folder, (), longer, 3, callbacks=[doubling, tracker]).twice.tolist() == [200]
    assert tracker.heard == [("mine", 3, "16"), 200, "stopped"]
    dlm.train(folder, (), {"Runner.num_iterations": 2}, callbacks=[doubling, tracker])
    assert tracker.heard[4:] == [400, "finished"]
    assert_same_run(folder, whole)
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("Train/twice")] == [(100, 200), (200, 400)]
    with pytest.raises(KeyError):
        dlm.train(folder, (), {"Runner.num_iterations": 3}, callbacks=[tracker])
    assert tracker.heard[-1] == "failed" and len(rows(folder)) == 3


def test_evaluate_gives_what_the_command_prints_for_a_run_and_a_folder_of_runs(whole, tmp_path, capsys):
    result = dlm.evaluate(whole, episodes=3)
    assert main(["evaluate", f"--base_dir={whole.parent}", "--episodes=3"]) == 0
    printed = capsys.readouterr().out
    assert json.loads(printed) == {"base_dir": str(whole), "point": None, "seed": 3, "steps": 200, **result}
    for name, encoding in (("plain.jsonl", "utf-8"), ("marked.JSONL", "utf-8-sig")):
        (tmp_path / name).write_text(printed + "\n", encoding, newline="\r\n")
        (row,) = table(capsys, tmp_path / name, f"--output={tmp_path / 'final.csv'}")
        assert (row["method"], float(row["value"])) == ("whole", pytest.approx(result["mean_return"], rel=1e-5))


def test_a_dry_run_checks_and_prints_the_config_and_writes_nothing(whole, tmp_path, capsys):
    assert main(["train", f"--base_dir={tmp_path / 'run'}", "--dry_run", "--seed=3", *flags(CARTPOLE)]) == 0
    printed = capsys.readouterr().out
    assert "MLP.hidden_sizes = (16,)" in printed and (whole / "config.gin").read_text().endswith(printed)
    assert not list(tmp_path.iterdir())
    assert main(["train", f"--base_dir={whole}", "--dry_run", "--gin_bindings=DQNAgent.gamma = 0.5"]) == 1
    assert "was 0.99, now 0.5" in capsys.readouterr().err


def test_a_dict_of_bindings_holds_references_and_pythons_own_values(tmp_path):
    values = {"DQNAgent.encoder": "@MLP", "DQNAgent.gamma": np.float32(0.5), "Runner.init_from": None}
    short = {"Runner.num_iterations": 1, "Runner.training_steps": 4, "Runner.evaluation_episodes": 0}
    dlm.train(tmp_path, (), CARTPOLE | values | short | {"DQNAgent.memory": RecurrentMemory})
    lines = {"DQNAgent.encoder = @MLP", "DQNAgent.gamma = 0.5", "DQNAgent.memory = @RecurrentMemory"}
    assert lines <= set((tmp_path / "config.gin").read_text().splitlines())
    for mistake, message in (({"gamma": 1}, "A key of gin_bindings"), ({"DQNAgent.gama": 1}, "Did you mean 'gamma'")):
        with pytest.raises(UserError, match=message):
            dlm.train(tmp_path, (), mistake)


def test_a_fork_starts_from_the_optimizer_and_replay_of_another_run(whole, tmp_path):
    changes = {"DQNAgent.update_horizon": 3, "DQNAgent.replay_capacity": 999, "DQNAgent.min_replay_history": 999}
    forked = CARTPOLE | changes | {"Runner.fork_from": whole, "Runner.num_iterations": 1, "Runner.training_steps": 2}
    dlm.train(tmp_path / "fork", (), forked)
    before, after = (run_contents(folder) for folder in (whole, tmp_path / "fork"))
    for part in ("optimizer", "target"):
        np.testing.assert_equal(after["agent"]["learner"][part], before["agent"]["learner"][part])
    np.testing.assert_equal(after["policy"], before["policy"])
    held = before["agent"]["replay"]["window_count"] - before["agent"]["replay"]["first_window"]
    assert after["agent"]["replay"]["window_count"] == held > 100
    with pytest.raises(UserError, match=r"need Runner\.clip_rewards = False"):
        dlm.train(tmp_path / "clipped", (), forked | {"Runner.clip_rewards": True})


def test_a_replay_that_is_taken_over_is_as_if_it_had_got_the_steps_itself():
    def filled(steps, **arguments):
        agent, source = collecting(
            lambda: Scripted(range(1, 8)), lanes=2, stack_size=2, min_replay_history=999, gamma=0.5, **arguments
        )
        run_steps(agent, source, steps)
        return agent

    def transitions(agent):
        batch = all_transitions(agent)
        columns = (batch.observations[..., 0], batch.rewards, batch.discounts, batch.next_observations[..., 0])
        return set(map(tuple, np.column_stack(columns).tolist()))

    old = filled(70, replay_capacity=41)
    new = filled(0, update_horizon=3)
    direct = filled(70, update_horizon=3)
    new.replay.take_over(old.replay)
    assert len(old.replay) - 2 <= len(new.replay) <= len(old.replay) and transitions(new) < transitions(direct)


@pytest.mark.parametrize(
    ("env", "arguments"),
    [(Recall, {"stack_size": 2}), (Recall, {"memory": RecurrentMemory}), (Menu, {"encoder": HashEncoder})],
)
def test_inspect_gives_the_values_that_acting_sees(env, arguments):
    policy = SavedPolicy(dlm.DQNAgent(env(), **arguments).task)
    played = env()
    observation, info = played.reset(seed=1)
    ended = False
    seen = []
    while not ended:
        offer = info.get("valid_actions")
        seen.append((observation, offer, policy.q_values(observation, offer), policy.act(observation, offer)))
        observation, _, ended, _, info = played.step(seen[-1][3])
    observations, offers, q_values, actions = zip(*seen, strict=True)
    result = policy.inspect(observations, offers, actions)
    assert np.concatenate(result["q_values"]) == pytest.approx(np.concatenate(q_values), abs=1e-5)
    assert result["features"].shape[0] == len(seen) and result["features"].std() > 0
    with pytest.raises(UserError, match="remembers its episode"):
        policy.inspect(observations, offers)


def table(capsys, *arguments):
    assert main(["plot", *map(str, arguments)]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_a_papers_table_on_paper(tmp_path, capsys):
    files = [tmp_path / f"50%_a&b_{seed}.json" for seed in (0, 1)]
    for seed, scores in enumerate([[0, 8, 4], [2, 2, 6]]):
        curve = {"environment": "Task", "seed": seed, "steps": [10, 20, 40], "train_return": scores}
        files[seed].write_text(json.dumps(curve | {"eval_return": scores}))
    options = [*files, "--columns=final,best,auc"]
    (row,) = table(capsys, *options, "--threshold=5", f"--output={tmp_path / 'figure.svg'}")
    expected = {"value": 5, "best": 7, "best_low": 6, "best_high": 8, "auc": (160 + 100) / 30 / 2}
    expected |= {"steps_to_threshold": 30, "runs_at_threshold": 2}
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert all(words in (tmp_path / "figure.svg").read_text() for words in ("Mean of 2 runs", "95% bootstrap"))
    assert main(["plot", *map(str, options), "--threshold=7", f"--output={tmp_path / 'table.tex'}"]) == 0
    line = (tmp_path / "table.tex").read_text().splitlines()[5]
    assert line.startswith(r"Task & 50\%\_a\&b (baseline) & 2 & $5$ {\scriptsize $[4, 6]$} & $7$")
    assert line.endswith(r"& 1 of 2 runs \\")


def test_the_command_line_explains_itself(capsys):
    def said(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    assert said("--version") == f"dopamine-lm {dlm.__version__}\n"
    assert "DQNAgent.update_horizon = 4" in said("configs", "classic/dqn")
    assert all(line.split()[0].endswith(".gin") for line in said("configs").splitlines())
    assert said("settings", "dqnagent.gamma") == "DQNAgent.gamma = 0.99\n"
    for name, command in COMMANDS.items():
        assert f"Example: dopamine-lm {name} " in said(name, "--help")
        command.define_flags(values := absl_flags.FlagValues())
        values.set_gnu_getopt()
        assert bool(values(shlex.split(command.EXAMPLE)[1:])[1:]) == hasattr(command, "PATHS")
