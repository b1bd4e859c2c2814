import math

import numpy as np
import pytest
import tensorflow as tf

from dopamine_lm import Batch
from dopamine_lm.core.policy import linear_epsilon, random_allowed
from dopamine_lm.learning import loss_math, losses
from dopamine_lm.learning.optimizers import CosineDecay, LinearDecay
from dopamine_lm.networks.distributions import Categorical, ImplicitQuantiles, Quantiles, Values
from dopamine_lm.networks.heads import QHead


def network(now, after=None):
    """Stands for a network whose observations are the strings 'now' and 'after'."""
    outputs = {"now": now, "after": after}
    return lambda observations, seed, training=False: outputs[observations]


def q(*values):
    return Values(tf.constant([values], tf.float32))


def loss_of(loss, online, target, reward=0.0, discount=0.5, next_mask=(1, 1, 1), weight=1.0):
    rewards, discounts, weights = (tf.constant([value], tf.float32) for value in (reward, discount, weight))
    masks = np.ones((1, len(next_mask)), bool), np.array([next_mask], bool)
    batch = Batch("now", masks[0], tf.constant([0]), rewards, discounts, "after", masks[1], weights)
    total, errors, metrics = loss(online, target, batch, tf.constant([0, 0], tf.int64))
    return float(total), float(errors[0]), float(metrics["mean_q"])


def test_dqn_loss_is_weighted_and_its_priority_is_not():
    # The target is 1 + 0.5 * 9, the error 3.5, and its Huber loss 3.
    result = loss_of(losses.QLearningLoss(), network(q(2, 0, 0)), network(None, q(9, 1, 2)), reward=1, weight=0.5)
    assert result == (1.5, 3.0, 2.0)


def test_double_dqn_values_the_online_choice_with_the_target():
    online = network(q(0, 0, 0), q(0, 7, 1))
    target = network(None, q(9, 1, 2))
    assert loss_of(losses.QLearningLoss(double=True), online, target)[0] == 0.5 * 0.5**2


def test_the_soft_target_is_the_log_of_the_priors_mean_of_exp_q():
    # With beta 2, exp(beta * Q) is 1, 5 and 9.
    after = q(0, math.log(5) / 2, math.log(9) / 2)
    loss = losses.SoftQLoss(beta=2)
    with_prior = after._replace(log_prior=tf.math.log([[0.5, 0.25, 0.25]]))
    for values, mask, mean in ((with_prior, (1, 1, 1), 4), (after, (1, 1, 0), 3), (after, (0, 0, 0), 1)):
        total = loss_of(loss, network(q(0, 0, 0)), network(None, values), reward=1, next_mask=mask)[0]
        assert total == pytest.approx(0.5 * (1 + 0.5 * math.log(mean) / 2) ** 2)


def test_the_target_ignores_masked_actions():
    online = network(q(0, 0, 0))
    target = network(None, q(9, 1, 2))
    assert loss_of(losses.QLearningLoss(), online, target, next_mask=(0, 1, 1))[0] == 0.5 * 1.0**2


def test_a_terminal_state_with_nothing_allowed_has_the_reward_as_its_target():
    values = QHead(3, dueling=True)(tf.ones([1, 4]))
    loss = losses.QLearningLoss(double=True, huber_delta=None)
    total, _, taken = loss_of(loss, network(values, values), network(None, values), 5, 0, next_mask=(0, 0, 0))
    assert total == pytest.approx(0.5 * (5 - taken) ** 2)


@pytest.mark.parametrize(
    ("reward", "expected"), [(1, [0, 0, 0, 1, 0]), (0.5, [0, 0, 0.5, 0.5, 0]), (7, [0, 0, 0, 0, 1])]
)
def test_projection_of_a_terminal_reward(reward, expected):
    projected = loss_math.project(tf.fill([1, 5], float(reward)), tf.fill([1, 5], 0.2), tf.range(-2.0, 3.0))
    assert projected[0].numpy() == pytest.approx(expected)


def test_categorical_loss():
    def distributions(*probabilities):
        return Categorical(3, vmin=0, vmax=2).values(tf.math.log([probabilities]))

    # The greedy next action has atoms 0 and 2 at 1/4 and 3/4. They move to 0.5 and 1.5: (1/8, 1/2, 3/8).
    target = network(None, distributions([0.8, 0.1, 0.1], [0.25, 1e-30, 0.75]))
    online = network(distributions([0.5, 0.25, 0.25], [0.2, 0.4, 0.4]))
    total, _, mean_q = loss_of(losses.QLearningLoss(), online, target, reward=0.5, next_mask=(1, 1))
    assert total == pytest.approx(math.log(2) / 8 + 7 / 8 * math.log(4))
    assert mean_q == pytest.approx(0.75)


def quantiles(*rows):
    return Quantiles(len(rows[0])).values(tf.constant([rows], tf.float32))


def test_quantile_loss():
    # The greedy next action's quantiles (2, 6) become the targets (1, 3). Ours are 0 at 1/4 and 2 at 3/4.
    # At 1/4 the errors 1 and 3 cost 1/4 of 0.5 and 2.5. At 3/4, -1 costs 1/4 of 0.5, and 1 costs 3/4 of it.
    online = network(quantiles([0, 2], [9, 9]))
    target = network(None, quantiles([2, 6], [-9, 9]))
    assert loss_of(losses.QLearningLoss(), online, target, next_mask=(1, 1)) == (0.375 + 0.25, 0.625, 1.0)


