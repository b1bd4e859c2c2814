"""Encoders of arrays: Keras layers from a batch of observations to [B, F].

B is the batch size and F the number of features. H, W and C are an image's height, width and channels.
"""

from collections.abc import Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import NonNegative, Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.convolution import convolve
from dopamine_lm.networks.units import layer_at, relu
from dopamine_lm.networks.weights import SpectralNorm, kernel_initializer

ConvolutionPolicy = Literal["float32", "mixed_bfloat16"]


def as_float(observations: tf.Tensor) -> tf.Tensor:
    """Casts to float32, and scales uint8 pixels to [0, 1]. They stay uint8 up to here."""
    floats = tf.cast(observations, tf.float32)
    return floats / 255.0 if observations.dtype == tf.uint8 else floats


def stack_last(states: tf.Tensor) -> tf.Tensor:
    """Maps [B, stack, ...] to [B, ..., stack]. A stack of one has no axis, and colours join the stack's."""
    if states.shape[1] == 1:
        return states[:, 0]
    rank = states.shape.rank
    stacked = tf.transpose(states, [0, *range(2, rank), 1])
    if rank != 5:
        return stacked
    _, height, width, colours, stack_size = stacked.shape
    return tf.reshape(stacked, [-1, height, width, colours * stack_size])


def with_motion(states: tf.Tensor, gain: float) -> tf.Tensor:
    """Maps [B, stack, H, W, ...] to as many float frames: `gain` times each change, and the newest less its mean.

    No information is lost but the mean. Small things that move, which the background would drown, now stand out.
    """
    if states.shape[1] == 1:
        raise UserError("The encoder's motion_gain compares frames. Set DQNAgent.stack_size to 2 or more.")
    frames = as_float(states)
    changes = frames[:, 1:] - frames[:, :-1]
    newest = frames[:, -1:]
    centred = newest - tf.reduce_mean(newest, axis=[2, 3], keepdims=True)
    return tf.concat([gain * changes, centred], axis=1)


def as_images(observations: tf.Tensor) -> tf.Tensor:
    """Gives [B, H, W] an axis of one channel, and leaves [B, H, W, C] as it is."""
    return observations[..., None] if observations.shape.rank == 3 else observations


def flattened(features: tf.Tensor) -> tf.Tensor:
    """Maps [B, ...] to [B, F]."""
    return tf.reshape(features, [-1, features.shape[1:].num_elements()])


def renormalized(latents: tf.Tensor) -> tf.Tensor:
    """Scales each of B latents, [B, ...], to span [0, 1], as SPR does."""
    axes = list(range(1, latents.shape.rank))
    low = tf.reduce_min(latents, axes, keepdims=True)
    high = tf.reduce_max(latents, axes, keepdims=True)
    return (latents - low) / (high - low + 1e-5)


def require_images(encoder: keras.layers.Layer, shape: tuple[int, ...], smallest: int = 1) -> None:
    """Refuses a shape that is not [B, H, W] or [B, H, W, C], or has a side below `smallest`."""
    if len(shape) not in (3, 4) or min(shape[1:3]) < smallest:
        size = f" of {smallest} pixels a side or more" if smallest > 1 else ""
        raise UserError(
            f"{type(encoder).__name__} needs images{size}, and the observations have the shape "
            f"{tuple(shape[1:])}. Set DQNAgent.encoder = @MLP."
        )


class ArrayEncoder(keras.layers.Layer):
    """The base of our encoders of arrays. Their input is prepared for them, as `ArrayInput` describes."""

    reads_images = True  # with their channels last. Otherwise it reads any array as a vector.
    motion_gain = 0.0  # above 0, its input is `with_motion`
    reads_only_its_own = True  # variables, so the network need not trace it to look for others


