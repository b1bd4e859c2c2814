"""Convolutions arranged as XLA runs them fastest on a CPU. The results are those of Keras's Conv2D.

B is the batch size, and H, W and C are an image's height, width and channels.
"""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from dopamine_lm.utils.devices import accelerator_count

_SLICE = 8  # the number of images whose activations fit in a core's cache


def convolve(layer: keras.layers.Conv2D, images: tf.Tensor) -> tf.Tensor:
    """Applies a layer with a square kernel and no activation to floats, or to uint8 pixels scaled to [0, 1].

    It maps [B, H, W, C] to [B, H', W', filters].

    Where the stride divides the kernel, each stride-by-stride block of pixels becomes one pixel of more
    channels, and the stride 1. XLA has fast kernels for that case only, above all for its gradients.
    """
    size = layer.kernel_size[0]
    stride = layer.strides[0]
    dtype = layer.compute_dtype
    are_bytes = images.dtype == tf.uint8
    if not layer.built or size % stride or accelerator_count():
        brightest = 255.0 if are_bytes else 1.0
        return layer(tf.cast(images, tf.float32) / brightest)
    blocks = size // stride
    kernel = tf.reshape(layer.kernel, [blocks, stride, blocks, stride, -1, layer.filters])
    if are_bytes:
        # Replay gives frames channels-first. This transpose cancels the one that moved the channels last.
        planes = tf.transpose(images, [0, 3, 1, 2])
        planes = _pad_and_crop(planes, (2, 3), layer)
        _, channels, height, width = planes.shape
        planes = tf.reshape(planes, [-1, channels, height // stride, stride, width // stride, stride])
        planes = tf.transpose(planes, [0, 2, 4, 1, 3, 5])
        images = tf.reshape(planes, [-1, height // stride, width // stride, channels * stride**2])
        kernel = tf.transpose(kernel, [0, 2, 4, 1, 3, 5]) / 255.0
    else:
        images = _pad_and_crop(images, (1, 2), layer)
        kernel = tf.transpose(kernel, [0, 2, 1, 3, 4, 5])
        if stride > 1:
            images = tf.nn.space_to_depth(images, stride)
    images = tf.cast(images, dtype)
    kernel = tf.reshape(kernel, [blocks, blocks, -1, layer.filters])
    kernel = tf.cast(kernel, dtype)
    outputs = tf.tensordot(images, kernel[0, 0], 1) if blocks == 1 else tf.nn.conv2d(images, kernel, 1, "VALID")
    return outputs + tf.cast(layer.bias, dtype)


def _pad_and_crop(images: tf.Tensor, axes: tuple[int, int], layer: keras.layers.Conv2D) -> tf.Tensor:
    """Adds the layer's padding, and crops the trailing pixels that the convolution never reads."""
    size = layer.kernel_size[0]
    stride = layer.strides[0]
    kept = [slice(None)] * 4
    padding = [[0, 0]] * 4
    for axis in axes:
        length = images.shape[axis]
        outputs = math.ceil(length / stride) if layer.padding == "same" else (length - size) // stride + 1
        read = (outputs - 1) * stride + size
        extra = max(read - length, 0)
        kept[axis] = slice(read)
        padding[axis] = [extra // 2, extra - extra // 2]
    return tf.pad(images[tuple(kept)], padding)


def in_slices(function: Callable[[tf.Tensor], tf.Tensor], batch: tf.Tensor) -> tf.Tensor:
    """Maps a function over a few slices of a batch [B, ...], which a CPU's cores then work on side by side."""
    size = batch.shape[0]
    if accelerator_count() or size is None or size <= _SLICE:
        return function(batch)
    step = max(_SLICE, math.ceil(size / 4))  # each slice is compiled on its own, so there are four at most
    return tf.concat([function(batch[start : start + step]) for start in range(0, size, step)], axis=0)