def test_implicit_quantile_loss_weighs_by_the_drawn_fractions_and_chooses_by_the_separate_mean():
    now = Values(None, quantiles=tf.constant([[[1.0], [0.0]]]), fractions=tf.constant([[0.9]]))
    after = Values(tf.constant([[0.0, 1.0]]), quantiles=tf.constant([[[50.0, 50.0], [0.0, 10.0]]]))
    # The targets are 0 and 5. With kappa 2, the errors -1 and 4 cost 0.1 * 0.5 and 0.9 * 6, over kappa.
    total, _, _ = loss_of(losses.QLearningLoss(huber_delta=2), network(now), network(None, after), next_mask=(1, 1))
    assert total == pytest.approx((0.05 + 5.4) / 2 / 2)


LOG_2 = math.log(2)
LOG_3 = math.log(3)


@pytest.mark.parametrize(
    ("before", "next_mask", "discount", "expected_target"),
    [
        # The taken action had probability 1/4, and the next state's soft value is 2 log(1 + 3).
        ((0, 2 * LOG_3), (1, 1), 0.5, 1 + 0.5 * -4 * LOG_2 + 0.5 * 4 * LOG_2),
        ((0, 99), (1, 1), 0.5, 1 + 0.5 * -3 + 0.5 * 4 * LOG_2),  # the bonus is cut
        ((0, 0), (1, 0), 0.5, 1 + 0.5 * -2 * LOG_2 + 0.5 * 0),  # the better next action is masked
        ((0, 0), (0, 0), 0.0, 1 + 0.5 * -2 * LOG_2),  # an ending with nothing allowed
    ],
)
def test_munchausen_loss(before, next_mask, discount, expected_target):
    loss = losses.MunchausenLoss(temperature=2, bonus_scale=0.5, bonus_limit=3, huber_delta=None)
    total, _, _ = loss_of(loss, network(q(5, 0)), network(q(*before), q(0, 2 * LOG_3)), 1, discount, next_mask)
    assert total == pytest.approx(0.5 * (expected_target - 5) ** 2)


def test_munchausen_quantile_loss():
    # Both policies are even. The bonus, -log 2, cancels the entropy, and the next quantiles average to (1, 3).
    loss = losses.MunchausenLoss(temperature=1, bonus_scale=1)
    online = network(quantiles([0, 2], [9, 9]))
    target = network(quantiles([0, 2], [1, 1]), quantiles([0, 4], [2, 2]))
    assert loss_of(loss, online, target, discount=1, next_mask=(1, 1))[0] == pytest.approx(0.625)


def test_an_implicit_head_draws_its_fractions_from_the_seed_and_spaces_them_evenly_without_one():
    head = QHead(3, distribution=ImplicitQuantiles(5, 2, 2))
    seed = tf.constant([0, 1], tf.int64)
    plain, drawn, again = (head(tf.ones([4, 6]), each) for each in (None, seed, seed))
    assert plain.fractions.numpy().tolist() == [[0.25, 0.75]] * 4
    assert plain.q_values.numpy() == pytest.approx(plain.quantiles.numpy().mean(axis=-1))
    assert len(np.unique(drawn.fractions)) == 8 and (drawn.quantiles.numpy() == again.quantiles.numpy()).all()
    assert head(tf.ones([4, 6]), seed, training=True).quantiles.shape == (4, 3, 5)


def test_dueling_adds_centred_advantages_to_the_state_value():
    head = QHead(3, dueling=True)
    head(tf.ones([1, 1]))
    head.action_stream[0].kernel.assign([[1, 2, 6]])
    head.state_stream[0].kernel.assign([[10]])
    assert head(tf.ones([1, 1])).q_values.numpy().tolist() == [[8, 9, 13]]


def test_noise_follows_its_seed_and_is_off_without_one():
    head = QHead(3, hidden_sizes=(8,), dueling=True, noisy=True)

    def values(counter):
        seed = None if counter is None else tf.constant([0, counter], tf.int64)
        return tuple(head(tf.ones([1, 4]), seed).q_values[0].numpy())

    assert values(None) == values(None) and values(1) == values(1)
    assert len({values(None), values(1), values(2)}) == 3


def test_exploration_draws_every_allowed_action_and_no_other():
    drawn = random_allowed(np.tile([False, True, True], (500, 1)), np.random.default_rng(0))
    assert set(drawn) == {1, 2}


def test_schedules():
    epsilons = [linear_epsilon(step, 100, 200, 0.2) for step in (0, 100, 200, 300, 999)]
    assert epsilons == pytest.approx([1, 1, 0.6, 0.2, 0.2])
    assert [LinearDecay(100, 0.2).factor(step) for step in (0, 50, 100, 999)] == pytest.approx([1, 0.6, 0.2, 0.2])
    factors = [CosineDecay(100, 0.2, warm_up=10).factor(step) for step in (0, 5, 10, 40, 100, 999)]
    assert factors == pytest.approx([0, 0.5, 1, 0.8, 0.2, 0.2])
    assert linear_epsilon(0, 100, 200, 0.2, start=0.2) == 0.2
