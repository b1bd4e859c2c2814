"""A convolutional encoder for boards and grid worlds.

B is the batch size and F the number of features. H, W and C are a grid's height, width and channels.
"""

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
from dopamine_lm.networks.units import layer_at, relu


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
        self.categories = tuple(categories)
        self.sizes = tuple(size for _, size in convolutions)
        # Dense layers on patches, because XLA's own convolutions are slow inside the learner's loop on a CPU.
        self.convolutions = [keras.layers.Dense(filters, dtype=dtype_policy) for filters, _ in convolutions]
        self.modulations = [keras.layers.Dense(2 * filters, kernel_initializer="zeros") for filters, _ in convolutions]
        self.hidden = [keras.layers.Dense(size, dtype=dtype_policy) for size in hidden_sizes]
        self.norms = [keras.layers.LayerNormalization() for _ in (*convolutions, *hidden_sizes)] if layer_norm else []

    def call(self, observations: tf.Tensor, condition: tf.Tensor | None = None) -> tf.Tensor:
        """Maps grids [B, H, W] or [B, H, W, C] to [B, F].

        `condition`, [B, any width], scales and shifts each channel (FiLM, Perez et al. 2018).
        """
        smallest_side = sum(self.sizes) - len(self.sizes) + 1
        require_images(self, observations.shape, smallest_side)
        images = as_images(observations)
        features = self._one_hot(images) if self.categories else as_float(images)
        layers = [*self.convolutions, *self.hidden]
        for index, layer in enumerate(layers):
            is_convolution = index < len(self.sizes)
            inputs = _patches(features, self.sizes[index]) if is_convolution else flattened(features)
            features = layer(inputs)
            if is_convolution and condition is not None:
                # Without the division, Adam's steps on a wide embedding would swamp the image's features.
                modulation = self.modulations[index](condition)[:, None, None] / condition.shape[1] ** 0.5
                scale, shift = tf.split(modulation, 2, axis=-1)
                features = tf.cast(features, tf.float32) * (1 + scale) + shift
            features = relu(features, layer, layer_at(self.norms, index), layer_at(layers, index + 1))
        return flattened(tf.cast(features, tf.float32))

    @property
    def output_layer(self) -> keras.layers.Layer:
        """The linear layer whose units are the features."""
        return self.hidden[-1] if self.hidden else self.convolutions[-1]

    def _one_hot(self, grids: tf.Tensor) -> tf.Tensor:
        stack_size = grids.shape[-1] // len(self.categories)
        channels = tf.unstack(tf.cast(grids, tf.int32), axis=-1)
        one_hots = [tf.one_hot(each, self.categories[index // stack_size]) for index, each in enumerate(channels)]
        return tf.concat(one_hots, axis=-1)


def _patches(images: tf.Tensor, size: int) -> tf.Tensor:
    """Maps [B, H, W, C] to the square patch at each place, [B, H - size + 1, W - size + 1, size * size * C]."""
    height = images.shape[1] - size + 1
    width = images.shape[2] - size + 1
    shifted = [images[:, y : y + height, x : x + width] for y in range(size) for x in range(size)]
    return tf.concat(shifted, axis=-1)
