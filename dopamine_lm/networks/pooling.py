"""Pools and standardizes a transformer's hidden states into one vector that a small head can learn from."""

from collections.abc import Callable

import keras
import tensorflow as tf

_SLOWEST_RATE = 1e-4
_LARGEST_GAIN = 100.0
_ROUNDING = 1e-5


def masked_mean(hidden_states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Averages [batch, length, width] where `mask` [batch, length] is true, to [batch, width]. None gives 0."""
    total = tf.reduce_sum(tf.where(mask[..., None], hidden_states, 0.0), axis=1)
    count = tf.reduce_sum(tf.cast(mask, tf.float32), axis=1, keepdims=True)
    return total / tf.maximum(count, 1.0)


def segment_max(values: tf.Tensor, segments: tf.Tensor, count: int, floor: float) -> tf.Tensor:
    """Maps [..., width] to each segment's largest, or `floor`, as [count, width]. A negative segment is left out.

    TensorFlow's own gradient finds the largest by equality. XLA may compute `values` twice and round them in two ways,
    after which that gradient is lost, or NaN.
    """
    places = tf.maximum(segments, 0)

    @tf.custom_gradient
    def largest_of(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        largest = tf.maximum(tf.math.unsorted_segment_max(values, segments, count), floor)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            threshold = largest - _ROUNDING * (1 + tf.abs(largest))
            leads = (values >= tf.gather(threshold, places)) & (values > floor) & (segments[..., None] >= 0)
            ties = tf.math.unsorted_segment_sum(tf.cast(leads, values.dtype), segments, count)
            return tf.where(leads, tf.gather(upstream / tf.maximum(ties, 1), places), 0.0)

        return largest, gradient

    return largest_of(values)


class Standardize(keras.layers.Layer):
    """Centres embeddings and gives them unit spread, by running averages over the training batches.

    One task's texts are much alike, and so are their embeddings: what tells them apart is a small
    part of the vector. Unlike batch norm, this treats a text the same in training and in acting.
    With `each_feature`, every feature has its own variance, so that GPT-2's few huge features do not dominate.
    """

    def __init__(self, adapts: bool, each_feature: bool = False, name: str | None = None) -> None:
        super().__init__(dtype="float32", name=name)
        self.adapts = adapts
        self.each_feature = each_feature

    def build(self, shape: tuple[int, ...]) -> None:
        """Makes the running averages."""
        self.batches = self.add_weight((), "zeros", trainable=False, name="batches")
        self.mean = self.add_weight(shape[-1:], "zeros", trainable=False, name="mean")
        variance_shape = shape[-1:] if self.each_feature else ()
        self.variance = self.add_weight(variance_shape, "ones", trainable=False, name="variance")

    def call(self, embeddings: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps [batch, width] to the same. In training, the batch first moves the averages."""
        if training and self.adapts:
            self.batches.assign_add(1.0)
            rate = tf.maximum(1.0 / self.batches, _SLOWEST_RATE)
            self.mean.assign_add(rate * (tf.reduce_mean(embeddings, axis=0) - self.mean))
            spread = tf.reduce_mean(tf.square(embeddings - self.mean), axis=0 if self.each_feature else None)
            self.variance.assign_add(rate * (spread - self.variance))
        # The floor bounds the gain while all the texts so far are one and the same.
        floor = tf.reduce_mean(tf.square(self.mean)) / _LARGEST_GAIN**2 + 1e-12
        return (embeddings - self.mean) * tf.math.rsqrt(self.variance + floor)
