import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import all_transitions, collecting, q_values, run_steps, slow
from toy_envs import Bandit, Endless, Scripted

from dopamine_lm.core.policy import EpsilonGreedy, Options
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import UserError
from dopamine_lm.learning.optimizers import Adam, LinearDecay, RMSprop
from dopamine_lm.networks.encoders import MLP
from dopamine_lm.networks.heads import QHead
from dopamine_lm.replay.batches import Sample
from dopamine_lm.replay.samplers import PrioritizedSampler
from dopamine_lm.utils.compiled import Compiled


def learner_of(create_env, **arguments):
    quick = {
        "lanes": 4,
        "min_replay_history": 16,
        "update_period": 2,
        "target_update_period": 16,
        "epsilon_decay_period": 200,
        "epsilon_train": 0.3,
        "optimizer": Adam(0.01),
        "encoder": functools.partial(MLP, (16,)),
    }
    return collecting(create_env, **{**quick, **arguments})


def trained_policy(create_env, steps=400, **arguments):
    agent, source = learner_of(create_env, **arguments)
    run_steps(agent, source, steps)
    return SavedPolicy(agent.task)


def test_a_time_limit_bootstraps():
    policy = trained_policy(Endless, 2400, max_steps=5, gamma=0.9)
    assert policy.q_values([1.0]) == pytest.approx([10, 10], abs=0.3)


def test_a_true_ending_does_not():
    policy = trained_policy(lambda: Endless(ends_after=1), gamma=0.9)
    assert policy.q_values([1.0]) == pytest.approx([1, 1], abs=0.05)


PARTS = {
    "dqn": lambda: {},
    "rmsprop": lambda: {"optimizer": RMSprop(0.003, centered=True)},
    "norms": lambda: {
        "encoder": functools.partial(MLP, (16,), layer_norm=True, spectral_norm=True),
        "head": functools.partial(QHead, hidden_sizes=(8,), layer_norm=True),
        "optimizer": Adam(0.003),
    },
    "noisy": lambda: {"head": functools.partial(QHead, noisy=True), "epsilon_train": 0},
    "prioritized": lambda: {"sampler": PrioritizedSampler},
    "without XLA": lambda: {"jit_compile": False},
}


@pytest.mark.parametrize("part", [slow(part) if part in ("norms", "noisy") else part for part in PARTS])
def test_each_part_learns_a_bandit(part):
    policy = trained_policy(Bandit, 800, **PARTS[part]())
    assert np.array([policy.q_values([0.0]), policy.q_values([1.0])]) == pytest.approx(np.eye(2), abs=0.2)


OBSERVATIONS = {
    "int64": (spaces.Box(0, 9, (2,), np.int64), [np.array([0, 1]), np.array([1, 0])]),
    "float64": (spaces.Box(0, 1, (), np.float64), [np.float64(0), np.float64(1)]),
    "discrete": (spaces.Discrete(2, start=5), [5, 6]),
    "tuple": (
        spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        [([0, 2], [0, 1]), ([1, 2], [0, 1])],
    ),
    "dict": (spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(2)), [{"b": 0, "a": [1]}, {"a": [1], "b": 1}]),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_every_kind_of_space_trains(kind):
    space, observations = OBSERVATIONS[kind]
    env = Bandit(observations, space, spaces.Discrete(3, start=-1))
    policy = trained_policy(lambda: env, lanes=1)
    assert env.actions_seen == {-1, 0, 1}
    assert [policy.act(observation) for observation in observations] == [-1, 1]


@pytest.mark.full
def test_stacked_colour_images_train_with_the_default_encoder():
    images = [np.full((36, 36, 3), shade, np.uint8) for shade in (0, 255)]
    space = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    policy = trained_policy(lambda: Bandit(images, space), 300, encoder=None, stack_size=2, optimizer=Adam(1e-3))
    for action, image in enumerate(images):
        policy.reset()
        assert policy.act(image) == action


