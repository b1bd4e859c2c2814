"""Losses for offline learning. They keep the policy from overvaluing actions that the data never took."""

from typing import Any

import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, NonNegative
from dopamine_lm.errors import UserError
from dopamine_lm.learning.loss_math import cross_entropy, expectile_loss, huber, select
from dopamine_lm.learning.losses import LossOutput, QLearningLoss, UnitlessLoss, require_plain_values, weighted
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.offline.implicit import ImplicitHead
from dopamine_lm.replay.batches import Batch


@configurable()
class CloningLoss(UnitlessLoss):
    """Cross-entropy on the logged action. The head's outputs are logits, which add to a language model's own."""

    needs_target = False
    learns_values = False
    require_head = require_plain_values

    def __init__(self) -> None:
        """It has no settings."""

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, fold_in(seed, 0), training=True)
        return weighted(_cross_entropy(now.q_values, now, batch), select(now.q_values, batch.actions), batch)


@configurable()
class MonteCarloLoss(UnitlessLoss):
    """Regresses on the rewards of the next `DQNAgent.update_horizon` steps, and never bootstraps.

    Args:
        cql_weight: the weight of CQL's penalty.
    """

    needs_target = False
    require_head = require_plain_values

    def __init__(self, cql_weight: NonNegative = 0.01) -> None:
        self._cql_weight = cql_weight

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, fold_in(seed, 0), training=True)
        taken = select(now.q_values, batch.actions)
        errors = huber((batch.rewards - taken) / now.unit, None)
        errors += self._cql_weight * _cql_penalty(now.q_values, now, batch)
        return weighted(errors, taken, batch)


@configurable()
class CQLLoss(UnitlessLoss):
    """QLearningLoss plus `cql_weight` times logsumexp(Q) - Q(logged action) (Kumar et al. 2020)."""

    def __init__(self, cql_weight: NonNegative = 1.0) -> None:
        self._cql_weight = cql_weight
        self._q_learning = QLearningLoss()

    def require_head(self, head: Any) -> None:
        self._q_learning.require_head(head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, fold_in(seed, 0), training=True)
        errors = self._q_learning.transition_losses(now, online, target, batch, seed)
        errors += self._cql_weight * _cql_penalty(now.q_values, now, batch)
        return weighted(errors, select(now.q_values, batch.actions), batch)


@configurable()
class ImplicitQLoss(UnitlessLoss):
    """Twin Q heads regress on r + gamma V', and V on an expectile of the smaller target Q of the logged action.

    After Kostrikov et al. (2022) and Snell et al. (2023). The head's behaviour policy is cloned beside them.

    Args:
        expectile: 0.5 values the data's own policy, and near 1 the best action that the data has.
        cql_weight: the weight of CQL's penalty, on each twin.
    """

    def __init__(self, expectile: Fraction = 0.9, cql_weight: NonNegative = 0.01) -> None:
        self._expectile = expectile
        self._cql_weight = cql_weight

    def require_head(self, head: Any) -> None:
        if not isinstance(head, ImplicitHead):
            raise UserError("ImplicitQLoss needs twin values and a state value. Set DQNAgent.head = @ImplicitHead.")

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, fold_in(seed, 0), training=True)
        next_values = online(batch.next_observations, fold_in(seed, 1)).state_values
        lagging = tf.minimum(*target(batch.observations, fold_in(seed, 2)).twins)
        advantages = tf.stop_gradient(select(lagging, batch.actions)) - now.state_values
        errors = expectile_loss(advantages / now.unit, self._expectile)
        targets = tf.stop_gradient(batch.rewards + batch.discounts * next_values)
        for twin in now.twins:
            penalty = self._cql_weight * _cql_penalty(twin, now, batch)
            errors += huber((targets - select(twin, batch.actions)) / now.unit, None) + penalty
        if now.behaviour_logits is not None:
            errors += _cross_entropy(now.behaviour_logits, now, batch)
        return weighted(errors, select(tf.minimum(*now.twins), batch.actions), batch)


def _cql_penalty(q_values: tf.Tensor, now: Values, batch: Batch) -> tf.Tensor:
    """logsumexp(Q) - Q(logged action) in reward units, so that its weight means the same for any rewards."""
    return _cross_entropy(q_values / now.unit, now, batch)


def _cross_entropy(logits: tf.Tensor, now: Values, batch: Batch) -> tf.Tensor:
    return cross_entropy(logits if now.log_prior is None else logits + now.log_prior, batch.action_mask, batch.actions)
