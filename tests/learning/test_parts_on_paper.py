"""The arithmetic of PQN, HL-Gauss, SPR, the recurrent core, resets, schedules, AdamW, ReDo and the diagnostics."""

import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import collecting, run_steps
from toy_envs import Bandit, Endless, Fork, Recall, Scripted

from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.core.watchers import Decision, ValueCheck
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.learning.dormancy import ReDo, dormancy
from dopamine_lm.learning.loss_math import gaussian_histogram
from dopamine_lm.learning.losses import QLearningLoss, call_loss
from dopamine_lm.learning.optimizers import Adam, AdamW, RMSprop
from dopamine_lm.learning.q_lambda import QLambdaLoss, lambda_returns
from dopamine_lm.learning.resets import AnnealReturns, ShrinkAndPerturb
from dopamine_lm.learning.spr import SPRLoss, prediction_errors
from dopamine_lm.networks.distributions import Categorical, HLGauss, Values
from dopamine_lm.networks.encoders import MLP, NatureCNN
from dopamine_lm.networks.heads import QHead
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION, PADDING, RecurrentCore, RecurrentMemory
from dopamine_lm.networks.small_cnn import SmallCNN
from dopamine_lm.replay.batches import Batch
from dopamine_lm.replay.samplers import RolloutSampler

SMALL = {"encoder": functools.partial(MLP, (4,)), "batch_size": 4, "jit_compile": False}
NEVER = {**SMALL, "min_replay_history": 10**6}


def test_lambda_returns():
    # Two lanes in turn, with gamma 0.5 and λ 0.25. The first lane's episode ends, and the second's rollout does.
    rewards = np.array([1.0, 0, 2, 4, 8])
    next_values = np.array([10.0, 20, 30, 40, 99])
    discounts = np.array([0.5, 0.5, 0.5, 0.5, 0])
    following = np.array([2, 3, 4, -1, -1])
    third = 2 + 0.5 * (0.75 * 30 + 0.25 * 8)
    fourth = 4 + 0.5 * 40
    expected = [1 + 0.5 * (0.75 * 10 + 0.25 * third), 0.5 * (0.75 * 20 + 0.25 * fourth), third, fourth, 8]
    assert lambda_returns(rewards, discounts, next_values, following, 0.25) == pytest.approx(expected)


@pytest.mark.parametrize(("max_steps", "expected"), [(9, [3.625, 4.5, 4] * 2 + [4]), (2, [3.75, 5] * 3 + [4])])
def test_a_rollouts_returns_stop_at_an_ending_and_bootstrap_at_a_cut(max_steps, expected):
    """Every value is 6, gamma is 0.5 and λ 0.5, and an episode pays 1, 2 and 4."""

    class Six(keras.layers.Layer):
        def __init__(self, num_actions):
            super().__init__()
            self.bias = self.add_weight((num_actions,), keras.initializers.Constant(6))

        def call(self, features):
            return features[:, :1] * 0 + self.bias

    pqn = {"loss": QLambdaLoss(0.5), "sampler": RolloutSampler, "gamma": 0.5, "head": Six, "scale_rewards": False}
    agent, source = collecting(lambda: Scripted((1, 2, 4)), max_steps=max_steps, **pqn, **NEVER)
    run_steps(agent, source, 7)
    returns = agent.learner.loss.label_replay(agent.learner, agent.replay)[:7].tolist()
    assert returns == pytest.approx(expected)


def test_a_rollout_is_dealt_in_whole_epochs_and_never_again():
    sampler = RolloutSampler()
    rng = np.random.default_rng(0)
    sampler.allocate(10)
    assert sorted(sampler.sample(range(6), (2, 3), rng)[0].ravel()) == [0, 1, 2, 3, 4, 5]
    epochs = np.concatenate([sampler.sample(range(2, 12), (1, 4), rng)[0] for _ in range(3)]).reshape(2, 6)
    assert np.sort(epochs).tolist() == [[0, 1, 6, 7, 8, 9]] * 2 and (epochs[0] != epochs[1]).any()
    with pytest.raises(UserError, match="replay_capacity, 10, cannot hold a rollout of 11"):
        sampler.sample(range(13, 23), (1, 4), rng)


