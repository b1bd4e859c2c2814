"""A user's loss, head, exploration rule and hook train, and continue exactly, with no edit to the package."""

import keras
import numpy as np
import own_parts
import pytest
import tensorflow as tf
from helpers import CARTPOLE, bindings, collecting, rows, run_steps
from run_contents import assert_same_run, run_contents
from toy_envs import Bandit, Menu

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.networks.hashing import HashEncoder

OWN = [
    "import own_parts",
    "DQNAgent.loss = @PredictiveLoss",
    "DQNAgent.head = @EnsembleHead",
    "DQNAgent.exploration = @OneMemberAnEpisode",
    "DQNAgent.hooks = [@ShortenHorizon]",
    "DQNAgent.update_horizon = 3",
    "Adam.learning_rate = 0.02",
    *bindings({name: value for name, value in CARTPOLE.items() if "epsilon" not in name}),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    dlm.train(folder, (), OWN)
    return folder


def test_a_losss_variables_train_and_it_is_told_the_step(whole):
    first, second = rows(whole)
    assert second["prediction"] < first["prediction"] / 2
    assert (first["calls"], second["calls"]) == (10.5, 33)  # the means of 1 to 20, and of 21 to 45
    assert (first["told_step"], second["told_step"]) == (62, 152)  # of 24 to 100, and of 104 to 200
    assert "epsilon" not in first


def test_a_hook_changes_n_and_gamma(whole):
    learner = run_contents(whole)["agent"]["learner"]
    assert (learner["horizon"], learner["gamma"]) == (1, pytest.approx(0.99 * 0.9**3))


def test_every_parts_state_is_saved(whole, tmp_path):
    dlm.train(tmp_path, (), [*OWN, "Runner.num_iterations = 1"])
    dlm.train(tmp_path, (), OWN)
    assert_same_run(tmp_path, whole)
    assert dlm.load_policy(tmp_path, trust_code=True).q_values([0, 0, 0, 0]).shape == (2,)


def head_that_returns(make):
    class Head(keras.layers.Layer):
        def __init__(self, num_actions):
            super().__init__()
            self.dense = keras.layers.Dense(num_actions)

        def call(self, features):
            return make(self.dense(features))

    return Head


def test_a_head_may_return_its_q_values_alone():
    agent, collector = collecting(Bandit, head=head_that_returns(lambda q: q), min_replay_history=4)
    run_steps(agent, collector, 8)
    assert agent.learner.updates == 1


@pytest.mark.parametrize("spoil", [lambda q: q[:, :1], lambda q: {"q": q}, lambda q: (q, q)])
def test_a_head_that_breaks_the_protocol_is_named(spoil):
    with pytest.raises(UserError, match=r"The head Head must return Q-values of the shape \[batch, 2\]"):
        dlm.DQNAgent(Bandit(), head=head_that_returns(spoil))


def test_a_head_that_cannot_be_made_or_cannot_read_text_actions_is_named():
    with pytest.raises(UserError, match=r"DQNAgent\.head is called with the number of actions"):
        dlm.DQNAgent(Bandit(), head=lambda: keras.layers.Dense(2))
    with pytest.raises(UserError, match=r"EnsembleHead\.call must take `pairs`"):
        dlm.DQNAgent(Menu(), encoder=HashEncoder, head=own_parts.EnsembleHead)


@pytest.mark.parametrize("actions", [[0], [2], [-1], [1.0], [1, 1]])
def test_an_exploration_rule_cannot_take_an_action_that_is_not_allowed(actions):
    class Stubborn:
        def choose(self, options, rng):
            return actions

    _, collector = collecting(lambda: Bandit(mask=np.array([0, 1])), exploration=Stubborn)
    with pytest.raises(UserError, match=r"must return an allowed action for each of 1 lanes, and Stubborn"):
        collector.step()


def test_a_loss_that_needs_no_target_has_none():
    class Regression:
        needs_target = False

        def __call__(self, online, target, batch, seed):
            errors = tf.square(online(batch.observations).q_values[:, 0] - batch.rewards)
            return tf.reduce_mean(errors), errors, {"has_target": float(target is not None)}

    agent, collector = collecting(Bandit, loss=Regression, min_replay_history=4, target_update_period=4)
    run_steps(agent, collector, 8)
    assert agent.tally.pop_means()["has_target"] == 0 and agent.state()["learner"]["target"] is None


def test_a_hook_cannot_ask_for_more_steps_than_replay_keeps_together():
    class Lengthen:
        def after_updates(self, learner, previous_step, step):
            learner.horizon = 5

    agent, collector = collecting(Bandit, hooks=[Lengthen], update_horizon=2, min_replay_history=1)
    with pytest.raises(UserError, match="up to 2 steps, and 5 were asked for"):
        run_steps(agent, collector, 8)
