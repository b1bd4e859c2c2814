"""The ways in which a head describes an action's return: a mean, probabilities over atoms, or quantiles.

B is the batch size, A the number of actions, K that of atoms or quantiles, and F that of features.
"""

import dataclasses
import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.scaling import Auto, Scalar
from dopamine_lm.replay.stores import States

_UNSCALED_VMAX = 10.0  # the paper's, for clipped rewards


class Values(NamedTuple):
    """A network's output for B states with A actions, in float32."""

    q_values: tf.Tensor  # [B, A]
    logits: tf.Tensor | None = None  # [B, A, K], from a categorical head
    atoms: tf.Tensor | None = None  # [K], the returns that the logits are over
    quantiles: tf.Tensor | None = None  # [B, A, K], from a quantile head
    fractions: tf.Tensor | None = None  # [B, K], the cumulative probabilities that the quantiles are at
    log_prior: tf.Tensor | None = None  # [B, A], a language model's own log-probabilities
    twins: States = None  # a pair of tensors, each [B, A]; this and the next two come from an ImplicitHead
    state_values: tf.Tensor | None = None  # [B]
    behaviour_logits: tf.Tensor | None = None  # [B, A]
    features: States = None  # the head's input, for losses that read it: [B, F], or a structure of tensors
    sigma: tf.Tensor | None = None  # from HLGauss: the deviation by which a target is spread over the atoms
    unit: Scalar = 1.0  # the size of a typical reward, in which our losses measure their errors


class Atoms:
    """A distribution over evenly spaced returns. An end of their range that the user has not bound follows the data."""

    def __init__(self, need: str, width: int, vmin: float | None, vmax: float | Auto) -> None:
        self.width = width
        self._vmin = vmin
        self._vmax = vmax
        low, high = self.range(-_UNSCALED_VMAX, _UNSCALED_VMAX)
        if width < 2 or (vmax != "auto" and low >= high):
            raise UserError(f"{need} and vmin below vmax, not {width} from {low} to {high}.")

    def range(self, lowest: Scalar, highest: Scalar) -> tuple[Scalar, Scalar]:
        """Returns the atoms' ends, given those that would hold the returns."""
        if self._vmax != "auto":
            lowest = -self._vmax
            highest = self._vmax
        if self._vmin is not None:
            lowest = self._vmin
        return lowest, highest

    def values(self, logits: tf.Tensor, lowest: Scalar = -_UNSCALED_VMAX, highest: Scalar = _UNSCALED_VMAX) -> Values:
        """Maps logits [B, A, K] to their atoms [K] and Q-values [B, A]. `lowest` and `highest` bound the returns."""
        low, high = self.range(lowest, highest)
        if tf.is_tensor(high):  # the returns so far may all lie below a bound vmin
            high = tf.where(high > low, high, low + highest - lowest)
        atoms, sigma = self._spaced(low, high)
        atoms = tf.cast(atoms, tf.float32)
        q_values = tf.reduce_sum(tf.nn.softmax(logits) * atoms, axis=-1)
        return Values(q_values, logits, atoms, sigma=sigma)

    def _spaced(self, low: Scalar, high: Scalar) -> tuple[np.ndarray | tf.Tensor, tf.Tensor | None]:
        """Returns the atoms, and the deviation by which a target is spread over them, if it is."""
        raise NotImplementedError


@configurable()
class Categorical(Atoms):
    """C51 (Bellemare et al. 2017): a distribution over `num_atoms` returns from `vmin` (or -vmax) to `vmax`."""

    def __init__(self, num_atoms: PositiveCount = 51, vmin: float | None = None, vmax: float | Auto = "auto") -> None:
        super().__init__("Categorical needs 2 or more atoms", num_atoms, vmin, vmax)

    def _spaced(self, low: Scalar, high: Scalar) -> tuple[np.ndarray | tf.Tensor, None]:
        gap = (high - low) / (self.width - 1)
        atoms = low + gap * np.arange(self.width, dtype=float)
        return atoms, None


@configurable()
class HLGauss(Atoms):
    """Learns the mean return by classification (Farebrother et al. 2024), over equal bins from `vmin` to `vmax`.

    Args:
        smoothing: a target is spread as a Gaussian whose standard deviation is this many bins.
    """

    def __init__(
        self,
        num_bins: PositiveCount = 51,
        vmin: float | None = None,
        vmax: float | Auto = "auto",
        smoothing: Positive = 0.75,
    ) -> None:
        super().__init__("HLGauss needs 2 or more bins", num_bins, vmin, vmax)
        self._smoothing = smoothing

    def _spaced(self, low: Scalar, high: Scalar) -> tuple[np.ndarray | tf.Tensor, tf.Tensor]:
        bin_width = (high - low) / self.width
        centres = low + bin_width * (np.arange(self.width) + 0.5)
        return centres, tf.convert_to_tensor(self._smoothing * bin_width)


@configurable()
class Quantiles:
    """QR-DQN (Dabney et al. 2018a): quantiles at evenly spaced fractions."""

    def __init__(self, num_quantiles: PositiveCount = 200) -> None:
        self.width = num_quantiles

    def values(self, quantiles: tf.Tensor) -> Values:
        """Maps quantiles [B, A, K] to their fractions [B, K] and Q-values [B, A]."""
        fractions = _midpoints(keras.ops.shape(quantiles)[0], self.width)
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
        """Returns fractions for the Q-values, and others for the quantiles, each [B, its number of samples].

        Without a seed they are evenly spaced.
        """
        counts = [self.num_acting_samples, self.num_samples if training else self.num_target_samples]
        if seed is None:
            return [_midpoints(batch_size, count) for count in counts]
        drawn = tf.random.stateless_uniform([batch_size, sum(counts)], seed, alg="philox")
        return tf.split(drawn, counts, axis=1)

    def cosines(self, fractions: tf.Tensor) -> tf.Tensor:
        """Maps fractions [B, K] to the cosines that describe them, [B, K, embedding_size]."""
        frequencies = np.arange(1, self.embedding_size + 1, dtype=np.float32) * math.pi
        return tf.cos(fractions[..., None] * frequencies)


def _midpoints(batch_size: int, count: int) -> tf.Tensor:
    fractions = (tf.range(count, dtype=tf.float32) + 0.5) / count
    return tf.broadcast_to(fractions, [batch_size, count])