def test_hl_gauss_spreads_a_target_as_a_gaussian():
    one = 0.8413447 - 0.5  # the normal distribution's mass from 0 to 1,
    two = 0.9772499 - 0.8413447  # and from 1 to 2
    centres = tf.constant([-1.5, -0.5, 0.5, 1.5])
    centred, beyond = gaussian_histogram(tf.constant([0.0, 1e6]), centres, tf.constant(1.0)).numpy()
    assert centred == pytest.approx(np.array([two, one, one, two]) / (2 * (one + two)), abs=1e-6)
    assert beyond[2:] == pytest.approx([2 * two, 2 * one], abs=1e-4)  # it is clipped to the last edge

    logits = tf.math.log([[[0.1, 0.2, 0.3, 0.4]]])
    now = HLGauss(num_bins=4, vmax=2, smoothing=1).values(logits)
    assert float(now.q_values[0, 0]) == pytest.approx(-0.15 - 0.1 + 0.15 + 0.6)
    allowed = tf.constant([[True]])
    ones = tf.ones(1)
    batch = Batch(None, allowed, tf.constant([0]), -ones, ones / 2, None, allowed, ones)
    loss = QLearningLoss()(lambda *_, **__: now, lambda *_: Values(tf.constant([[2.0]])), batch, tf.zeros(2, tf.int64))
    assert float(loss[0]) == pytest.approx(-centred @ np.log([0.1, 0.2, 0.3, 0.4]))  # the target is -1 + 2 / 2


def test_spr_compares_directions_and_leaves_out_steps_past_the_end():
    predictions = tf.constant([[[3.0, 0], [1, 0]], [[0, 2], [1, 0]]])
    goals = tf.constant([[[1.0, 0], [0, 5]], [[0, -7], [-1, 0]]])
    errors = prediction_errors(predictions, goals, tf.constant([[True, True], [True, False]]))
    assert errors.numpy() == pytest.approx([(0 + 4) / 2, (2 + 0) / 2])


def test_spr_adds_its_weighted_error_trains_its_layers_and_leaves_the_priorities():
    agent, source = collecting(Fork, loss=SPRLoss(weight=3, steps=2), **NEVER)
    run_steps(agent, source, 8)
    learner = agent.learner
    seed = tf.zeros(2, tf.int64)
    sample = tf.nest.map_structure(tf.constant, learner.read(agent.replay, np.arange(4), np.ones(4, np.float32) / 2))
    loss, errors, metrics = call_loss(learner.loss, learner.online, learner.target, sample, seed, 0)
    plain_loss, plain_errors, _ = QLearningLoss()(learner.online, learner.target, sample.batch, seed)
    assert float(loss) == pytest.approx(float(plain_loss + 3 * metrics["spr_loss"] / 2)) and metrics["spr_loss"] > 0
    assert errors.numpy() == pytest.approx(plain_errors.numpy())
    assert len(learner.trainable) == len(learner.online.trainable_variables) + 6


def test_burn_in_shapes_the_state_and_gets_no_gradient_and_padding_does_neither():
    core = RecurrentCore(RecurrentMemory(units=1, burn_in=2, length=2), num_actions=1)
    features = tf.constant([[9.0], [1], [2], [3]])
    actions = [[PADDING, EPISODE_START, FIRST_ACTION, FIRST_ACTION]]
    stored = tf.constant([[[0.5], [7], [7], [7]]])  # only the oldest stored state is read
    core(features, stored, tf.constant(actions))
    # Both gates are a half, and the candidate is tanh(feature / 10 + the action's one-hot).
    core.cell.set_weights([np.array([[0, 0, 0.1], [0, 0, 1]]), np.zeros((1, 3)), np.zeros((2, 3))])
    with tf.GradientTape() as tape:
        tape.watch(features)
        state = core(features, stored, tf.constant(actions))
    assert float(state[0, 0]) == pytest.approx(0.5 / 8 + math.tanh(0.1) / 8 + math.tanh(1.2) / 4 + math.tanh(1.3) / 2)
    slopes = [0, 0, 0.1 / math.cosh(1.2) ** 2 / 4, 0.1 / math.cosh(1.3) ** 2 / 2]
    assert tape.gradient(state, features).numpy().ravel() == pytest.approx(slopes, rel=1e-5)


def test_training_sees_the_values_that_acting_saw_beyond_the_length_of_the_unroll():
    memory = RecurrentMemory(units=3, burn_in=1, length=1)
    greedy = {"epsilon_start": 0, "scale_observations": False}
    agent, source = collecting(lambda: Recall(delay=5), memory=memory, **greedy, **NEVER)
    run_steps(agent, source, 6)
    states = agent.replay.transitions(np.arange(6), 1, 1.0).observations
    policy = SavedPolicy(agent.task)
    acted = []
    for observation in states["observation"][:, -1]:
        acted.append(policy.q_values(observation))
        policy.act(observation)
    trained = agent.task.network(tf.nest.map_structure(tf.constant, states)).q_values.numpy()
    assert trained == pytest.approx(np.array(acted), abs=1e-6) and len(np.unique(trained.round(5)[:, 0])) == 6


