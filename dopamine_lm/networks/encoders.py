"""Encoders of arrays: Keras layers from a batch of observations to [batch, features]."""

from collections.abc import Sequence
from typing import Literal

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.convolution import convolve, in_slices

SMALLEST_IMAGE = 36  # what the Nature CNN's three convolutions reduce to one pixel


def as_float(observations: tf.Tensor) -> tf.Tensor:
    """Scales pixels to [0, 1]. They stay uint8 up to here."""
    floats = tf.cast(observations, tf.float32)
    return floats / 255.0 if observations.dtype == tf.uint8 else floats


@configurable()
class MLP(keras.layers.Layer):
    def __init__(self, hidden_sizes: Sequence[PositiveCount] = (256, 256)) -> None:
        super().__init__()
        self.hidden = [keras.layers.Dense(size, "relu") for size in hidden_sizes]

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        features = tf.reshape(as_float(observations), [-1, observations.shape[1:].num_elements()])
        for layer in self.hidden:
            features = layer(features)
        return features


@configurable()
class NatureCNN(keras.layers.Layer):
    """The convolutions of Mnih et al. 2015. Their layer of 512 units is the head's, where it can be noisy.

    Args:
        padding: 'same' as in Dopamine, or 'valid' as in the paper.
    """

    def __init__(self, padding: Literal["same", "valid"] = "same") -> None:
        super().__init__()
        self.convolutions = [
            keras.layers.Conv2D(filters, size, stride, padding, "channels_last", activation="relu")
            for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        ]

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        return in_slices(self._features, observations)

    def _features(self, observations: tf.Tensor) -> tf.Tensor:
        features = as_float(observations)
        if features.shape.rank == 3:
            features = features[..., None]
        for convolution in self.convolutions:
            features = convolve(convolution, features)
        return tf.reshape(features, [-1, features.shape[1:].num_elements()])

    def build(self, shape: tuple[int, ...]) -> None:
        smallest = SMALLEST_IMAGE if self.convolutions[0].padding == "valid" else 1
        if len(shape) not in (3, 4) or min(shape[1:3]) < smallest:
            raise UserError(
                f"NatureCNN needs images (of {SMALLEST_IMAGE} pixels a side, with 'valid' padding), and the "
                f"observations have the shape {tuple(shape[1:])}. Set DQNAgent.encoder = @MLP."
            )