@configurable()
class MLP(ArrayEncoder):
    """Dense ReLU layers, which read an observation as one vector.

    Args:
        input_bounds: a (low, high) for each number of an observation, which is scaled from that to [-1, 1].
    """

    reads_images = False

    def __init__(
        self,
        hidden_sizes: Sequence[PositiveCount] = (256, 256),
        input_bounds: Sequence[Sequence[float]] = (),
        layer_norm: bool = False,
        spectral_norm: bool = False,
    ) -> None:
        super().__init__()
        if not all(len(pair) == 2 and pair[0] < pair[1] for pair in input_bounds):
            raise UserError(f"MLP.input_bounds must hold pairs (low, high) with low below high, not {input_bounds}.")
        if not hidden_sizes:  # a method's config may ask for a norm where a task's has no layer for it
            report_ignored("MLP", ["layer_norm", "spectral_norm"], "MLP.hidden_sizes is empty")
        self.bounds = np.array(input_bounds, np.float32)
        dense = [keras.layers.Dense(size, kernel_initializer=kernel_initializer()) for size in hidden_sizes]
        self.hidden = [SpectralNorm(layer) for layer in dense] if spectral_norm else dense
        self.norms = [keras.layers.LayerNormalization() for _ in hidden_sizes] if layer_norm else []

    def build(self, shape: tuple[int, ...]) -> None:
        """Checks that `input_bounds` fits the observations."""
        if len(self.bounds) and len(self.bounds) != shape[1]:
            raise UserError(f"MLP.input_bounds has {len(self.bounds)} pairs, and an observation {shape[1]} numbers.")

    def call(self, observations: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps observations [B, ...] to [B, F]."""
        features = flattened(as_float(observations))
        if len(self.bounds):
            stack_size = features.shape[1] // len(self.bounds)
            low, high = self.bounds.repeat(stack_size, axis=0).T
            features = 2 * (features - low) / (high - low) - 1
        for index, layer in enumerate(self.hidden):
            features = layer(features, training=training)
            features = relu(features, layer, layer_at(self.norms, index), layer_at(self.hidden, index + 1))
        return features

    @property
    def output_layer(self) -> keras.layers.Layer | None:
        """The linear layer whose units are the features, if there is one."""
        return self.hidden[-1] if self.hidden else None


@configurable()
class NatureCNN(ArrayEncoder):
    """The convolutions of Mnih et al. 2015. The dense layer of 512 units belongs to the head, so it can be noisy.

    Args:
        padding: 'same' as in Dopamine, or 'valid' as in the paper.
        convolutions: (filters, size, stride) for each.
        layer_norm: over the channels, before each ReLU.
        initial_variance: of the kernels, times their inputs. None is Glorot's.
        renormalize: scales each image's features to span [0, 1].
        dtype_policy: what the convolutions compute in. The weights, the norms and the features are float32.
        motion_gain: above 0, it reads the newest frame, and the changes between frames times this.
    """

    def __init__(
        self,
        padding: Literal["same", "valid"] = "same",
        convolutions: Sequence[Sequence[PositiveCount]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        layer_norm: bool = False,
        initial_variance: Positive | None = None,
        renormalize: bool = False,
        dtype_policy: ConvolutionPolicy = "float32",
        motion_gain: NonNegative = 0.0,
    ) -> None:
        super().__init__()
        self.motion_gain = motion_gain
        self.renormalize = renormalize
        if {len(numbers) for numbers in convolutions} != {3}:
            raise UserError(f"NatureCNN.convolutions must hold triples (filters, size, stride), not {convolutions}.")
        self.convolutions = [
            keras.layers.Conv2D(
                filters,
                size,
                stride,
                padding,
                "channels_last",
                kernel_initializer=kernel_initializer(initial_variance),
                dtype=dtype_policy,
            )
            for filters, size, stride in convolutions
        ]
        self.norms = [keras.layers.LayerNormalization() for _ in convolutions] if layer_norm else []

    def build(self, shape: tuple[int, ...]) -> None:
        """Checks that the images are large enough for the convolutions."""
        smallest = 1
        for layer in reversed(self.convolutions):
            if layer.padding == "valid":
                smallest = (smallest - 1) * layer.strides[0] + layer.kernel_size[0]
        require_images(self, shape, smallest)

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        """Maps images [B, H, W] or [B, H, W, C] to [B, F]."""
        features = as_float(as_images(observations))
        for index, convolution in enumerate(self.convolutions):
            features = convolve(convolution, features)
            features = relu(features, convolution, layer_at(self.norms, index), layer_at(self.convolutions, index + 1))
        self.map_shape = tuple(features.shape[1:])
        features = tf.cast(features, tf.float32)
        if self.renormalize:
            features = renormalized(features)
        return flattened(features)

    @property
    def output_layer(self) -> keras.layers.Layer:
        """The convolution whose outputs are the features."""
        return self.convolutions[-1]
