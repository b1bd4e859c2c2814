"""A convolutional encoder for boards and grid worlds."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.encoders import (
    ArrayEncoder,
    ConvolutionPolicy,
    as_float,
    as_images,
    flattened,
    require_images,
)
from dopamine_lm.networks.units import relu


@configurable()
class SmallCNN(ArrayEncoder):
    """Unpadded convolutions of stride 1, then dense layers. The defaults are MinAtar's (Young and Tian 2019).

    Args:
        convolutions: (filters, size) for each.
        categories: for a grid of symbols, how many values each channel has. The channels are made one-hot.
        layer_norm: before each ReLU.
        dtype_policy: what the layers compute in. The weights, the norms and the features are float32.
    """

    def __init__(
        self,
        convolutions: Sequence[Sequence[PositiveCount]] = ((16, 3),),
        hidden_sizes: Sequence[PositiveCount] = (128,),
        categories: Sequence[PositiveCount] = (),
        layer_norm: bool = False,
        dtype_policy: ConvolutionPolicy = "float32",
    ) -> None:
        super().__init__()
        if {len(numbers) for numbers in convolutions} != {2}:
            raise UserError(f"SmallCNN.convolutions must hold pairs (filters, size), not {convolutions}.")
        self.categories, self.sizes = tuple(categories), tuple(size for _, size in convolutions)
        # Dense layers on patches, because XLA's own convolutions are slow inside the learner's loop on a CPU.
        self.convolutions = [keras.layers.Dense(filters, dtype=dtype_policy) for filters, _ in convolutions]
        self.modulations = [keras.layers.Dense(2 * filters, kernel_initializer="zeros") for filters, _ in convolutions]
        self.hidden = [keras.layers.Dense(size, dtype=dtype_policy) for size in hidden_sizes]
        self.norms = [keras.layers.LayerNormalization() for _ in (*convolutions, *hidden_sizes) if layer_norm]

    def call(self, observations: tf.Tensor, condition: tf.Tensor | None = None) -> tf.Tensor:
        """`condition`, [batch, features], scales and shifts each channel (FiLM, Perez et al. 2018)."""
        require_images(self, observations.shape, sum(self.sizes) - len(self.sizes) + 1)
        features = self._one_hot(as_images(observations)) if self.categories else as_float(as_images(observations))
        layers = [*self.convolutions, *self.hidden]
        for index, layer in enumerate(layers):
            is_convolution = index < len(self.sizes)
            features = layer(_patches(features, self.sizes[index]) if is_convolution else flattened(features))
            if is_convolution and condition is not None:
                # Without the division, Adam's steps on a wide embedding would swamp the image's features.
                modulation = self.modulations[index](condition)[:, None, None] / condition.shape[1] ** 0.5
                scale, shift = tf.split(modulation, 2, axis=-1)
                features = tf.cast(features, tf.float32) * (1 + scale) + shift
            features = relu(features, layer, self.norms[index : index + 1], layers[index + 1 : index + 2])
        return flattened(tf.cast(features, tf.float32))

    @property
    def output_layer(self) -> keras.layers.Layer:
        return (self.hidden or self.convolutions)[-1]

    def _one_hot(self, grids: tf.Tensor) -> tf.Tensor:
        stack_size = grids.shape[-1] // len(self.categories)
        channels = enumerate(tf.unstack(tf.cast(grids, tf.int32), axis=-1))
        return tf.concat([tf.one_hot(each, self.categories[index // stack_size]) for index, each in channels], axis=-1)


def _patches(images: tf.Tensor, size: int) -> tf.Tensor:
    height, width = images.shape[1] - size + 1, images.shape[2] - size + 1
    return tf.concat([images[:, y : y + height, x : x + width] for y in range(size) for x in range(size)], axis=-1)