def test_adamw_adds_epsilon_after_the_correction_and_spares_biases():
    kernel = keras.Variable([[2.0]])
    bias = keras.Variable([2.0])
    optimizer = AdamW(learning_rate=0.1, beta_1=0.5, beta_2=0.75, epsilon=1.0, weight_decay=0.5)
    expected = np.array([2.0, 2.0])
    for gradient, mean, square in ((3.0, 3.0, 9.0), (0.0, 0.75 / 0.75, 1.6875 / 0.4375)):
        optimizer.apply([tf.constant([[gradient]]), tf.constant([gradient])], [kernel, bias])
        expected = expected * [0.95, 1] - 0.1 * mean / (math.sqrt(square) + 1)
        assert [kernel.numpy().item(), bias.numpy().item()] == pytest.approx(expected)


def filled(variables, value):
    for variable in variables:
        variable.assign(np.full(variable.shape, value, variable.dtype))


def test_a_reset_makes_heads_anew_and_moves_the_rest_halfway():
    hook = ShrinkAndPerturb(period=10, shrink=0.75, last_step=20)
    learner = collecting(Bandit, hooks=[hook], loss=SPRLoss, **NEVER)[0].learner
    spr = learner.loss
    online = learner.online
    first = {id(variable): variable.numpy() for variable in learner.trainable}
    filled([*learner.trainable, *learner.optimizer.variables], 8)
    filled(learner.target.variables.values(), 4)
    for previous_step, step in ((1, 9), (20, 29), (29, 31)):
        hook.after_updates(learner, previous_step, step)
    assert all((variable.numpy() == 8).all() for variable in learner.trainable)

    hook.after_updates(learner, 19, 22)
    heads = set(map(id, [*online.head.variables, *spr.head.variables]))
    for variable in learner.trainable:
        new = variable.numpy() if id(variable) in heads else (variable.numpy() - 6) * 4
        assert np.sort(new, None) == pytest.approx(np.sort(first[id(variable)], None), abs=1e-5)
    assert (spr.head.variables[0].numpy() != first[id(spr.head.variables[0])]).mean() > 0.5
    for name, copy in learner.target.weights().items():
        assert copy == pytest.approx(online.weights()[name] - 3 * name.startswith("encoder"), abs=1e-5)
    assert not any(moment.numpy().any() for moment in learner.optimizer._momentums + learner.optimizer._velocities)
    assert learner.optimizer.iterations == 0


@pytest.mark.parametrize("optimizer", [AdamW, functools.partial(RMSprop, centered=True, initial_mean_square=1.0)])
def test_after_a_reset_the_optimizer_steps_as_a_new_one(optimizer):
    hook = ShrinkAndPerturb(period=10)
    learner = collecting(Bandit, hooks=[hook], optimizer=optimizer, **NEVER)[0].learner

    def step_from_zero(gradient):
        filled(learner.trainable, 0)
        learner.optimizer.apply([tf.fill(each.shape, gradient) for each in learner.trainable], learner.trainable)
        return [variable.numpy().tolist() for variable in learner.trainable]

    first_step = step_from_zero(0.5)
    step_from_zero(30.0)
    hook.after_updates(learner, 9, 10)
    assert step_from_zero(0.5) == first_step


def test_n_and_gamma_move_exponentially_and_begin_again_after_a_reset():
    hooks = [ShrinkAndPerturb(period=8), AnnealReturns(final_horizon=1, final_gamma=0.999, updates=4)]
    settings = {"update_horizon": 16, "gamma": 0.9, "min_replay_history": 2, "update_period": 1}
    agent, source = collecting(Bandit, hooks=hooks, **settings, **SMALL)
    seen = []
    for step in range(3, 10):
        run_steps(agent, source, step)
        seen.append((agent.learner.horizon, -math.log10(1 - agent.learner.gamma)))
    assert np.array(seen) == pytest.approx(np.array([(8, 1.5), (4, 2), (2, 2.5), (1, 3), (1, 3), (16, 1), (8, 1.5)]))