def test_a_masked_action_is_never_taken():
    env = Bandit(action_space=spaces.Discrete(3), mask=np.array([0, 1, 1], np.int8))
    policy = trained_policy(lambda: env, 200, lanes=1)
    assert env.actions_seen == {1, 2}
    assert [policy.act([1.0], mask) for mask in ([0, 1, 1], [0, 1, 0])] == [2, 1]
    with pytest.raises(UserError, match="a 0 or 1 for each of 3 actions"):
        policy.act([1.0], [1, 2])


def test_the_policy_stacks_as_training_does_and_q_values_changes_nothing():
    agent, source = learner_of(lambda: Scripted([0] * 9), lanes=1, stack_size=3)
    policy = SavedPolicy(agent.task)
    for step in range(4):
        expected = q_values(agent, agent.replay.open_episodes()[0][0])[0]
        assert policy.q_values([step]).tolist() == policy.q_values([step]).tolist() == expected.tolist()
        policy.act([step])
        source.step()


def test_target_sync_copies_every_weight_and_shares_none():
    def encoder():
        return keras.Sequential([keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)])

    agent, source = learner_of(Bandit, encoder=encoder, target_update_period=40)
    online = agent.learner.online
    target = agent.learner.target

    def differing():
        return [name for name, array in online.weights().items() if (array != target.weights()[name]).any()]

    assert not differing()
    run_steps(agent, source, 36)
    assert {"encoder/0", "encoder/4", "encoder/5", "encoder/6"} <= set(differing())  # statistics and dropout's seed too
    run_steps(agent, source, 40)
    assert not differing()
    states = tf.ones([4, 1, 1])
    assert (target(states).q_values.numpy() == target(states).q_values.numpy()).all()


@pytest.mark.parametrize("lanes", [1, 3, slow(80)])
def test_periods_count_steps_summed_over_lanes(lanes):
    agent, source = learner_of(Bandit, lanes=lanes, min_replay_history=40)
    run_steps(agent, source, 240)
    assert agent.learner.updates == agent.learner.state()["optimizer"][0] == (240 - 40) // 2


def test_several_updates_a_step():
    agent, source = learner_of(Bandit, lanes=1, update_period=1, updates_per_period=3)
    run_steps(agent, source, 26)
    assert agent.learner.state()["optimizer"][0] == 3 * (26 - 16)


@pytest.mark.parametrize(("lanes", "moved"), [(1, 0.25), (2, 1 - 0.75**2)])
def test_a_soft_target_moves_its_share_for_each_period(lanes, moved):
    agent, source = learner_of(Bandit, lanes=lanes, target_update_period=1, target_update_rate=0.25)
    run_steps(agent, source, 30)
    before = agent.learner.target.weights()["encoder/0"]
    run_steps(agent, source, 31)
    online, after = (network.weights()["encoder/0"] for network in (agent.learner.online, agent.learner.target))
    assert abs(online - before).max() > 0.01 and after == pytest.approx(before + moved * (online - before), abs=1e-6)


def test_clipping_and_tf1s_mean_square_set_the_size_of_the_first_step():
    def loss(online, target, batch, seed):
        total = 30 * online.variables["head/action_0/bias"][0] + 40 * online.variables["head/action_0/bias"][1]
        return total, batch.rewards, {}

    # The gradient is cut to (3, 4), and the mean squares become 0.5 + 0.5 * (9, 16).
    optimizer = RMSprop(1.0, rho=0.5, global_clipnorm=5, initial_mean_square=1)
    agent, source = learner_of(Bandit, lanes=1, loss=loss, optimizer=optimizer)
    run_steps(agent, source, 18)
    assert agent.task.network.weights()["head/action_0/bias"] == pytest.approx([-3 / 5**0.5, -4 / 8.5**0.5])
    assert agent.tally.pop_means()["gradient_norm"] == 50


