"""Runs a stretch of a decoder's blocks, and reuses what they made of a beginning that they have read before.

A text is always read alone, in the same chunks. So a chunk that was dropped comes back with the same bits, and a
checkpoint needs nothing of this cache.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from dopamine_lm.errors import UserError
from dopamine_lm.lm.causal_model import Cache, CausalModel, Weights, positions_of
from dopamine_lm.lm.chats import as_conversation
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.lm.tokenizer import Tokenizer
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING, bucket, close_bucket

CHUNK_LENGTH = 64
_MOST_CHUNKS = 512
_MOST_BYTES = 2**30  # of the keys and values of all the model's blocks together, and again of the states alone


class Packed(NamedTuple):
    """A `Cache` whose layers are one tensor, so that joining caches takes a few operations and not hundreds."""

    positions: tf.Tensor  # [B, S]
    layers: tf.Tensor  # [2 * blocks, B, key heads, S, D]: each block's keys, and then its values

    def unpacked(self) -> Cache:
        tensors = tf.unstack(self.layers)
        return Cache(self.positions, list(zip(tensors[::2], tensors[1::2], strict=True)))


class Chunk(NamedTuple):
    """What a stretch of blocks made of N tokens."""

    states: np.ndarray  # [N, W]
    cache: Packed  # of these tokens alone, padded on the right


class Cuts:
    """Finds where a chat's chunks end early.

    One is after the first message, because many chats share their system message. The others are where a reply
    begins, so that a dialogue's next prompt adds whole chunks to the last.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._end_tokens = tokenizer.end_tokens
        self._header = np.zeros(0, np.int32)  # the tokens from a message's end to a reply's beginning
        if tokenizer.has_chat_template:
            with contextlib.suppress(UserError):  # a template may insist on a system message, and then gets no cuts
                chat = tokenizer.whole(as_conversation("Hello"))
                self._header = np.split(chat, self._ends(chat))[-1]

    def __call__(self, text: np.ndarray) -> list[int]:
        cuts = set(self._ends(text)[:1] + 1)
        size = len(self._header)
        if 0 < size <= len(text):
            is_header = (sliding_window_view(text, size) == self._header).all(axis=1)
            cuts.update(np.flatnonzero(is_header) + size)
        return sorted(cuts)

    def _ends(self, text: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(text, self._end_tokens))


