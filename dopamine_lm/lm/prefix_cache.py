"""Runs a stretch of a decoder's blocks, and reuses what they made of a beginning that they have read before.

A text is always read alone, in the same chunks. So a chunk that was dropped comes back with the same bits, and a
checkpoint needs nothing of this cache.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
import tensorflow as tf

from dopamine_lm.lm.causal_model import Cache, CausalModel, Weights, positions_of
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING, bucket, close_bucket

CHUNK_LENGTH = 64
_MOST_CHUNKS = 512
_MOST_BYTES = 2**30  # of all the model's blocks together


class Chunk(NamedTuple):
    """What a stretch of blocks made of up to CHUNK_LENGTH tokens."""

    states: tf.Tensor  # [1, N, W], padded on the right in a text's last chunk
    cache: Cache  # of these N tokens alone


class CachedBlocks:
    """Without adapters, these are the lowest blocks, which read tokens. With them, they are the top ones."""

    def __init__(self, model: CausalModel, blocks: range, adapters: Weights | None, jit_compile: bool) -> None:
        self._model = model
        self._blocks = blocks
        self._adapters = adapters
        self._jit_compile = jit_compile
        most_chunks = min(_MOST_CHUNKS, _MOST_BYTES // (CHUNK_LENGTH * model.cache_bytes_per_token))
        self._chunks = cachetools.LRUCache[bytes, Chunk](max(1, most_chunks))
        self._traced = functools.cache(self._trace)
        self._cached_adapters = tf.zeros([0])  # the values that the chunks were read with
        self._compare = tf.function(self._compare_adapters, [tf.TensorSpec([None])], autograph=False)

    def run(self, inputs: tf.Tensor, positions: tf.Tensor, cache: Cache | None = None) -> tuple[tf.Tensor, Cache]:
        """Passes a batch through the blocks. The top ones return the model's last hidden states."""
        model = self._model
        is_top = self._adapters is not None
        states = inputs if is_top else model.embed(inputs, positions)
        states, cache = model.run(states, positions, cache, self._blocks, self._adapters, self._jit_compile)
        if is_top:
            states = model.final_states(states)
        return states, cache

    def read(self, texts: Sequence[np.ndarray], below: Sequence[list[Chunk]] = ()) -> list[list[Chunk]]:
        """Returns the chunks of each text's tokens. The top blocks need those of the blocks `below`."""
        with reporting_exhaustion(LESS_TEXT):
            if self._adapters:
                self._cached_adapters, are_same = self._compare(self._cached_adapters)
                if not are_same:  # an update outdates all that the adapters read before
                    self._chunks.clear()
            return [self._read(text, below[row] if below else None) for row, text in enumerate(texts)]

    def _compare_adapters(self, earlier: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the adapters' values, and whether they are the earlier ones. Only that answer leaves the device."""
        values = tf.concat([tf.reshape(variable, [-1]) for variable in tf.nest.flatten(self._adapters)], axis=0)
        are_equal = tf.raw_ops.Equal(x=values, y=earlier, incompatible_shape_error=False)
        return values, tf.reduce_all(are_equal)

    def _read(self, text: np.ndarray, below: list[Chunk] | None) -> list[Chunk]:
        digest = hashlib.sha256()
        chunks: list[Chunk] = []
        for start in range(0, len(text), CHUNK_LENGTH):
            own = np.asarray(text[start : start + CHUNK_LENGTH], np.int32)
            digest.update(own.tobytes())
            key = digest.digest()
            chunk = self._chunks.get(key)
            if chunk is None:
                padding = close_bucket(len(own)) - len(own)
                tokens = np.pad(own, (0, padding), constant_values=PADDING)[None]
                past = joined([chunks], bucket(start, 1)) if chunks else None
                read_chunk = self._traced(past is not None)
                inputs = below[len(chunks)].states if below else tokens
                chunk = read_chunk(inputs, tokens, past)
            if len(own) == CHUNK_LENGTH:
                self._chunks[key] = chunk
            chunks.append(chunk)
        return chunks

    def _trace(self, has_past: bool) -> Any:
        """Traces once for all shapes. Only the shared block is compiled for each."""

        def read_chunk(inputs: tf.Tensor, tokens: tf.Tensor, past: Cache | None) -> Chunk:
            start = 0 if past is None else past.next_positions()
            positions = tf.where(tokens == PADDING, PADDING, start + positions_of(tokens))
            states, cache = self.run(inputs, positions, past)
            return Chunk(states, cache)

        tokens = tf.TensorSpec([1, None], tf.int32)
        width = self._model.architecture.config.hidden_size
        inputs = tokens if self._adapters is None else tf.TensorSpec([1, None, width])
        layer = tf.TensorSpec([1, self._model.key_heads, None, self._model.architecture.head_width])
        past = Cache(tokens, [(layer, layer)] * len(self._blocks)) if has_past else None
        return tf.function(read_chunk, autograph=False).get_concrete_function(inputs, tokens, past)


def joined(texts: Sequence[list[Chunk]], length: int) -> Cache:
    """Returns one cache with a row for each text, and `length` slots."""
    rows = [Cache.concatenated([chunk.cache for chunk in chunks]) for chunks in texts]
    rows = [row.with_room(length - row.positions.shape[1]) for row in rows]
    return tf.nest.map_structure(lambda *each: tf.concat(each, axis=0), *rows)


def states_of(chunks: list[Chunk], length: int) -> np.ndarray:
    """Returns the [length, W] states of a text's tokens."""
    return np.concatenate([chunk.states.numpy()[0] for chunk in chunks])[:length]