def test_redo_recycles_the_units_at_or_below_the_threshold():
    hook = ReDo(period=5, threshold=0.1)
    agent, source = collecting(Endless, hooks=[hook], head=functools.partial(QHead, dueling=True), **NEVER)
    run_steps(agent, source, 4)
    learner = agent.learner
    layer = agent.task.network.encoder.hidden[0]
    first = layer.kernel.numpy()
    filled([*learner.trainable, *learner.optimizer.variables], 1)
    layer.bias.assign([-5, -0.95, -0.8, 2.75])  # the activations are 0, 0.05, 0.2 and 3.75, with a mean of 1
    assert dormancy(learner, agent.replay)["dormant_units"] == 1 / 4

    hook.after_updates(learner, 5, 9)
    assert layer.bias.numpy()[0] == -5
    hook.after_updates(learner, 9, 10)
    assert layer.bias.numpy() == pytest.approx([0, 0, -0.8, 2.75])
    assert np.isin(layer.kernel.numpy()[0, :2], first).all() and layer.kernel.numpy()[0, 2:].tolist() == [1, 1]
    for reader in agent.task.network.head.input_layers:
        assert reader.kernel.numpy().T.tolist() == [[0, 0, 1, 1]] * reader.units
    moments = {moment.numpy().ravel().tolist().count(0) for moment in learner.optimizer._momentums}
    assert moments == {0, 2, 4}  # the head's biases; the two units' weights; their rows towards two actions


@pytest.mark.parametrize(
    "encoder",
    [
        functools.partial(SmallCNN, ((6, 2), (5, 2)), (7,)),
        functools.partial(NatureCNN, "valid", ((6, 2, 2), (5, 2, 1))),
    ],
)
def test_recycling_dead_units_leaves_the_values_as_they_were(encoder):
    hook = ReDo(period=1, threshold=0)
    head = functools.partial(QHead, shared_sizes=(6,), hidden_sizes=(3,), noisy=True)
    agent, source = collecting(lambda: Fork(6), hooks=[hook], **NEVER | {"encoder": encoder, "head": head})
    run_steps(agent, source, 16)
    network = agent.task.network
    biases = [each for each in network.trainable_variables if each.name == "bias" and each.shape[0] > 2]
    for bias in biases:
        bias.assign([-9, *[1] * (bias.shape[0] - 1)])
    states = tf.constant(agent.replay.transitions(np.arange(16), 1, 1.0).observations)
    before = network(states).q_values.numpy()
    hook.after_updates(agent.learner, 0, 1)
    assert all(bias.numpy()[0] > -1 for bias in biases) and before.std(axis=0).min() > 0
    assert network(states).q_values.numpy() == pytest.approx(before, abs=1e-6)


def test_a_predicted_value_stands_beside_the_return_that_followed():
    def metrics(rewards, clip_rewards=False, **ending):
        check = ValueCheck(0.2, clip_rewards)
        for index, reward in enumerate(rewards):
            decision = Decision(1, np.array([99.0, index]), None, None)
            check.add(0, decision, TimeStep(None, reward=reward, **ending if index == len(rewards) - 1 else {}))
        return list(check.metrics().values())

    assert metrics([1, 5, 10], terminal=True) == pytest.approx([1, (2.4 + 7 + 10) / 3])
    assert metrics([1, 5, 10], clip_rewards=True, terminal=True) == pytest.approx([1, (1.24 + 1.2 + 1) / 3])
    assert metrics([1, 5, 10], last=True) == pytest.approx([0.5, (2.4 + 7) / 2])  # a fifth of the last is unseen
    assert metrics([1], last=True) == [None, None]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": QLambdaLoss}, "needs DQNAgent.sampler = @RolloutSampler"),
        ({"loss": QLambdaLoss, "sampler": RolloutSampler, "update_horizon": 3}, "update_horizon = 1"),
        ({"loss": QLambdaLoss, "head": functools.partial(QHead, distribution=Categorical)}, "works on plain values"),
        ({"loss": functools.partial(SPRLoss, SPRLoss)}, "reads a window of its own"),
        ({"memory": RecurrentMemory, "stack_size": 4}, "stack_size = 1"),
        ({"memory": functools.partial(RecurrentMemory, length=300)}, "the limit is 256"),
        ({"hooks": [AnnealReturns]}, "has nothing to do"),
        ({"hooks": [functools.partial(AnnealReturns, 5)]}, "cannot be above DQNAgent.update_horizon, 1"),
        ({"hooks": [ReDo], "encoder": functools.partial(MLP, ())}, "finds no ReLU layer"),
        ({"hooks": [ReDo], "optimizer": lambda: Adam(use_ema=True, ema_overwrite_frequency=9)}, "use_ema"),
    ],
)
def test_parts_that_do_not_fit_are_refused_before_training(parts, message):
    with pytest.raises(UserError, match=message):
        collecting(Bandit, **SMALL | parts)