class CachedBlocks:
    """Without adapters, these are the lowest blocks, which read tokens. With them, they are the top ones."""

    def __init__(
        self, model: CausalModel, blocks: range, adapters: Weights | None, cuts: Cuts, jit_compile: bool
    ) -> None:
        self._model = model
        self._blocks = blocks
        self._adapters = adapters
        self._cuts = cuts
        self._jit_compile = jit_compile
        most_chunks = min(_MOST_CHUNKS, _MOST_BYTES // (CHUNK_LENGTH * model.cache_bytes_per_token))
        self._chunks = cachetools.LRUCache[bytes, Chunk](max(1, most_chunks))
        # An update needs only the lowest blocks' states. Those are far smaller than their keys, so more can stay.
        self._states = cachetools.LRUCache[bytes, np.ndarray](_MOST_BYTES, getsizeof=lambda states: states.nbytes)
        self._traced = functools.cache(self._trace)
        self._cached_adapters = tf.zeros([0])  # the values that the chunks were read with
        self._compare = tf.function(self._compare_adapters, [tf.TensorSpec([None])], autograph=False)

    def run(
        self, inputs: tf.Tensor, positions: tf.Tensor, cache: Cache | None = None, opening: Cache | None = None
    ) -> tuple[tf.Tensor, Cache]:
        """Passes a batch through the blocks. The top ones return the model's last hidden states."""
        model = self._model
        is_top = self._adapters is not None
        states = inputs if is_top else model.embed(inputs, positions)
        states, cache = model.run(
            states, positions, cache, self._blocks, self._adapters, self._jit_compile, opening=opening
        )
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

    def states(self, text: np.ndarray) -> np.ndarray:
        """Returns the [length, W] states that the lowest blocks give a text."""
        keys = [key for key, _ in self._pieces(text)]
        if all(key in self._states for key in keys):
            return np.concatenate([self._states[key] for key in keys])
        return states_of(self.read([text])[0])

    def shared_chunks(self, texts: Sequence[np.ndarray]) -> int:
        """Counts the chunks that all the texts begin with. Each text keeps one of its own."""
        keys = [[key for key, _ in self._pieces(text)][:-1] for text in texts]
        return sum(len(set(alike)) == 1 for alike in zip(*keys, strict=False))

    def cache_spec(self) -> Cache:
        """Describes these blocks' cache, with any number of rows and slots."""
        layer = tf.TensorSpec([None, self._model.key_heads, None, self._model.architecture.head_width])
        return Cache(tf.TensorSpec([None, None], tf.int32), [(layer, layer)] * len(self._blocks))

    def _compare_adapters(self, earlier: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the adapters' values, and whether they are the earlier ones. Only that answer leaves the device."""
        values = tf.concat([tf.reshape(variable, [-1]) for variable in tf.nest.flatten(self._adapters)], axis=0)
        are_equal = tf.raw_ops.Equal(x=values, y=earlier, incompatible_shape_error=False)
        return values, tf.reduce_all(are_equal)

    def _pieces(self, text: np.ndarray) -> Iterator[tuple[bytes, np.ndarray]]:
        """Yields each chunk's tokens, after a key for the chunks up to its end."""
        digest = hashlib.sha256()
        for part in np.split(np.asarray(text, np.int32), self._cuts(text)):
            if not len(part):
                continue
            # Each pass reads all the weights, so a short rest joins the chunk before it.
            for tokens in np.split(part, range(CHUNK_LENGTH, len(part) - CHUNK_LENGTH // 4, CHUNK_LENGTH)):
                digest.update(np.append(tokens, PADDING).tobytes())
                yield digest.digest(), tokens

    def _read(self, text: np.ndarray, below: list[Chunk] | None) -> list[Chunk]:
        chunks: list[Chunk] = []
        for index, (key, tokens) in enumerate(self._pieces(text)):
            chunk = self._chunks.get(key)
            if chunk is None:
                chunk = self._read_chunk(tokens, below[index] if below else None, chunks)
                self._chunks[key] = chunk
            if self._adapters is None:
                self._states[key] = chunk.states
            chunks.append(chunk)
        return chunks

    def _read_chunk(self, tokens: np.ndarray, below: Chunk | None, earlier: list[Chunk]) -> Chunk:
        padding = (0, close_bucket(len(tokens)) - len(tokens))
        padded = np.pad(tokens, padding, constant_values=PADDING)[None]
        inputs = np.pad(below.states, [padding, (0, 0)])[None] if below else padded
        past = _row(earlier, bucket(slots_in(earlier), CHUNK_LENGTH)) if earlier else None
        states, cache = self._traced(past is not None)(inputs, padded, past)
        return Chunk(states.numpy()[0, : len(tokens)], cache)

    def _trace(self, has_past: bool) -> Any:
        """Traces once for all shapes. Only the shared block is compiled for each."""

        def read_chunk(inputs: tf.Tensor, tokens: tf.Tensor, packed: Packed | None) -> tuple[tf.Tensor, Packed]:
            past = None if packed is None else packed.unpacked()
            start = 0 if past is None else past.next_positions()
            positions = tf.where(tokens == PADDING, PADDING, start + positions_of(tokens))
            states, cache = self.run(inputs, positions, past)
            if not cache.layers:  # every block adapts, so the lowest ones are none
                return states, Packed(positions, tf.zeros([0, 1, heads, tf.shape(tokens)[1], head_width]))
            return states, Packed(positions, tf.stack(tf.nest.flatten(cache.layers)))

        heads = self._model.key_heads
        head_width = self._model.architecture.head_width
        tokens = tf.TensorSpec([1, None], tf.int32)
        width = self._model.architecture.config.hidden_size
        inputs = tokens if self._adapters is None else tf.TensorSpec([1, None, width])
        layers = tf.TensorSpec([2 * len(self._blocks), 1, heads, None, head_width])
        past = Packed(tokens, layers) if has_past else None
        return tf.function(read_chunk, autograph=False).get_concrete_function(inputs, tokens, past)


def joined(texts: Sequence[list[Chunk]], length: int) -> Cache:
    """Returns one cache with a row for each text, and `length` slots."""
    rows = [_row(chunks, length) for chunks in texts]
    positions = tf.concat([row.positions for row in rows], axis=0)
    return Packed(positions, tf.concat([row.layers for row in rows], axis=1)).unpacked()


def _row(chunks: list[Chunk], length: int) -> Packed:
    """Joins a text's chunks, after as many empty slots as make `length`."""
    caches = [chunk.cache for chunk in chunks]
    room = length - slots_in(chunks)
    tensors, _, heads, _, head_width = caches[0].layers.shape
    caches.insert(0, Packed(tf.fill([1, room], PADDING), tf.zeros([tensors, 1, heads, room, head_width])))
    positions = tf.concat([cache.positions for cache in caches], axis=1)
    return Packed(positions, tf.concat([cache.layers for cache in caches], axis=3))


def slots_in(chunks: list[Chunk]) -> int:
    """Counts the slots of a text's cache, with its padding."""
    return sum(chunk.cache.positions.shape[1] for chunk in chunks)


def states_of(chunks: list[Chunk]) -> np.ndarray:
    """Returns the [length, W] states of a text's tokens."""
    return np.concatenate([chunk.states for chunk in chunks])
