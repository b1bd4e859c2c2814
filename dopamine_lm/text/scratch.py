"""A small transformer that starts from random weights and needs no download."""

import re
import zlib
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.pooling import masked_mean
from dopamine_lm.utils.padding import PADDING

_TOKEN_PATTERNS = {"words": re.compile(r"\w+|[^\w\s]"), "characters": re.compile(r".", re.DOTALL)}


@configurable()
class ScratchTransformer(keras.layers.Layer):
    """Pre-norm transformer blocks over hashed tokens, so that it needs no vocabulary.

    Args:
        tokens: 'words' (and punctuation marks) or 'characters'.
        vocabulary_size: how many embeddings the tokens are hashed to.
        max_length: the most tokens to read. A longer text is truncated from the start.
    """

    reads_only_its_own = True

    def __init__(
        self,
        num_layers: PositiveCount = 2,
        width: PositiveCount = 64,
        num_heads: PositiveCount = 4,
        tokens: Literal["words", "characters"] = "words",
        vocabulary_size: PositiveCount = 4096,
        max_length: PositiveCount = 128,
    ) -> None:
        super().__init__()
        if width % num_heads:
            raise UserError(f"ScratchTransformer.width, {width}, must be a multiple of num_heads, {num_heads}.")
        self.pattern = _TOKEN_PATTERNS[tokens]
        self.vocabulary_size = vocabulary_size
        self.max_length = max_length
        self.token_embedding = _embedding(vocabulary_size + 1, width)  # token 0 starts every text
        self.position_embedding = _embedding(max_length + 1, width)
        self.blocks = [_Block(width, num_heads) for _ in range(num_layers)]
        self.final_norm = keras.layers.LayerNormalization()

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        pieces = self.pattern.findall(text)
        hashes = [zlib.crc32(piece.encode(errors="replace")) for piece in pieces[-self.max_length :]]
        tokens = [0, *(1 + value % self.vocabulary_size for value in hashes)]
        return np.array(tokens, np.int32), len(pieces) > self.max_length

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        tokens = tokens[:, : self.max_length + 1]
        present = tokens != PADDING
        hidden = self.token_embedding(tf.maximum(tokens, 0))
        hidden += self.position_embedding(tf.range(tokens.shape[1]))
        for block in self.blocks:
            hidden = block(hidden, present)
        return masked_mean(self.final_norm(hidden), present)


def _embedding(count: int, width: int) -> keras.layers.Embedding:
    # Keras's default initialization is so small that the first block's output would swamp token and position.
    return keras.layers.Embedding(count, width, keras.initializers.RandomNormal(stddev=0.5))


class _Block(keras.layers.Layer):
    """Self-attention and then two dense layers, each after a norm and added to its input."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.attention_norm = keras.layers.LayerNormalization()
        self.attention = keras.layers.MultiHeadAttention(num_heads, width // num_heads)
        self.dense_norm = keras.layers.LayerNormalization()
        self.expand = keras.layers.Dense(4 * width, "relu")
        self.contract = keras.layers.Dense(width)

    def call(self, hidden: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        normed = self.attention_norm(hidden)
        hidden += self.attention(normed, normed, attention_mask=present[:, None, :])
        expanded = self.expand(self.dense_norm(hidden))
        return hidden + self.contract(expanded)
