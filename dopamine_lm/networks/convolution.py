"""Convolutions arranged as XLA runs them fastest on a CPU. The results are those of Keras's Conv2D."""

from collections.abc import Callable

import keras
import tensorflow as tf

_SLICE = 8  # images whose activations fit a core's cache


def convolve(layer: keras.layers.Conv2D, images: tf.Tensor) -> tf.Tensor:
    """Applies a square layer whose stride divides its kernel, as an unpadded convolution of stride 1.

    Each stride-by-stride block of pixels becomes one pixel of more channels. XLA has fast kernels for
    that case only, above all for its gradients.
    """
    if not layer.built:
        return layer(images)
    size, stride = layer.kernel_size[0], layer.strides[0]
    margins = []
    for length in images.shape[1:3]:
        outputs = -(-length // stride) if layer.padding == "same" else (length - size) // stride + 1
        extra = (outputs - 1) * stride + size - length  # negative where the last pixels go unread
        margins.append((max(extra, 0) // 2, extra - max(extra, 0) // 2))
    (top, bottom), (left, right) = margins
    images = images[:, : images.shape[1] + min(bottom, 0), : images.shape[2] + min(right, 0)]
    images = tf.pad(images, [[0, 0], [top, max(bottom, 0)], [left, max(right, 0)], [0, 0]])
    kernel, blocks = layer.kernel, size // stride
    if stride > 1:
        images = tf.nn.space_to_depth(images, stride)
        kernel = tf.transpose(tf.reshape(kernel, [blocks, stride, blocks, stride, -1]), [0, 2, 1, 3, 4])
        kernel = tf.reshape(kernel, [blocks, blocks, -1, layer.filters])
    return layer.activation(tf.nn.conv2d(images, kernel, 1, "VALID") + layer.bias)


def in_slices(function: Callable[[tf.Tensor], tf.Tensor], batch: tf.Tensor) -> tf.Tensor:
    """Maps a function over a few slices of a batch, which a CPU's cores then work on side by side."""
    has_accelerator = any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
    size = batch.shape[0]
    if has_accelerator or size is None or size <= _SLICE:
        return function(batch)
    step = max(_SLICE, -(-size // 4))  # each slice is compiled on its own, so there are four at most
    return tf.concat([function(batch[start : start + step]) for start in range(0, size, step)], axis=0)
