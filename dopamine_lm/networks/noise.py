"""Stateless noise. XLA ignores the seeds of stateful ops, and a checkpoint could not hold their state."""

import math

import keras
import tensorflow as tf


def fold_in(seed: tf.Tensor, index: int) -> tf.Tensor:
    """Returns the seed of an independent stream, for an `index` below 256. A seed is two int64."""
    return seed * [257, 1] + [index + 1, 0]


class NoisyDense(keras.layers.Layer):
    """A dense layer with factorized Gaussian noise on its weights (Fortunato et al. 2018)."""

    def __init__(self, units: int, initial_noise: float, name: str) -> None:
        super().__init__(name=name)
        self.units = units
        self.initial_noise = initial_noise

    def build(self, shape: tuple[int, ...]) -> None:
        """Makes the mean weights, and the scales of their noise."""
        bound = 1 / math.sqrt(shape[-1])
        scale = keras.initializers.Constant(self.initial_noise * bound)
        kernel_shape = (shape[-1], self.units)
        bias_shape = (self.units,)
        self.kernel = self.add_weight(kernel_shape, keras.initializers.RandomUniform(-bound, bound), name="kernel")
        self.bias = self.add_weight(bias_shape, keras.initializers.RandomUniform(-bound, bound), name="bias")
        self.kernel_noise = self.add_weight(kernel_shape, scale, name="kernel_noise")
        self.bias_noise = self.add_weight(bias_shape, scale, name="bias_noise")

    def call(self, inputs: tf.Tensor, noise: tf.Tensor | None = None) -> tf.Tensor:
        """Maps [batch, inputs] to [batch, units]. `noise` is [inputs + units]; without it, the mean weights apply."""
        outputs = inputs @ self.kernel + self.bias
        if noise is None:
            return outputs
        noise_in = noise[: -self.units]
        noise_out = noise[-self.units :]
        return outputs + ((inputs * noise_in) @ self.kernel_noise + self.bias_noise) * noise_out


def draw_noise(sizes: list[int], seed: tf.Tensor) -> list[tf.Tensor]:
    """Returns a noise vector of each size, all from one draw, because each random op is slow to compile."""
    normal = tf.random.stateless_normal([sum(sizes)], seed, alg="philox")
    return tf.split(tf.sign(normal) * tf.sqrt(tf.abs(normal)), sizes)
