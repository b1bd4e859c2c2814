"""The losses of a run with Lora, whose transitions are whole turns. B is the batch size and T a turn's tokens."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, NonNegative, PositiveFraction
from dopamine_lm.errors import UserError
from dopamine_lm.learning.loss_math import expectile_loss, huber
from dopamine_lm.learning.losses import LossOutput, UnitlessLoss, weighted
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.batches import Batch
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.lora.critic import TokenCritic
from dopamine_lm.writing.lora.network import TurnHead, TurnScores


class TurnLoss(UnitlessLoss):
    """The base of the losses on whole turns. Those that imitate all of their data need a data set."""

    compares_actions = False
    needs_dataset = True
    needs_target = False
    bootstraps = False


@configurable()
class PathConsistencyLoss(TurnLoss):
    """The squared gap in V(s) + kl_weight * (log π - log p) = reward, for one turn (Nachum et al. 2017).

    The policy that maximizes the reward minus kl_weight * KL closes it for every completion, whoever wrote that.

    Args:
        negative_weight: how much the adapters learn from a turn that earned less than its Q-value. At 1, pushing down
            old failures moves probability to text that was never tried, and training can collapse. Below 1, gaps that
            cannot close, as with noisy rewards, leave the policy leaning towards the turns that did well.
    """

    needs_dataset = False

    def __init__(self, negative_weight: PositiveFraction = 0.1) -> None:
        self._negative_weight = negative_weight

    def require_head(self, head: Any) -> None:
        require_head(self, head, TurnHead, "generation/lora.gin")

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, training=True)
        advantage = now.features.advantage
        is_short = batch.rewards < now.q_values[:, 0]
        # The same value, with a smaller gradient where the reward fell short. V learns from every turn alike.
        damping = tf.where(is_short, 1 - self._negative_weight, 0.0)
        advantage += damping * (tf.stop_gradient(advantage) - advantage)
        q_values = now.state_values + advantage
        errors = tf.square((batch.rewards - q_values) / now.unit)
        return weighted(errors, q_values, batch)


@configurable()
class SupervisedLoss(TurnLoss):
    """The cross-entropy of a completion's tokens, per token of the batch. The prompt's tokens carry no loss."""

    learns_values = False

    def __init__(self) -> None:
        """It has no settings."""

    def require_head(self, head: Any) -> None:
        require_head(self, head, TurnHead, "generation/lora.gin or dialogue/cloning.gin")

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        scores = online(batch.observations, training=True).features
        errors = _per_token(-scores.log_policy, scores)
        return tf.reduce_mean(batch.weights * errors), errors, {}


@configurable()
@dataclasses.dataclass(eq=False)
class TokenReturnLoss(TurnLoss):
    """Monte Carlo returns: each token's Q-value regresses on the rewards of the next `update_horizon` turns."""

    cql_weight: NonNegative = 0.01

    def require_head(self, head: Any) -> None:
        require_head(self, head, TokenCritic, "dialogue/monte_carlo.gin")

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, training=True)
        errors = _twin_errors(now, batch.rewards[:, None], self.cql_weight)
        return _with_clone(errors, now, batch)


@configurable()
@dataclasses.dataclass(eq=False)
class ILQLLoss(TurnLoss):
    """Twin Q-values regress on the next token's V, and V on an expectile of the smaller target Q (Snell et al. 2023).

    A turn's last token gets its reward, and is the only one that is discounted.

    Args:
        expectile: 0.5 values the data's own policy, and near 1 the best token that the data has.
        trace_decay: λ of a λ-return within the turn. At 0, a value needs a backup for each token that it crosses.
    """

    expectile: Fraction = 0.7
    cql_weight: NonNegative = 0.01
    trace_decay: Fraction = 0.0
    needs_target = True
    bootstraps = True

    def require_head(self, head: Any) -> None:
        require_head(self, head, TokenCritic, "dialogue/ilql.gin")

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, training=True)
        tokens = now.features.tokens
        values = now.state_values
        next_values = tf.gather(online(batch.next_observations).state_values, 0, axis=1)
        after_turn = batch.rewards + batch.discounts * next_values
        next_tokens = tf.pad(tokens[:, 1:], [[0, 0], [0, 1]], constant_values=PADDING)
        is_last = next_tokens == PADDING
        terms = tf.where(is_last, after_turn[:, None], (1 - self.trace_decay) * tf.roll(values, -1, axis=1))
        terms = tf.where(tokens != PADDING, terms, 0.0)
        places = np.arange(tokens.shape[1])
        distances = np.abs(places[:, None] - places)
        decays = np.tril(self.trace_decay**distances).astype(np.float32)
        targets = tf.stop_gradient(terms @ decays)

        smaller_twin = tf.minimum(*target(batch.observations).twins)
        lagging = tf.stop_gradient(_taken(smaller_twin, tokens))
        errors = _twin_errors(now, targets, self.cql_weight)
        errors += expectile_loss((lagging - values) / now.unit, self.expectile)
        return _with_clone(errors, now, batch)


def _twin_errors(now: Values, targets: tf.Tensor, cql_weight: float) -> tf.Tensor:
    """Returns [B, T]: each twin's squared error and CQL's penalty, in reward units and summed."""
    errors = []
    for twin in now.twins:
        taken = _taken(twin, now.features.tokens)
        penalty = tf.reduce_logsumexp(twin / now.unit, axis=-1) - taken / now.unit
        squared_error = huber((targets - taken) / now.unit, None)
        errors.append(squared_error + cql_weight * penalty)
    return tf.add_n(errors)


def _with_clone(token_errors: tf.Tensor, now: Values, batch: Batch) -> LossOutput:
    """Adds the cloning loss, which trains the other set of adapters."""
    scores = now.features
    critic_errors = tf.reduce_sum(tf.where(scores.tokens != PADDING, token_errors, 0.0), axis=1)
    cloning_errors = _per_token(-scores.log_policy, scores)
    errors = _per_token(critic_errors, scores) + cloning_errors
    loss, errors, metrics = weighted(errors, now.q_values[:, 0], batch)
    return loss, errors, metrics | {"cloning_loss": tf.reduce_mean(cloning_errors)}


def _per_token(sums: tf.Tensor, scores: TurnScores) -> tf.Tensor:
    """Dividing by each turn's own length would make short replies likelier than they are in the data."""
    return sums / tf.reduce_mean(scores.lengths)


def _taken(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, tf.maximum(tokens, 0), batch_dims=2)


def require_head(loss: Any, head: Any, kind: type, configs: str) -> None:
    if not isinstance(head, kind):
        raise UserError(f"{type(loss).__name__} trains LoRA adapters, with a {kind.__name__}. Use {configs}.")
