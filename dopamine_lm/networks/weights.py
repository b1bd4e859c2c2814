"""Kernel initialization and spectral normalization."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf
from keras.initializers import GlorotUniform, VarianceScaling

from dopamine_lm.utils.devices import require_device_memory

BYTES_PER_WEIGHT = 16  # float32 in the online and the target network, the gradient, and one of the optimizer's slots


def kernel_initializer(variance: float | None = None) -> Callable[..., tf.Tensor]:
    """Returns a uniform initializer of variance `variance` / fan-in, or Glorot's if `variance` is None.

    The initializer refuses a kernel that is too large to train in the device's memory.
    """
    draw = GlorotUniform() if variance is None else VarianceScaling(variance, "fan_in", "uniform")

    def initialize(shape: tuple[int, ...], dtype: str | None = None) -> tf.Tensor:
        weights = math.prod(shape)
        advice = "Lower the network's sizes, such as hidden_sizes."
        require_device_memory(BYTES_PER_WEIGHT * weights, f"A layer of {weights:,} weights needs", advice)
        return draw(shape, dtype)

    return initialize


class SpectralNorm(keras.layers.Layer):
    """Divides a linear layer's kernel by its largest singular value (Miyato et al. 2018).

    Keras's SpectralNormalization is not used: it overwrites the kernel, so no gradient flows through the norm.
    """

    def __init__(self, layer: keras.layers.Dense | keras.layers.Conv2D) -> None:
        super().__init__()
        self.layer = layer

    def build(self, shape: tuple[int, ...]) -> None:
        """Builds the layer, and makes the vector that the power iteration keeps."""
        self.layer.build(shape)
        self.direction = self.add_weight(self.layer.kernel.shape[-1:], "random_normal", trainable=False)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps [batch, ..., inputs] to float32 [batch, ..., units], as the layer would with its kernel divided."""
        matrix = tf.reshape(self.layer.kernel, [-1, self.direction.shape[0]])
        # One step of power iteration, from where the last update left it.
        left = tf.linalg.matvec(matrix, self.direction)
        left = tf.stop_gradient(tf.math.l2_normalize(left))
        right = tf.linalg.matvec(matrix, left, transpose_a=True)
        if training:
            self.direction.assign(tf.math.l2_normalize(right))
        without_bias = tf.cast(self.layer(inputs), tf.float32) - self.layer.bias
        return without_bias / tf.norm(right) + self.layer.bias
