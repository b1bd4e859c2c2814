"""Image augmentation, applied to a batch before the loss is computed."""

from typing import Protocol

import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count, Fraction
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.replay.batches import Sample
from dopamine_lm.replay.stores import States


class Augmentation(Protocol):
    """Changes images at random, before a loss sees them."""

    def augment(self, states: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Maps uint8 [batch, stack, height, width, ...] to the same."""


@configurable()
class RandomShift:
    """DrQ's augmentation (Kostrikov et al. 2021). All frames of a state get the same shift and brightness.

    Args:
        max_shift: the largest shift in each direction, in pixels. Edge pixels are repeated to fill the gap.
        brightness: the standard deviation of a random factor on all pixels, clipped at two standard deviations.
    """

    def __init__(self, max_shift: Count = 4, brightness: Fraction = 0.05) -> None:
        self._max_shift = max_shift
        self._brightness = brightness

    def augment(self, states: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Maps uint8 [batch, stack, height, width, ...] to the same."""
        size = states.shape[0]
        shifts = tf.random.stateless_uniform(
            [2, size, 1], fold_in(seed, 0), -self._max_shift, self._max_shift + 1, tf.int32, alg="philox"
        )
        for axis in (2, 3):
            length = states.shape[axis]
            sources = tf.clip_by_value(tf.range(length) + shifts[axis - 2], 0, length - 1)
            states = tf.gather(states, sources, axis=axis, batch_dims=1)
        one_for_each_state = [size] + [1] * (states.shape.rank - 1)
        noise = tf.random.stateless_normal(one_for_each_state, fold_in(seed, 1), alg="philox")
        brighter = tf.cast(states, tf.float32) * (1 + self._brightness * tf.clip_by_value(noise, -2, 2))
        return tf.cast(tf.clip_by_value(brighter + 0.5, 0, 255), tf.uint8)


def augmented(sample: Sample, augmentation: Augmentation, seed: tf.Tensor) -> Sample:
    """Augments every uint8 entry of the sample's states, each state on its own."""

    def each_image(states: States, stream: int, batch_axes: int = 1) -> States:
        def augment(entry: tf.Tensor) -> tf.Tensor:
            if entry.dtype != tf.uint8:
                return entry
            images = tf.reshape(entry, [-1, *entry.shape[batch_axes:]])
            images = augmentation.augment(images, fold_in(seed, stream))
            return tf.reshape(images, entry.shape)

        return tf.nest.map_structure(augment, states)

    batch, window = sample
    before = each_image(batch.observations, 254)
    after = each_image(batch.next_observations, 255)
    batch = batch._replace(observations=before, next_observations=after)
    if window:
        window = window._replace(observations=each_image(window.observations, 253, batch_axes=2))
    return Sample(batch, window)
