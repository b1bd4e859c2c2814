"""Estimates of a policy's return from logs alone."""

import json

import numpy as np
import pandas
import pytest
from helpers import rows

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning
from dopamine_lm.offline.estimation import Lengths, horizons
from dopamine_lm.offline.fqe import Choices, FittedQ, Problem
from dopamine_lm.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")


@pytest.fixture(scope="module")
def fitted_q():
    return FittedQ(input_width=2, num_actions=3, jit_compile=True)


def two_states(policy, horizons):
    """Action 0 stays and action 1 moves. Staying pays 1 in state 0 and 3 in state 1. Action 2 was never logged."""
    states = np.tile([0, 0, 1, 1], 100)
    actions = np.tile([0, 1, 0, 1], 100).astype(np.int32)
    inputs = np.eye(2, dtype=np.float32)[states]
    return Problem(
        logged=Choices(inputs, actions),
        chosen=Choices(inputs, np.array(policy, np.int32)[states]),
        rewards=np.tile([1, 0, 3, 0], 100).astype(np.float32),
        discounts=np.full(400, 0.5, np.float32),
        next_states=np.tile([0, 2, 2, 0], 100),
        steps=np.arange(400),
        final_steps=None,
        starts=np.array([0]),
        horizons=np.array(horizons),
        worst_return=0.5,
    )


@pytest.mark.parametrize(
    ("policy", "horizons", "expected"),
    [
        ([0, 0], [0, 0, 1], 1 + 0.5 + 0.25),
        ([1, 0], [0, 0, 1], 0 + 0.5 * 3 + 0.25 * 3),
        ([1, 0], [0.5, 0.5], 0.5 * 0 + 0.5 * 1.5),
    ],
)
def test_fitted_q_evaluation_on_paper(fitted_q, policy, horizons, expected):
    assert fitted_q.estimate(two_states(policy, horizons)) == pytest.approx((expected, 1), abs=0.005)


def test_the_time_in_an_action_that_was_never_logged_is_valued_like_the_worst_episode(fitted_q):
    # With the logged action in its place the return is 2.25, in 1.75 steps of which the first is supported.
    expected = ((1 * 2.25 + 0.75 * 0.5) / 1.75, 1 / 1.75)
    assert fitted_q.estimate(two_states([1, 2], [0, 0, 1])) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("leads_to", "outside"), [(0, 0.75), (2, 0.75 * 1.75)])
def test_a_rare_action_that_does_not_lead_back_into_the_logs_has_less_support(fitted_q, leads_to, outside):
    problem = two_states([1, 2], [0, 0, 1])
    problem.logged.actions[398] = 2
    problem.next_states[397:399] = 398, leads_to
    assert fitted_q.estimate(problem).support == pytest.approx(1 / (1 + outside), abs=0.01)


@pytest.mark.parametrize(
    ("lengths", "terminated", "gamma", "expected"),
    [
        ([3, 3, 1], [0, 0, 1], 0.9, [0, 0, 1]),
        ([1, 1, 2, 3, 3], [0, 1, 1, 0, 0], 0.9, [0.25, 0, 0.75]),  # of the four that outlive one step, one is cut
        ([1, 2], [1, 1], 1.0, [0] * 19 + [1]),
        ([1, 2], [1, 1], 0.1, [0, 0, 1]),
        ([2] * 5, [1] * 5, 1.0, [0, 1]),
    ],
)
def test_how_long_an_episode_may_last(lengths, terminated, gamma, expected):
    lengths = np.array(lengths)
    assert horizons(Lengths(lengths, lengths, np.array(terminated, bool)), gamma).tolist() == pytest.approx(expected)


