"""The ways in which a head describes an action's return: a mean, probabilities over atoms, or quantiles."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError


class Values(NamedTuple):
    """A network's output for B states with A actions, in float32."""

    q_values: tf.Tensor  # [B, A]
    logits: tf.Tensor | None = None  # [B, A, K], from a categorical head
    atoms: tf.Tensor | None = None  # [K], the returns that the logits are over
    quantiles: tf.Tensor | None = None  # [B, A, K], from a quantile head
    fractions: tf.Tensor | None = None  # [B, K], the cumulative probabilities that the quantiles are at
    log_prior: tf.Tensor | None = None  # [B, A], a language model's own log-probabilities
    twins: Any = None  # two of [B, A]; this and the next two come from an ImplicitHead
    state_values: tf.Tensor | None = None  # [B]
    behaviour_logits: tf.Tensor | None = None  # [B, A]
    features: Any = None  # [B, F], the head's input, for auxiliary losses
    sigma: tf.Tensor | None = None  # from HLGauss: the deviation by which a target is spread over the atoms


def require_finite(q_values: np.ndarray) -> None:
    """NumPy's argmax would take a NaN for the best action, and say nothing."""
    if np.count_nonzero(np.isfinite(q_values)) < q_values.size:  # faster than .all()
        raise UserError(
            "The network gave Q-values that are NaN or infinite, so it cannot act. Likely causes: a learning rate "
            "that is too high, very large observations, or float16."
        )


@configurable()
class Categorical:
    """C51 (Bellemare et al. 2017): a distribution over `num_atoms` returns from `vmin` (or -vmax) to `vmax`."""

    def __init__(self, num_atoms: PositiveCount = 51, vmin: float | None = None, vmax: float = 10.0) -> None:
        self.width, vmin = num_atoms, _lowest("Categorical needs 2 or more atoms", num_atoms, vmin, vmax)
        self._atoms = np.linspace(vmin, vmax, num_atoms, dtype=np.float32)

    def values(self, logits: tf.Tensor) -> Values:
        atoms = tf.constant(self._atoms)
        return Values(tf.reduce_sum(tf.nn.softmax(logits) * atoms, axis=-1), logits, atoms)


@configurable()
class HLGauss:
    """Learns the mean return by classification (Farebrother et al. 2024), over equal bins from `vmin` to `vmax`.

    Args:
        smoothing: a target is spread as a Gaussian whose standard deviation is this many bins.
    """

    def __init__(
        self, num_bins: PositiveCount = 51, vmin: float | None = None, vmax: float = 10.0, smoothing: Positive = 0.75
    ) -> None:
        vmin = _lowest("HLGauss needs 2 or more bins", num_bins, vmin, vmax)
        self.width, bin_width = num_bins, (vmax - vmin) / num_bins
        self._centres = (vmin + bin_width * (np.arange(num_bins) + 0.5)).astype(np.float32)
        self._sigma = smoothing * bin_width

    def values(self, logits: tf.Tensor) -> Values:
        centres, sigma = tf.constant(self._centres), tf.constant(self._sigma)
        return Values(tf.reduce_sum(tf.nn.softmax(logits) * centres, axis=-1), logits, centres, sigma=sigma)


@configurable()
class Quantiles:
    """QR-DQN (Dabney et al. 2018a): quantiles at evenly spaced fractions."""

    def __init__(self, num_quantiles: PositiveCount = 200) -> None:
        self.width = num_quantiles

    def values(self, quantiles: tf.Tensor) -> Values:
        fractions = _midpoints(quantiles.shape[0], self.width)
        return Values(tf.reduce_mean(quantiles, axis=-1), quantiles=quantiles, fractions=fractions)


@configurable()
@dataclasses.dataclass(eq=False)
class ImplicitQuantiles:
    """IQN (Dabney et al. 2018b): the head is asked for the quantile at random fractions, one at a time.

    Args:
        num_samples: fractions for the quantiles that learn, the paper's N.
        num_target_samples: fractions for their targets, N'.
        num_acting_samples: fractions whose mean is the Q-value, K.
        embedding_size: how many cosines describe a fraction.
    """

    num_samples: PositiveCount = 64
    num_target_samples: PositiveCount = 64
    num_acting_samples: PositiveCount = 32
    embedding_size: PositiveCount = 64
    width = 1

    def fractions(self, batch_size: int, seed: tf.Tensor | None, training: bool) -> list[tf.Tensor]:
        """Returns fractions for the Q-values and fractions for the quantiles. Without a seed they are evenly spaced."""
        counts = [self.num_acting_samples, self.num_samples if training else self.num_target_samples]
        if seed is None:
            return [_midpoints(batch_size, count) for count in counts]
        return tf.split(tf.random.stateless_uniform([batch_size, sum(counts)], seed, alg="philox"), counts, axis=1)

    def cosines(self, fractions: tf.Tensor) -> tf.Tensor:
        return tf.cos(fractions[..., None] * (np.arange(1, self.embedding_size + 1, dtype=np.float32) * math.pi))


def _lowest(need: str, count: int, vmin: float | None, vmax: float) -> float:
    vmin = -vmax if vmin is None else vmin
    if count < 2 or vmin >= vmax:
        raise UserError(f"{need} and vmin below vmax, not {count} from {vmin} to {vmax}.")
    return vmin


def _midpoints(batch_size: int, count: int) -> tf.Tensor:
    return tf.broadcast_to((tf.range(count, dtype=tf.float32) + 0.5) / count, [batch_size, count])
