"""A convolutional encoder for boards and grid worlds."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.encoders import as_float, as_images, flattened, require_images


@configurable()
class SmallCNN(keras.layers.Layer):
    """Unpadded convolutions of stride 1, then dense layers. The defaults are MinAtar's (Young and Tian 2019).

    Args:
        convolutions: (filters, size) for each.
        categories: for a grid of symbols, how many values each channel has. The channels are made one-hot.
    """

    def __init__(
        self,
        convolutions: Sequence[Sequence[PositiveCount]] = ((16, 3),),
        hidden_sizes: Sequence[PositiveCount] = (128,),
        categories: Sequence[PositiveCount] = (),
    ) -> None:
        super().__init__()
        if {len(numbers) for numbers in convolutions} != {2}:
            raise UserError(f"SmallCNN.convolutions must hold pairs (filters, size), not {convolutions}.")
        self.categories, self.sizes = tuple(categories), tuple(size for _, size in convolutions)
        # Dense layers on patches, because XLA's own convolutions are slow inside the learner's loop on a CPU.
        self.convolutions = [keras.layers.Dense(filters) for filters, _ in convolutions]
        self.modulations = [keras.layers.Dense(2 * filters, kernel_initializer="zeros") for filters, _ in convolutions]
        self.hidden = [keras.layers.Dense(size, "relu") for size in hidden_sizes]

    def call(self, observations: tf.Tensor, condition: tf.Tensor | None = None) -> tf.Tensor:
        """`condition`, [batch, features], scales and shifts each channel (FiLM, Perez et al. 2018)."""
        require_images(self, observations.shape, sum(self.sizes) - len(self.sizes) + 1)
        features = self._one_hot(as_images(observations)) if self.categories else as_float(as_images(observations))
        for size, convolution, modulation in zip(self.sizes, self.convolutions, self.modulations, strict=True):
            features = convolution(_patches(features, size))
            if condition is not None:
                # Without the division, Adam's steps on a wide embedding would swamp the image's features.
                scale, shift = tf.split(modulation(condition)[:, None, None] / condition.shape[1] ** 0.5, 2, axis=-1)
                features = features * (1 + scale) + shift
            features = tf.nn.relu(features)
        features = flattened(features)
        for layer in self.hidden:
            features = layer(features)
        return features

    def _one_hot(self, grids: tf.Tensor) -> tf.Tensor:
        stack_size = grids.shape[-1] // len(self.categories)
        channels = enumerate(tf.unstack(tf.cast(grids, tf.int32), axis=-1))
        return tf.concat([tf.one_hot(each, self.categories[index // stack_size]) for index, each in channels], axis=-1)


def _patches(images: tf.Tensor, size: int) -> tf.Tensor:
    height, width = images.shape[1] - size + 1, images.shape[2] - size + 1
    return tf.concat([images[:, y : y + height, x : x + width] for y in range(size) for x in range(size)], axis=-1)
