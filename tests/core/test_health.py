"""A run that is going wrong says so, and a healthy one stays quiet."""

import json

import gin
import numpy as np
import pytest
import tensorflow as tf
from helpers import CARTPOLE, CHECKOUT, bindings, rows, train
from toy_envs import Toy

import dopamine_lm as dlm
from dopamine_lm.core.health import Evidence, diagnose
from dopamine_lm.errors import RunWarning
from dopamine_lm.offline.health import checks_of_logs
from dopamine_lm.writing.health import checks_of_prompts

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

UNITS = [(1, 0), (1e-6, 0), (1e6, 0), (1, -1), (0.01, 1e4)]  # a factor and a shift of the rewards


def history(factor=1, shift=0, spread=0.3, episodes=100, **curves):
    """Returns the rows of a run with these curves. A value that is not a list is the same in each row."""
    made = []
    for index in range(max(len(curve) for curve in curves.values() if isinstance(curve, list))):
        row = {"steps": 1000 * (index + 1), "updates": 250 * (index + 1), "train_length": 1000 / episodes}
        row |= {name: curve[index] if isinstance(curve, list) else curve for name, curve in curves.items()}
        for phase in ("train", "eval", "untuned"):
            mean = row.get(f"{phase}_return")
            row[f"{phase}_episodes"] = 0 if mean is None else episodes
            if mean is not None:
                row |= {f"{phase}_return": factor * mean + shift, f"{phase}_return_std": factor * spread}
        made.append(row)
    return made


def first_said(made, checks=(), **facts):
    """Returns the iteration after which each check first speaks."""
    said = {}
    for count in range(1, len(made) + 1):
        for name in diagnose(Evidence(made[:count], made[-1]["steps"], count == len(made), **facts), checks):
            said.setdefault(name, count - 1)
    return said


def test_the_stored_curves_are_healthy_but_for_those_that_never_reach_the_goal():
    """The files hold means alone. Returns are taken to vary by only a tenth of a curve's range, or of its size."""
    found = {}
    for path in (CHECKOUT / "baselines").glob("*/*_[0-9].json"):
        run = json.loads(path.read_text())
        if returns := [each for each in run.get("train_return", ()) if each is not None]:
            spread = 0.1 * max(np.ptp(returns), *np.abs(returns)) if np.ptp(returns) else 0
            curves = {name: run[name] for name in ("train_return", "eval_return")}
            found[f"{path.parent.name}/{path.stem}"] = first_said(history(spread=spread, train_length_std=0, **curves))
    assert len(found) > 80
    assert {name: said for name, said in found.items() if said} == {
        "mountaincar/dqn_0": {"equal": 6},
        "mountaincar/rainbow_0": {"equal": 6},
        "word_order_given/drrn_0": {"equal": 1},  # it guesses, and both of its means round to 0.49
        "written_maze/whole_return_4": {"fallen": 24},  # these controls sink below random play
        "written_maze/whole_return_5": {"fallen": 7},
        "written_maze/whole_return_6": {"fallen": 3},
    }


@pytest.mark.parametrize(("factor", "shift"), UNITS)
def test_a_fall_is_named_in_any_units_and_a_dip_is_not(factor, shift):
    def said(checks=(), **curves):
        return first_said(history(factor, shift, **curves), checks)

    assert said(train_return=[0.5, 0.9, 0.1, 0.1, 0.1]) == {"fallen": 3}
    assert said(train_return=[0.5, 0.9, 0.9, 0.9, 0.1]) == {"fallen": 4}
    assert said(train_return=[0.5, 0.1, 0.6, 0.1, 0.9]) == {}
    assert said(train_return=[0.5, -2.0, -1.0, 0.1, 0.9]) == {}  # it is recovering
    assert said(train_return=[0.5, 0.3, 0.3, 0.3, 0.3]) == {}  # less than episodes differ anyway
    assert said(train_return=[0.5, 0.1, 0.1, 0.1, 0.1, 0.1], episodes=1) == {}
    assert said(train_return=[0.5] * 3 + [-1.0] * 9, episodes=3) == {"fallen": 8}  # three iterations make a point
    assert said(checks_of_prompts(), eval_return=[0.2, 0.1, 0.1], untuned_return=0.5) == {"fallen": 0}
    assert said(checks_of_prompts(), eval_return=[0.45, 0.6, 0.9], untuned_return=0.5) == {}


def test_the_first_episodes_to_end_are_no_starting_point():
    """In a maze, those are the few that happen to find the goal at once."""
    made = history(train_return=[-3, -70, -70, -60, -10], train_length=[3, 20, 20, 20, 10], spread=2)
    assert first_said(made) == {}


