"""Losses, and the pure functions that they are made of. B is the batch, A the actions, K the atoms."""

from typing import Protocol

import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.buffer import Batch


class Loss(Protocol):
    def __call__(
        self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the scalar to minimize, each transition's error [B] for priorities, and scalars to log.

        `online(batch.observations, seed, training=True).q_values` is [B, A]. `seed` is two int64, new at
        each update, for noisy layers and for `tf.random.stateless_*`.
        """


@configurable()
class QLearningLoss:
    """Regresses on the greedy next action: by Huber loss, or by cross-entropy if the head is categorical.

    Args:
        double: the online network chooses that action (van Hasselt et al. 2016).
        huber_delta: where the loss turns from quadratic to linear. None keeps it quadratic.
    """

    def __init__(self, double: bool = False, huber_delta: Positive | None = 1.0) -> None:
        self._double = double
        self._huber_delta = huber_delta

    def __call__(
        self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        now = online(batch.observations, fold_in(seed, 0), training=True)
        after = target(batch.next_observations, fold_in(seed, 1))
        chooser = online(batch.next_observations, fold_in(seed, 2)) if self._double else after
        next_actions = greedy_actions(chooser.q_values, batch.next_action_mask)
        q_taken = select(now.q_values, batch.actions)
        if now.logits is None:
            targets = batch.rewards + batch.discounts * select(after.q_values, next_actions)
            errors = huber(tf.stop_gradient(targets) - q_taken, self._huber_delta)
        else:
            returns = batch.rewards[:, None] + batch.discounts[:, None] * now.atoms
            targets = project(returns, tf.nn.softmax(select(after.logits, next_actions)), now.atoms)
            log_probabilities = tf.nn.log_softmax(select(now.logits, batch.actions))
            errors = -tf.reduce_sum(tf.stop_gradient(targets) * log_probabilities, axis=-1)
        return tf.reduce_mean(batch.weights * errors), errors, {"mean_q": tf.reduce_mean(q_taken)}


def greedy_actions(q_values: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """[B, A] to [B]. It only chooses, so no infinity reaches a target, even where nothing is allowed."""
    return tf.argmax(tf.where(allowed, q_values, q_values.dtype.min), axis=1, output_type=tf.int32)


def select(values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Picks one action's entry in each row: [B, A, ...] and [B] to [B, ...]."""
    chosen = actions[:, None] == tf.range(values.shape[1])
    chosen = tf.reshape(chosen, [-1, values.shape[1], *[1] * (values.shape.rank - 2)])
    return tf.reduce_sum(tf.where(chosen, values, 0.0), axis=1)


def huber(errors: tf.Tensor, delta: float | None) -> tf.Tensor:
    size = tf.abs(errors)
    quadratic = size if delta is None else tf.minimum(size, delta)
    return quadratic * (size - 0.5 * quadratic)


def project(returns: tf.Tensor, probabilities: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Shares each return's probability between its two nearest atoms (Bellemare et al. 2017, equation 7).

    `returns` and `probabilities` are [B, K], `atoms` is [K] and evenly spaced, and the result is [B, K].
    """
    distances = tf.abs(tf.clip_by_value(returns, atoms[0], atoms[-1])[:, None, :] - atoms[:, None])
    shares = tf.nn.relu(1.0 - distances / (atoms[1] - atoms[0]))
    return tf.reduce_sum(shares * probabilities[:, None, :], axis=-1)
