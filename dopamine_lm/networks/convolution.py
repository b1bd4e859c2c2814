"""Convolutions arranged as XLA runs them fastest on a CPU. The results are those of Keras's Conv2D."""

from collections.abc import Callable

import keras
import tensorflow as tf

from dopamine_lm.utils.devices import accelerator_count

_SLICE = 8  # the number of images whose activations fit in a core's cache


def convolve(layer: keras.layers.Conv2D, images: tf.Tensor) -> tf.Tensor:
    """Applies a layer with a square kernel and no activation to floats, or to uint8 pixels scaled to [0, 1].

    Where the stride divides the kernel, each stride-by-stride block of pixels becomes one pixel of more
    channels, and the stride 1. XLA has fast kernels for that case only, above all for its gradients.
    """
    size, stride, dtype = layer.kernel_size[0], layer.strides[0], layer.compute_dtype
    are_bytes = images.dtype == tf.uint8
    if not layer.built or size % stride or accelerator_count():
        return layer(tf.cast(images, tf.float32) / (255.0 if are_bytes else 1.0))
    blocks = size // stride
    kernel = tf.reshape(layer.kernel, [blocks, stride, blocks, stride, -1, layer.filters])
    if are_bytes:
        # Replay gives frames channels-first. This transpose cancels the one that moved the channels last.
        planes = _pad_and_crop(tf.transpose(images, [0, 3, 1, 2]), (2, 3), layer)
        _, channels, height, width = planes.shape
        planes = tf.reshape(planes, [-1, channels, height // stride, stride, width // stride, stride])
        images = tf.reshape(
            tf.transpose(planes, [0, 2, 4, 1, 3, 5]), [-1, height // stride, width // stride, channels * stride**2]
        )
        kernel = tf.transpose(kernel, [0, 2, 4, 1, 3, 5]) / 255.0
    else:
        images, kernel = _pad_and_crop(images, (1, 2), layer), tf.transpose(kernel, [0, 2, 1, 3, 4, 5])
        images = tf.nn.space_to_depth(images, stride) if stride > 1 else images
    images, kernel = tf.cast(images, dtype), tf.cast(tf.reshape(kernel, [blocks, blocks, -1, layer.filters]), dtype)
    outputs = tf.tensordot(images, kernel[0, 0], 1) if blocks == 1 else tf.nn.conv2d(images, kernel, 1, "VALID")
    return outputs + tf.cast(layer.bias, dtype)


def _pad_and_crop(images: tf.Tensor, axes: tuple[int, int], layer: keras.layers.Conv2D) -> tf.Tensor:
    """Adds the layer's padding, and crops the trailing pixels that the convolution never reads."""
    size, stride = layer.kernel_size[0], layer.strides[0]
    kept, padding = [slice(None)] * 4, [[0, 0]] * 4
    for axis in axes:
        length = images.shape[axis]
        outputs = -(-length // stride) if layer.padding == "same" else (length - size) // stride + 1
        read = (outputs - 1) * stride + size
        extra = max(read - length, 0)
        kept[axis], padding[axis] = slice(read), [extra // 2, extra - extra // 2]
    return tf.pad(images[tuple(kept)], padding)


def in_slices(function: Callable[[tf.Tensor], tf.Tensor], batch: tf.Tensor) -> tf.Tensor:
    """Maps a function over a few slices of a batch, which a CPU's cores then work on side by side."""
    size = batch.shape[0]
    if accelerator_count() or size is None or size <= _SLICE:
        return function(batch)
    step = max(_SLICE, -(-size // 4))  # each slice is compiled on its own, so there are four at most
    return tf.concat([function(batch[start : start + step]) for start in range(0, size, step)], axis=0)