def queue(episodes=200, length=20, shows_time=False, epsilon=1.0):
    """Matching the signal pays 1000. If the time shows, so does the last step once more."""
    rng = np.random.default_rng(0)
    count = episodes * length
    frame = pandas.DataFrame({"episode": np.arange(count) // length, "time": np.arange(count) % length * shows_time})
    frame["signal"] = rng.choice(["low", "high"], count)
    frame["action"] = np.where(rng.random(count) < epsilon, rng.choice(["low", "high"], count), "low")
    frame["reward"] = 1000.0 * (frame.action == frame.signal) * (1 + (frame.time == length - 1))
    return frame.assign(done=False)


SETTINGS = {"Dataset.observation_columns": ["signal", "time"], "MLP.hidden_sizes": (32,), "DQNAgent.gamma": 0.95}
SETTINGS |= {"Runner.num_iterations": 1, "Runner.training_steps": 640, "Adam.learning_rate": 0.01}
DISCOUNTS = 0.95 ** np.arange(20)


@pytest.mark.parametrize(
    ("marks_the_limit", "shows_time"),
    [
        (False, False),
        pytest.param(True, False, marks=pytest.mark.full),
        pytest.param(True, True, marks=pytest.mark.full),
    ],
)
def test_the_estimate_and_the_logged_return_are_of_episodes_as_long_as_the_logs(tmp_path, marks_the_limit, shows_time):
    frame = queue(shows_time=shows_time)
    frame["done"] = marks_the_limit & (frame.index % 20 == 19)
    (last,) = dlm.train(tmp_path, "offline/cql.gin", SETTINGS | {"Runner.dataset": frame}).itertuples()
    assert last.logged_return == pytest.approx((frame.reward.to_numpy().reshape(-1, 20) @ DISCOUNTS).mean())
    best = 1000 * (DISCOUNTS.sum() + shows_time * DISCOUNTS[-1])
    assert last.eval_estimated_return == pytest.approx(best, rel=0.02) and last.eval_support > 0.95


@pytest.mark.full
def test_the_rows_that_a_cut_drops_do_not_make_endings_look_likelier(tmp_path):
    frame = queue(episodes=4000, length=2).assign(reward=1.0, done=np.random.default_rng(1).random(8000) < 0.5)
    frame = frame[~frame.groupby("episode").done.shift(fill_value=False)]
    (last,) = dlm.train(tmp_path, "offline/cloning.gin", SETTINGS | {"Runner.dataset": frame}).itertuples()
    assert (last.eval_estimated_return, last.logged_return) == pytest.approx([1 + 0.5 * 0.95] * 2, abs=0.03)


@pytest.mark.full
def test_best_follows_the_estimate_and_evaluate_gives_its_interval(tmp_path):
    noisy = queue().assign(reward=lambda frame: frame.reward + np.random.default_rng(1).normal(0, 500, len(frame)))
    settings = {"Runner.dataset": noisy, "Runner.num_iterations": 4, "Runner.training_steps": 32}
    estimates = dlm.train(tmp_path, "offline/cloning.gin", SETTINGS | settings).eval_estimated_return
    assert RunFolder(tmp_path).policy("best")[0]["ends_iteration"] == estimates.idxmax() and estimates.nunique() == 4
    result = dlm.evaluate(tmp_path, checkpoint="best", gin_bindings=[])
    low, high = result["interval"]
    assert result["estimated_return"] == estimates.max() and result["trusted"]
    assert low < 500 * DISCOUNTS.sum() < high < low + 1500  # a clone samples, as the logs did


@pytest.mark.full
def test_keeping_the_luckiest_episodes_does_not_flatter_the_estimate(tmp_path):
    luck = queue(length=2, episodes=2000).assign(reward=np.random.default_rng(1).normal(10, 5, 4000))
    (last,) = dlm.train(tmp_path, "offline/filtered_cloning.gin", SETTINGS | {"Runner.dataset": luck}).itertuples()
    assert last.eval_estimated_return == pytest.approx(19.5, abs=1)  # the best 30% earn 28


@pytest.mark.full
def test_a_policy_that_the_logs_do_not_support_is_not_trusted(tmp_path):
    dlm.train(tmp_path, "offline/cql.gin", SETTINGS | {"Runner.dataset": queue()})
    with pytest.warns(RunWarning, match=r"support only (4|5)\d% of what the policy does.* cannot be trusted"):
        result = dlm.evaluate(tmp_path, gin_bindings={"Runner.dataset": queue(epsilon=0)})
    assert not result["trusted"] and result["estimated_return"] < 1.05 * result["logged_return"]


@pytest.mark.full
def test_actions_that_are_listed_as_texts_are_estimated_too(tmp_path):
    def episode(first, second):
        rewards = [float(first == "open the door"), 2.0 * (second == "take the key")]
        offers = [["open the door", "wait"], ["take the key", "wait"], []]
        steps = {"observations": ["hall", "room", "end"], "actions": [first, second], "rewards": rewards}
        return json.dumps(steps | {"terminated": True, "valid_actions": offers}) + "\n"

    lines = [episode(first, second) for first in ("open the door", "wait") for second in ("take the key", "wait")]
    (tmp_path / "logs.jsonl").write_text("".join(lines) * 30)
    settings = {"Runner.dataset": tmp_path / "logs.jsonl", "DQNAgent.encoder": "@HashEncoder", "DQNAgent.gamma": 0.5}
    dlm.train(
        tmp_path / "run", "offline/cql.gin", settings | {"Runner.num_iterations": 1, "Runner.training_steps": 320}
    )
    (last,) = rows(tmp_path / "run")
    assert (last["eval_estimated_return"], last["logged_return"]) == pytest.approx((2, 1), abs=0.05)
