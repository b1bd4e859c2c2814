"""The residual network of IMPALA (Espeholt et al. 2018), with the additions of Beyond the Rainbow.

B is the batch size and F the number of features. H, W and C are an image's height, width and channels.
"""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.networks.encoders import (
    ArrayEncoder,
    ConvolutionPolicy,
    as_float,
    as_images,
    flattened,
    renormalized,
    require_images,
)
from dopamine_lm.networks.units import relu
from dopamine_lm.networks.weights import SpectralNorm


@configurable()
class ImpalaCNN(ArrayEncoder):
    """An image encoder. Each stage is a convolution, a max-pool that halves the image, and two residual blocks.

    Args:
        channels: the number of channels in each stage.
        layer_norm: normalizes over the channels after each stage's first convolution.
        spectral_norm: applies spectral normalization to the residual blocks' convolutions.
        pooled_size: if set, a final adaptive max-pool reduces the image to this height and width.
        renormalize: scales each image's features to span [0, 1].
        dtype_policy: what the convolutions compute in. The weights, the norms and the residual stream are float32.
    """

    def __init__(
        self,
        channels: Sequence[PositiveCount] = (16, 32, 32),
        layer_norm: bool = False,
        spectral_norm: bool = False,
        pooled_size: PositiveCount | None = None,
        renormalize: bool = False,
        dtype_policy: ConvolutionPolicy = "float32",
    ) -> None:
        super().__init__()
        self.stages = [_Stage(count, layer_norm, spectral_norm, dtype_policy) for count in channels]
        self.pooled_size = pooled_size
        self.renormalize = renormalize

    def build(self, shape: tuple[int, ...]) -> None:
        """Checks that the observations are images."""
        require_images(self, shape)

    def call(self, observations: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps images [B, H, W] or [B, H, W, C] to [B, F]."""
        features = as_float(as_images(observations))
        for stage in self.stages:
            features = stage(features, training=training)
        if self.pooled_size:
            features = adaptive_max_pool(features, self.pooled_size)
        self.map_shape = tuple(features.shape[1:])
        features = tf.nn.relu(features)
        if self.renormalize:
            features = renormalized(features)
        return flattened(features)


def adaptive_max_pool(images: tf.Tensor, side: int) -> tf.Tensor:
    """[B, H, W, C] to [B, side, side, C]. A pixel on the border between two cells counts for both."""
    for _ in ("rows", "columns"):
        length = images.shape[1]
        cells = []
        for index in range(side):
            start = index * length // side
            stop = math.ceil((index + 1) * length / side)
            cells.append(images[:, start:stop])
        images = tf.stack([tf.reduce_max(cell, axis=1) for cell in cells], axis=2)  # swaps the two axes
    return images


class _Stage(keras.layers.Layer):
    """A convolution, a max-pool, and two residual blocks of two convolutions each."""

    def __init__(self, channels: int, layer_norm: bool, spectral_norm: bool, dtype_policy: str) -> None:
        super().__init__()

        def convolution() -> keras.layers.Conv2D:
            return keras.layers.Conv2D(channels, 3, 1, "same", "channels_last", dtype=dtype_policy)

        self.entry = convolution()
        residual = [convolution() for _ in range(4)]
        self.norm = keras.layers.LayerNormalization() if layer_norm else keras.layers.Identity()
        self.residual = [SpectralNorm(layer) for layer in residual] if spectral_norm else residual

    def call(self, features: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps [B, H, W, C] to [B, H / 2, W / 2, channels], rounded up."""
        features = tf.cast(self.entry(features), tf.float32)
        features = self.norm(features)
        features = tf.nn.max_pool2d(features, 3, 2, "SAME")
        for first, second in (self.residual[:2], self.residual[2:]):
            inner = first(tf.nn.relu(features), training=training)
            inner = relu(inner, first, readers=[second])
            features += tf.cast(second(inner, training=training), tf.float32)
        return features
