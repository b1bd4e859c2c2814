"""Encodes each text as a pseudo-random vector without meaning, as a control for a pretrained encoder."""

import hashlib
import math

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount


def hash_vector(text: str, width: int) -> np.ndarray:
    """Returns uniform values of mean 0 and variance 1. Unlike a random generator, a hash is stable across releases."""
    digest = hashlib.shake_256(text.encode(errors="surrogatepass")).digest(width)
    values = np.frombuffer(digest, np.uint8)
    return ((values - 127.5) * math.sqrt(12) / 256).astype(np.float32)


@configurable()
class HashEncoder(keras.layers.Layer):
    """Maps each distinct text to an unrelated vector, so that nothing generalizes between similar texts."""

    reads_only_its_own = True

    def __init__(self, width: PositiveCount = 384) -> None:
        super().__init__()
        self.width = width

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        return hash_vector(text, self.width), False

    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        return vectors
