"""Calls a TensorFlow function from NumPy with as little overhead as TensorFlow allows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


class Compiled:
    """A function of arrays that returns a list of tensors, traced once for each set of shapes."""

    def __init__(self, function: Callable[..., list[tf.Tensor]], jit_compile: bool) -> None:
        self._function = tf.function(function, jit_compile=jit_compile, autograph=False)
        self._traces: dict[tuple[tuple[int, ...], ...], Any] = {}

    @property
    def compilations(self) -> int:
        return len(self._traces)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        shapes = tuple(array.shape for array in arrays)
        tensors = [tf.constant(array) for array in arrays]
        if shapes not in self._traces:
            self._traces[shapes] = self._function.get_concrete_function(*tensors)
        return [output.numpy() for output in self._traces[shapes](*tensors)]
