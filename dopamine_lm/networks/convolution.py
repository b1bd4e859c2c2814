"""Keras's convolution, without the one case that XLA runs slowly on a CPU.

B is the batch size, and H, W and C are an image's height, width and channels.
"""

import keras
import tensorflow as tf


def convolve(layer: keras.layers.Conv2D, images: tf.Tensor) -> tf.Tensor:
    """Applies a layer with a square kernel and no activation. It maps [B, H, W, C] to [B, H', W', filters].

    If the output has fewer pixels than the kernel, XLA swaps the two in the images' gradient, which then takes up to
    30 times as long. So those few patches are cut out, and multiplied.
    """
    size = layer.kernel_size[0]
    _, rows, columns, _ = layer.compute_output_shape(images.shape)
    if not layer.built or rows * columns >= size**2:
        return layer(images)
    dtype = layer.compute_dtype
    strips = _windows(layer, tf.cast(images, dtype), axis=1, count=rows)  # [B, H', size, W, C]
    patches = _windows(layer, strips, axis=3, count=columns)  # [B, H', size, W', size, C]
    outputs = tf.einsum("byixjc,ijcf->byxf", patches, tf.cast(layer.kernel, dtype))
    return outputs + tf.cast(layer.bias, dtype)


def _windows(layer: keras.layers.Conv2D, images: tf.Tensor, axis: int, count: int) -> tf.Tensor:
    """Replaces an axis by two, [count, size]: the stretches that the kernel covers, with the layer's padding."""
    size = layer.kernel_size[0]
    starts = range(0, count * layer.strides[0], layer.strides[0])
    missing = max(starts[-1] + size - images.shape[axis], 0)
    padding = [(0, 0)] * images.shape.rank
    padding[axis] = (missing // 2, missing - missing // 2)
    padded = tf.pad(images, padding)
    earlier_axes = (slice(None),) * axis
    return tf.stack([padded[*earlier_axes, start : start + size] for start in starts], axis)
