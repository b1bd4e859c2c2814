"""The pure functions that losses are made of. B is the batch, A the actions, K the atoms or quantiles."""

import tensorflow as tf


def greedy_actions(q_values: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """Returns the best allowed action, [B, A] to [B]. The mask affects only the argmax, so targets stay finite.

    That holds even in a state where no action is allowed.
    """
    return tf.argmax(tf.where(allowed, q_values, q_values.dtype.min), axis=1, output_type=tf.int32)


def soft_policy(q_values: tf.Tensor, allowed: tf.Tensor, temperature: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the softmax policy and temperature times its log, both [B, A] and 0 where not allowed."""
    best = select(q_values, greedy_actions(q_values, allowed))
    advantages = q_values - best[:, None]
    weights = tf.where(allowed, tf.exp(tf.minimum(advantages, 0.0) / temperature), 0.0)
    total = tf.maximum(tf.reduce_sum(weights, axis=1, keepdims=True), 1.0)  # below 1 only if nothing is allowed
    policy = weights / total
    scaled_log_policy = tf.where(allowed, advantages - temperature * tf.math.log(total), 0.0)
    return policy, scaled_log_policy


def soft_value(q_values: tf.Tensor, log_prior: tf.Tensor, allowed: tf.Tensor, beta: float) -> tf.Tensor:
    """Returns log(E_prior[exp(beta * Q)]) / beta, from [B, A] to [B]. It is 0 where no action is allowed."""
    tilted = _logsumexp(log_prior + beta * q_values, allowed)
    plain = _logsumexp(log_prior, allowed)
    return (tilted - plain) / beta


def cross_entropy(logits: tf.Tensor, allowed: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """[B, A] to [B]: minus the log-probability of each action, under a softmax over the allowed ones."""
    return _logsumexp(logits, allowed) - select(logits, actions)


def expectile_loss(errors: tf.Tensor, expectile: float) -> tf.Tensor:
    """Returns squared errors, times `expectile` for underestimates and 1 - `expectile` otherwise, in the same shape.

    This is equation 5 of Kostrikov et al. 2022.
    """
    return tf.where(errors > 0, expectile, 1 - expectile) * tf.square(errors)


def select(values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Picks one action's entry in each row: [B, A, ...] and [B] to [B, ...]."""
    chosen = actions[:, None] == tf.range(values.shape[1])
    chosen = tf.reshape(chosen, [-1, values.shape[1], *[1] * (values.shape.rank - 2)])
    return tf.reduce_sum(tf.where(chosen, values, 0.0), axis=1)


def huber(errors: tf.Tensor, delta: float | None) -> tf.Tensor:
    """Returns the Huber loss of each error, in the same shape: e² / 2 up to `delta`, then linear. None never turns."""
    size = tf.abs(errors)
    quadratic = size if delta is None else tf.minimum(size, delta)
    return quadratic * (size - 0.5 * quadratic)


def quantile_huber(quantiles: tf.Tensor, fractions: tf.Tensor, targets: tf.Tensor, delta: float) -> tf.Tensor:
    """Sums over the quantiles and averages over the targets (Dabney et al. 2018b, equation 3).

    `quantiles` and `fractions` are [B, K], `targets` is [B, K'], and the result is [B].
    """
    errors = targets[:, None, :] - quantiles[:, :, None]
    weights = tf.where(errors < 0, 1 - fractions[:, :, None], fractions[:, :, None])
    of_each_quantile = tf.reduce_mean(weights * huber(errors, delta), axis=2)
    return tf.reduce_sum(of_each_quantile, axis=1) / delta


def gaussian_histogram(targets: tf.Tensor, centres: tf.Tensor, sigma: tf.Tensor) -> tf.Tensor:
    """Returns each bin's share of a Gaussian around the target (Farebrother et al. 2024, equation 3.3).

    `targets` is [B], `centres` is [K] and evenly spaced, and the result is [B, K]. A target is clipped to the bins.
    """
    half = (centres[1] - centres[0]) / 2
    edges = tf.concat([centres - half, centres[-1:] + half], axis=0)
    means = tf.clip_by_value(targets, edges[0], edges[-1])
    below = tf.math.erf((edges - means[:, None]) / (2**0.5 * sigma))
    return (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])


def project(returns: tf.Tensor, probabilities: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Shares each return's probability between its two nearest atoms (Bellemare et al. 2017, equation 7).

    `returns` and `probabilities` are [B, K], `atoms` is [K] and evenly spaced, and the result is [B, K].
    """
    clipped = tf.clip_by_value(returns, atoms[0], atoms[-1])
    distances = tf.abs(clipped[:, None, :] - atoms[:, None])
    shares = tf.nn.relu(1.0 - distances / (atoms[1] - atoms[0]))
    return tf.reduce_sum(shares * probabilities[:, None, :], axis=-1)


def _logsumexp(logits: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """[B, A] to [B], over the allowed actions."""
    return tf.reduce_logsumexp(tf.where(allowed, logits, -1e30), axis=1)
