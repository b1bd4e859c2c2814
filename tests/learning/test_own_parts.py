"""A user's loss, head, exploration rule and hook train, and continue exactly, with no edit to the package."""

import copy

import gin
import keras
import numpy as np
import own_parts
import pytest
import tensorflow as tf
import tf_keras
from helpers import CARTPOLE, SHORT, bindings, collecting, rows, run_steps, train
from run_contents import assert_same_run, run_contents
from toy_envs import Bandit, Fork, Menu

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.learning.losses import QLearningLoss
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.text.hashing import HashEncoder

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
    agent, source = collecting(Bandit, head=head_that_returns(lambda q: q), min_replay_history=4)
    run_steps(agent, source, 8)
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

    _, source = collecting(lambda: Bandit(mask=np.array([0, 1])), exploration=Stubborn)
    with pytest.raises(UserError, match=r"must return an allowed action for each of 1 lanes, and Stubborn"):
        source.step()


def test_a_loss_that_needs_no_target_has_none():
    class Regression:
        needs_target = False

        def __call__(self, online, target, batch, seed):
            errors = tf.square(online(batch.observations).q_values[:, 0] - batch.rewards)
            return tf.reduce_mean(errors), errors, {"has_target": float(target is not None)}

    agent, source = collecting(Bandit, loss=Regression, min_replay_history=4, target_update_period=4)
    run_steps(agent, source, 8)
    assert agent.tally.pop_means()["has_target"] == 0 and agent.state()["learner"]["target"] is None


def test_a_hook_cannot_ask_for_more_steps_than_replay_keeps_together():
    class Lengthen:
        def after_updates(self, learner, previous_step, step):
            learner.horizon = 5

    agent, source = collecting(Bandit, hooks=[Lengthen], update_horizon=2, min_replay_history=1)
    with pytest.raises(UserError, match="up to 2 steps, and 5 were asked for"):
        run_steps(agent, source, 8)


def held_weights(run):
    checkpoint = RunFolder(run).resume()
    target = checkpoint.training()["agent"]["learner"]["target"]
    return [
        {name: each[name] for name in each if name.startswith("untracked/")} for each in (checkpoint.policy(), target)
    ]


def foreign_dense(units, **options):
    """Other tests seed tf_keras's own generator, which then goes on from run to run."""
    return tf_keras.layers.Dense(units, kernel_initializer=tf_keras.initializers.GlorotUniform(seed=units), **options)


@gin.configurable
class ForeignEncoder(keras.layers.Layer):
    """All its weights are of the kinds that Keras 3 does not track."""

    def __init__(self):
        super().__init__()
        self.gain = tf.Variable(1.0)
        self.stages = {"frozen": foreign_dense(8, trainable=False), "learns": [foreign_dense(8)]}

    def call(self, observations):
        return self.gain * self.stages["learns"][0](self.stages["frozen"](observations))


@gin.configurable
class ForeignHead(keras.layers.Layer):
    def __init__(self, num_actions):
        super().__init__()
        self.dense = foreign_dense(num_actions)

    def call(self, features):
        return self.dense(features)


def test_tensorflows_and_tf_kerass_variables_train_sync_save_and_resume(tmp_path):
    settings = CARTPOLE | {"DQNAgent.encoder": "@ForeignEncoder", "DQNAgent.head": "@ForeignHead"}
    settings |= {"DQNAgent.target_update_period": 4, "Runner.keep_every": 1}
    del settings["MLP.hidden_sizes"]
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        train(tmp_path / name, settings | {"Runner.num_iterations": iterations})
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    policy, target = held_weights(tmp_path / "whole")
    np.testing.assert_equal(target, policy)
    earlier = RunFolder(tmp_path / "whole").policy(0)[1]
    has_moved = [bool((policy[name] != earlier[name]).any()) for name in sorted(policy)]
    assert has_moved == [True, False, False, True, True, True, True]
    assert dlm.load_policy(tmp_path / "whole", trust_code=True)._task.network.encoder.gain == policy["untracked/0"]


@gin.configurable
class OwnBert(keras.layers.Layer):
    def __init__(self, folder=None):
        import transformers

        super().__init__()
        self.model = transformers.TFAutoModel.from_pretrained(folder)

    def prepare(self, text):
        return np.array([5 + len(word) for word in text.split()] or [1]), False

    def call(self, tokens):
        return self.model(tf.maximum(tokens, 0), attention_mask=tf.cast(tokens >= 0, tf.int32))[0][:, 0]