def test_accumulated_batches_make_one_update_with_their_mean_gradient():
    def loss(online, target, batch, seed):
        return online.variables["head/action_0/bias"][0] * tf.reduce_mean(batch.rewards), batch.rewards, {}

    agent, source = learner_of(Bandit, loss=loss, optimizer=keras.optimizers.SGD(1.0), batches_per_update=3)
    run_steps(agent, source, 16)
    batches = agent.learner.read(agent.replay, *agent.replay.sample(3, 2, np.random.default_rng(0))).batch
    rewards = np.array([[1, 1], [2, 4], [7, 9]], np.float32)
    errors, _ = agent.learner.start_updates(Sample(batches._replace(rewards=rewards)), 16, 1.0)()
    assert agent.task.network.weights()["head/action_0/bias"] == pytest.approx([-4, 0])
    assert (errors == rewards).all() and agent.learner.updates == 1


def test_the_schedule_scales_the_learning_rate():
    agent, source = learner_of(Bandit, learning_rate_schedule=LinearDecay(100, final_factor=0))
    run_steps(agent, source, 60)
    midway = agent.task.network.weights()["encoder/0"]
    run_steps(agent, source, 100)
    at_zero = agent.task.network.weights()["encoder/0"]
    run_steps(agent, source, 140)
    assert (midway != at_zero).any() and (agent.task.network.weights()["encoder/0"] == at_zero).all()


@pytest.mark.parametrize("spoil", [lambda q: q * np.nan, lambda q: tf.sqrt(q - q)], ids=["loss", "gradient"])
def test_a_non_finite_update_never_reaches_the_weights(spoil):
    def loss(online, target, batch, seed):
        errors = spoil(online(batch.observations).q_values[:, 0])
        return tf.reduce_mean(errors), errors, {}

    agent, source = learner_of(Bandit, loss=loss, scale_rewards=False, scale_observations=False)
    before = agent.task.network.weights()
    with pytest.raises(UserError, match=r"at step 20: the loss is .* learning rate"):
        run_steps(agent, source, 100)
    np.testing.assert_equal(agent.task.network.weights(), before)
    assert not any(array.any() for array in agent.learner.state()["optimizer"][2:])


def test_a_loss_of_the_wrong_form_is_named():
    with pytest.raises(UserError, match=r"DQNAgent\.loss must return"):
        trained_policy(Bandit, loss=lambda online, target, batch, seed: tf.constant(0.0))


def test_an_op_that_xla_lacks_is_met_with_the_remedy():
    def loss(online, target, batch, seed):
        rewards = tf.strings.to_number(tf.as_string(batch.rewards))
        errors = (online(batch.observations).q_values[:, 0] - rewards) ** 2
        return tf.reduce_mean(errors), errors, {}

    with pytest.raises(UserError, match="jit_compile = False"):
        trained_policy(Bandit, 40, loss=loss)
    assert trained_policy(Endless, 200, loss=loss, jit_compile=False).q_values([1.0])[0] == pytest.approx(1, abs=0.1)


def test_a_failure_in_the_background_is_raised_once(monkeypatch):
    unraised = []
    weight = tf.Variable(np.nan)
    monkeypatch.setattr("sys.unraisablehook", unraised.append)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        Compiled(lambda x: [tf.debugging.check_numerics(weight * x, "bad")], jit_compile=False).start(np.float32([1]))()
    gc.collect()
    assert not unraised


def test_a_random_action_is_repeated_for_one_to_so_many_steps_but_not_when_it_is_masked():
    rng = np.random.default_rng(0)
    allowed = np.ones((4000, 2), bool)
    exploration = EpsilonGreedy(lambda step: step == 0, longest_repeat=4)
    exploration.choose(Options(allowed & [False, True], 0, None), rng)
    allowed[:100, 1] = False
    for share in (3 / 4, 2 / 4, 1 / 4, 0):
        actions = exploration.choose(Options(allowed, 1, lambda name: allowed * [1.0, 0.0]), rng)
        assert actions[100:].mean() == pytest.approx(share, abs=0.03 * bool(share)) and not actions[:100].any()


def test_a_repeated_action_ends_with_its_episode():
    agent, source = collecting(lambda: Endless(ends_after=5), longest_random_repeat=10**9)
    run_steps(agent, source, 200)
    episodes = all_transitions(agent).actions.reshape(-1, 5)
    assert (episodes == episodes[:, :1]).all() and len(set(episodes[:, 0])) > 1