@pytest.mark.parametrize("factor", [1, 1e-6, 1e6])
def test_the_inventorys_diverged_runs_are_named_early(factor):
    """These are curves of offline/cql.gin and implicit.gin on unscaled logs."""
    logged_returns = [29_133 * factor, 37_133 * factor] * 150
    facts = {"checks": checks_of_logs(logged_returns), "values": [-1.8e5 * factor, 3.5e5 * factor]}

    def said(mean_q, returns):
        made = history(factor, 0, 4_000, 10, mean_q=[factor * each for each in mean_q], eval_return=returns)
        return first_said(made, **facts)

    cql = said([2.6e3, 4.1e5, 1.5e7, 6.3e7, 1.1e8], [-99_309, -99_525, -98_982, -20_227, -19_851])
    implicit = said([4.8e3, 5.0e4, 4.7e5, 3.8e6, 1.2e7], [-99_309, -99_525, -98_982, -98_223, -97_946])
    assert (cql, implicit) == ({"fallen": 2, "diverged": 2}, {"fallen": 2, "diverged": 3})
    assert said([2.6e3, 1e4, 2e4, 3e4, 3e4], [-99_309, 20_000, 33_000, 32_000, 34_455]) == {}
    assert said([2.6e3, 1e4, 2e4, 3e4, 3e4], [26_927, 17_015, 36_164, 36_204, 36_244]) == {}


@pytest.mark.parametrize(("factor", "shift"), UNITS)
def test_equal_rewards_are_named_once_that_is_clear(factor, shift):
    made = history(factor, shift, 0, train_return=[1] * 6, train_length_std=0)
    assert first_said(made, checks=checks_of_prompts()) == {"equal": 0}
    assert first_said(made) == {"equal": 3}  # a game may pay nothing for long
    solved = [*history(factor, shift, train_return=[0.5]), *made[1:]]
    assert first_said(solved, checks=checks_of_prompts()) == {}


def test_wins_that_differ_only_in_their_speed_are_healthy():
    assert first_said(history(spread=0, train_return=[1] * 6, train_length_std=5)) == {}
    assert first_said(history(spread=0, train_return=[0] * 6, train_length_std=5)) == {"equal": 3}


@pytest.mark.parametrize(("factor", "shift"), UNITS)
def test_cut_completions_are_named_if_they_are_new_or_nothing_is_learned(factor, shift):
    def said(at_first, shares, returns):
        curves = {"untuned_cut_share": at_first, "eval_cut_share": shares, "eval_return": returns}
        return first_said(history(factor, shift, untuned_return=0.5, **curves), checks=checks_of_prompts())

    assert said(1.0, [1.0, 1.0, 1.0], [0.5, 0.8, 0.9]) == {}  # as a base model that continues a text
    assert said(1.0, [1.0, 1.0, 1.0], [0.5, 0.48, 0.51]) == {"cut": 1}
    assert said(1.0, [1.0, 1.0, 1.0], [0.1, 0.0, 0.0]) == {"fallen": 0}
    assert said(0.2, [0.6, 0.95, 1.0], [0.6, 0.8, 0.9]) == {"cut": 1}


class Souring(Toy):
    """Pays less and less, whatever the agent does."""

    steps = 0  # of all its copies

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return [0.0], {}

    def step(self, action):
        Souring.steps += 1
        return [0.0], self.np_random.random() - Souring.steps / 10, True, False, {}


QUICK = CARTPOLE | {"Runner.evaluation_episodes": 0, "DQNAgent.update_period": 2}


def test_a_sick_run_says_so_once_and_in_its_last_line_even_after_a_resume(tmp_path, capsys):
    Souring.steps = 0
    settings = QUICK | {"create_environment.name": "toy/Souring-v0"}
    with pytest.warns(RunWarning, match="training return has fallen to -24.* far below the -4.*: try") as said:
        train(tmp_path, settings | {"Runner.num_iterations": 4})
    assert len(said) == 1
    for iterations in (4, 5):
        with pytest.warns(RunWarning, match="not exact") as said:  # this environment outlives its episodes
            train(tmp_path, settings | {"Runner.num_iterations": iterations})
        assert len(said) == 1
    lines = capsys.readouterr().err
    assert lines.count("iterations, and it has gone wrong. The training return has fallen") == 3
    assert "complete" not in lines


@gin.configurable
class Killer:
    """Pushes the first layer's biases far below 0, as too large a step can."""

    def after_updates(self, learner, previous_step, step):
        bias = learner.online.encoder.hidden[0].bias
        bias.assign(np.full(bias.shape, -1e3))


def test_a_dead_layer_is_named_unless_the_run_learns_anyway(tmp_path):
    with pytest.warns(RunWarning, match="Every ReLU unit of one layer has died"):
        train(tmp_path, QUICK | {"DQNAgent.hooks": "[@Killer]"})
    assert rows(tmp_path)[-1]["dead_layers"] == 1
    assert first_said(history(train_return=[0.1, 0.5, 0.9], dead_layers=[0, 1, 1])) == {}
    assert first_said(history(train_return=[0.1, 0.5, 0.1], dead_layers=[0, 1, 1])) == {"dead": 2}