@pytest.mark.full
def test_a_hugging_face_model_in_a_users_encoder_learns_and_is_the_one_that_is_evaluated(tmp_path, tiny_model):
    texts = ["go north", "open a door"]
    settings = SHORT | {
        "create_environment.name": "toy/Bandit-v0",
        "create_environment.kwargs": {"observations": texts},
    }
    settings |= {"DQNAgent.encoder": "@OwnBert", "OwnBert.folder": tiny_model("bert"), "Runner.training_steps": 400}
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        train(tmp_path / name, settings | {"Runner.num_iterations": iterations})
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    policy = dlm.load_policy(tmp_path / "whole", trust_code=True)
    assert np.array([policy.q_values(text) for text in texts]) == pytest.approx(np.eye(2), abs=0.2)
    pretrained = OwnBert(tiny_model("bert"))(np.array([[7, 10]])).numpy()
    assert np.abs(policy.inspect(texts[:1])["features"] - pretrained).max() > 0.01


@gin.configurable
class AveragedLoss:
    """Averaged-DQN (Anschel et al. 2017), with a model of rewards in tf_keras beside it."""

    needs_target = False

    def __init__(self):
        self.reward_model = tf_keras.Sequential([tf_keras.Sequential([foreign_dense(1)])])

    def begin_training(self, learner, replay):
        self.earlier = [learner.online.copy(), copy.deepcopy(learner.online)]

    def __call__(self, online, target, batch, seed):
        next_q = tf.reduce_mean([network(batch.next_observations).q_values for network in self.earlier], axis=0)
        now = online(batch.observations)
        taken = tf.gather(now.q_values, batch.actions, batch_dims=1)
        errors = tf.square(batch.rewards + batch.discounts * tf.reduce_max(next_q, axis=1) - taken)
        misfit = tf.reduce_mean(tf.square(self.reward_model(now.features)[:, 0] - batch.rewards))
        return tf.reduce_mean(errors) + misfit, errors, {}


@gin.configurable
class RefreshCopies:
    def begin_training(self, learner, replay):
        self.trained = len(learner.trainable)

    def after_updates(self, learner, previous_step, step):
        assert self.trained == len(learner.online.trainable_variables) + 2  # the model of rewards, and no copy
        if step // 100 > previous_step // 100:
            learner.loss.earlier[step // 100 % 2].assign(learner.online)


@pytest.mark.full
def test_a_loss_prepares_before_its_first_call_and_may_copy_the_network(tmp_path):
    settings = {"create_environment.name": "toy/Fork-v0", "Runner.training_steps": 1600, "MLP.hidden_sizes": (32,)}
    settings |= {"DQNAgent.loss": "@AveragedLoss", "DQNAgent.hooks": "[@RefreshCopies]", "DQNAgent.update_horizon": 1}
    settings |= {"DQNAgent.min_replay_history": 128, "Runner.evaluation_episodes": 0}
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        train(tmp_path / name, settings | {"Runner.num_iterations": iterations}, ["classic/dqn.gin"])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert dlm.load_policy(tmp_path / "cut", trust_code=True).q_values(Fork().view(1)) == pytest.approx(
        [0.3, 1], abs=0.2
    )


def test_the_layers_of_a_subclass_of_our_loss_train():
    class WithRewardModel(QLearningLoss):
        def __init__(self):
            super().__init__()
            self.models = {"reward": keras.layers.Dense(1)}

        def __call__(self, online, target, batch, seed):
            loss, errors, metrics = super().__call__(online, target, batch, seed)
            predicted = self.models["reward"](online(batch.observations).features)[:, 0]
            return loss + tf.reduce_mean(tf.square(predicted - batch.rewards)), errors, metrics

    agent = dlm.DQNAgent(Fork(), loss=WithRewardModel)
    agent.start_online()
    assert len(agent.learner.trainable) == len(agent.task.network.trainable_variables) + 2


SHARED_MODEL = tf.Module()


@gin.configurable
class ReadsAGlobal(keras.layers.Layer):
    def call(self, observations):
        return SHARED_MODEL.gain * observations


def test_a_variable_that_no_layer_holds_is_named():
    SHARED_MODEL.gain = tf.Variable(1.0, name="gain")
    with pytest.warns(RunWarning, match=r"variables that none of its layers holds \(\['gain:0'\]\)"):
        dlm.DQNAgent(Fork(), encoder=ReadsAGlobal)
