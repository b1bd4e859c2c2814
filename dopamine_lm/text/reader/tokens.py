"""Keeps a frozen model's state of each token, in front of replay."""

import functools
import zlib

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.backbone import Backbone
from dopamine_lm.text.batching import InBatches
from dopamine_lm.text.cache import Prepared
from dopamine_lm.utils.padding import PADDING

TOKEN_WIDTH = 128  # a model's states are projected to this, which keeps their cosines to about ±0.1
WORD_KEYS = 2**24  # float32 holds these exactly


class TokenEncoder:
    """Maps a text to [tokens, 1 + TOKEN_WIDTH]: a key that equal words share, and then the token's state."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        # Stored runs depend on these numbers, and RandomState's never change.
        self._projection = np.random.RandomState(0).randn(backbone.width, TOKEN_WIDTH).astype(np.float32)
        self._states_of = InBatches(self._states, backbone)
        self._key_of = functools.cache(self._key)

    def __call__(self, texts: list[str]) -> list[Prepared]:
        tokenized = [self._backbone.tokenizer.tokenize(text) for text in texts]
        padded = self._states_of(texts, [tokens for tokens, _ in tokenized])
        prepared = []
        for (tokens, truncated), states in zip(tokenized, padded, strict=True):
            keys = np.array([self._key_of(token) for token in tokens.tolist()], np.float32)
            prepared.append((np.column_stack([keys, states[: len(tokens)]]), truncated))
        return prepared

    def _states(self, tokens: tf.Tensor) -> tf.Tensor:
        states = self._backbone.hidden_states(tf.maximum(tokens, 0), tokens != PADDING)
        return tf.math.l2_normalize(states, axis=-1) @ self._projection

    def _key(self, token: int) -> int:
        """Some vocabularies have other tokens for a word after a space, or with a capital."""
        word = self._backbone.tokenizer.detokenize([token], with_special=True).strip().lower()
        return zlib.crc32(word.encode()) % WORD_KEYS