def test_ones_own_loop_hears_that_its_rewards_are_equal(tmp_path, capsys):
    dlm.load_gin_configs([], bindings({name: QUICK[name] for name in QUICK if name.startswith(("DQN", "MLP"))}))
    runner = dlm.Runner(tmp_path, num_iterations=3, training_steps=100)
    with (
        pytest.warns(RunWarning, match="All 200 training episodes have had the same return, 0,"),
        runner.open_agent(Toy.observation_space, Toy.action_space) as agent,
    ):
        while not agent.finished:
            agent.begin_episode([0.0])
            agent.end_episode(0.0)
    assert "it has gone wrong. All 300 training episodes" in capsys.readouterr().err


def write_logs(path, rewards):
    episodes = [
        {"observations": [[0.0], [1.0]], "actions": [index % 2], "rewards": [reward], "terminated": True}
        for index, reward in enumerate(rewards)
    ]
    path.write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    return {"Runner.dataset": str(path), "Runner.num_iterations": 1, "Runner.training_steps": 64}


@pytest.mark.full
def test_logs_without_any_reward_are_named_and_the_line_has_the_held_out_figures(tmp_path, capsys):
    settings = write_logs(tmp_path / "logs.jsonl", [0] * 20) | {"MLP.hidden_sizes": (4,)}
    with pytest.warns(RunWarning, match="Every reward in the data set is 0"):
        train(tmp_path / "run", settings, ["offline/cql.gin"])
    (row,) = rows(tmp_path / "run")
    assert f"eval_loss {row['eval_loss']:.5g}  eval_agreement {row['eval_agreement']:.5g}" in capsys.readouterr().err


def test_a_policy_far_below_its_logs_is_named(tmp_path):
    settings = write_logs(tmp_path / "logs.jsonl", [5, 6] * 10) | {"create_environment.name": "toy/Souring-v0"}
    Souring.steps = 0
    with pytest.warns(RunWarning, match=r"The policy's return, .*, is far below its data set's 5\.5:"):
        train(tmp_path / "run", settings | {"MLP.hidden_sizes": (4,)}, ["offline/cloning.gin"])


@pytest.mark.full
def test_values_that_leave_the_possible_range_are_named(tmp_path):
    def runaway(online, target, batch, seed):
        mean_q = tf.reduce_mean(online(batch.observations, seed, training=True).q_values)
        return -mean_q, 0 * batch.rewards, {"mean_q": mean_q}

    def create_agent(_, env, summary_writer):
        return dlm.DQNAgent(env, loss=runaway, gamma=0.9)

    dlm.load_gin_configs([], bindings(QUICK | {"Adam.learning_rate": 0.1}))
    with pytest.warns(RunWarning, match="diverged, to a mean of .* where the rewards allow only 0 to 10:"):
        dlm.Runner(tmp_path, create_agent).run_experiment()


@pytest.mark.full
def test_a_tuning_run_measures_its_cut_completions_and_shows_its_progress(tmp_path, tiny_model, capsys):
    lengths = []

    def constant(completions, completion_ids):
        lengths.append([len(tokens) for tokens in completion_ids])
        return [7] * len(completions)

    settings = {"Runner.num_envs": 32, "Runner.num_iterations": 1, "Runner.training_steps": 300}
    settings |= {"Decoding.max_new_tokens": 3, "Decoding.stop_strings": ("red",), "Decoding.top_k": 8}
    settings |= {"DQNAgent.min_replay_history": 0, "DQNAgent.update_period": 4, "DQNAgent.batch_size": 4}
    with pytest.warns(RunWarning, match=r"All \d+ completions have had the same reward, 7,"):
        dlm.tune(tmp_path, tiny_model("gpt2"), ["north", "open the door"], constant, settings)
    (row,) = rows(tmp_path)
    _, untuned, *trained, evaluated = lengths
    for phase, own in {"untuned": untuned, "train": np.concatenate(trained), "eval": evaluated}.items():
        assert 0 < row[f"{phase}_cut_share"] < np.mean(np.equal(own, 3))  # some end at their last token
    *_, sample = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    lines = capsys.readouterr().err
    assert "steps 0  untuned_return 7  untuned_cut_share" in lines
    assert f"untuned_return 7  train_kl {row['train_kl']:.5g}  eval_kl {row['eval_kl']:.5g}  eval_cut_share" in lines
    assert f"  {sample['prompt']!r} -> {sample['completion']!r}  reward 7\n" in lines


@pytest.mark.full
def test_a_dialogue_measures_its_cut_replies(tmp_path, tiny_model):
    settings = {"create_environment.name": "Password-v0", "TransformerEncoder.model_name": tiny_model("llama")}
    settings |= {"Runner.num_envs": 2, "Runner.num_iterations": 1, "Runner.training_steps": 8}
    settings |= {"DQNAgent.min_replay_history": 99, "Runner.evaluation_episodes": 2, "Decoding.max_new_tokens": 1}
    train(tmp_path, settings, "dialogue/online.gin")
    (row,) = rows(tmp_path)
    assert row["train_cut_share"] > 0.5 and row["eval_cut_share"] == row["untuned_cut_share"] > 0.5
