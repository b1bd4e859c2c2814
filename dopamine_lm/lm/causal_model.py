"""One decoder for Llama, Mistral, Qwen, Gemma, BLOOM and GPT-2, which an `Architecture` tells apart.

B is the batch size, N the count of new tokens, S the count of keys, W the width and D a head's width. Only the
products with the large matrices are in the compute dtype. All else is float32, so that nothing overflows.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.architectures import ACTIVATIONS, Architecture, Attention
from dopamine_lm.utils.padding import PADDING

LORA_SCALE = 2.0  # alpha / rank
_FEW_ROWS = 64

# By the names of `Architecture.tensors`. A layer's kernel is [outputs, inputs], and its LoRA adapter is 'NAME.a',
# [inputs, rank], and 'NAME.b', [rank, outputs].
Weights = Mapping[str, Any]


class Cache(NamedTuple):
    """A fixed number of slots, so that every step has the same shapes. Their order does not matter."""

    positions: tf.Tensor  # [B, S], and PADDING in an empty slot
    layers: list[tuple[tf.Tensor, tf.Tensor]]  # each block's keys and values, [B, key heads, S, D]

    def with_room(self, tokens: int | tf.Tensor) -> "Cache":
        paddings = [[0, 0], [0, 0], [tokens, 0], [0, 0]]
        layers = tf.nest.map_structure(lambda each: tf.pad(each, paddings), self.layers)
        positions = tf.pad(self.positions, [[0, 0], [tokens, 0]], constant_values=PADDING)
        return Cache(positions, layers)

    def written(self, new: "Cache", after: tf.Tensor) -> "Cache":
        """Puts one token in the first empty slot, in place. `after` is the result of the pass that read the cache."""
        slot = tf.argmax(self.positions[0] == PADDING, output_type=tf.int32)
        # XLA copies the cache unless the write depends on the reads. This adds 0, or the run stops for NaN anyway.
        one_result = tf.reshape(after, [-1])[0]
        slot += tf.cast(tf.math.is_nan(one_result), tf.int32)
        layers = self.layers
        if layers:
            keys, _ = layers[0]
            batch = tf.shape(keys)[0]
            heads = keys.shape[1]
            grid = tf.meshgrid(tf.range(batch), tf.range(heads), slot[None], indexing="ij")
            places = tf.stack(grid, axis=-1)
            layers = tf.nest.map_structure(lambda a, b: tf.tensor_scatter_nd_update(a, places, b), layers, new.layers)
        slots = tf.range(tf.shape(self.positions)[1])
        positions = tf.where(slots == slot, new.positions, self.positions)
        return Cache(positions, layers)

    def next_positions(self) -> tf.Tensor:
        return tf.reduce_max(self.positions, axis=1, keepdims=True) + 1


def positions_of(tokens: tf.Tensor) -> tf.Tensor:
    """Numbers [B, N] tokens from 0. Padding, on either side, takes no position."""
    is_token = tokens != PADDING
    tokens_before = tf.cumsum(tf.cast(is_token, tf.int32), axis=1, exclusive=True)
    return tf.where(is_token, tokens_before, PADDING)


class CausalModel:
    """A decoder's arithmetic, on weights that it is given."""

    def __init__(self, architecture: Architecture, weights: Weights, dtype: str) -> None:
        self.architecture = architecture
        self.weights = weights
        self._dtype = dtype
        self.key_heads = weights["0/k"].shape[0] // architecture.head_width if "0/k" in weights else architecture.heads
        self.cache_bytes_per_token = 2 * 4 * len(architecture.attention) * self.key_heads * architecture.head_width
        # All blocks share one compiled function. XLA would take many times as long over the whole model.
        self._compiled_block = tf.function(self._block, jit_compile=True, autograph=False)

    def token_embeddings(self, tokens: tf.Tensor) -> tf.Tensor:
        """Maps [...] to [..., W]."""
        return _rows(self.weights["embeddings"], tokens)

    def embed(self, tokens: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """Maps [B, N] to [B, N, W]."""
        states = self.token_embeddings(tokens) * self.architecture.embedding_scale
        if "positions" in self.weights:
            states += _rows(self.weights["positions"], positions)
        return self._norm(self.weights, "embedding_norm", states)

    def run(
        self,
        states: tf.Tensor,
        positions: tf.Tensor,
        cache: Cache | None = None,
        blocks: Sequence[int] | None = None,
        adapters: Weights | None = None,
        compiled: bool = False,
        places: tf.Tensor | None = None,
        opening: Cache | None = None,
    ) -> tuple[tf.Tensor, Cache]:
        """Passes [B, N, W] through the blocks, by default all. They read `cache`, and return that of these N tokens.

        With [B, T] `places`, only those states are returned, which spares the last block most of its work.
        `opening` is a cache of one row, which every row reads too.
        """
        if blocks is None:
            blocks = range(len(self.architecture.attention))
        keys = positions if cache is None else tf.concat([cache.positions, positions], axis=1)
        if opening is not None:
            keys = tf.concat([tf.repeat(opening.positions, tf.shape(keys)[0], axis=0), keys], axis=1)
        geometry = functools.cache(functools.partial(self._geometry, positions, keys))
        weights = {**self.weights, **(adapters or {})}
        run_block = self._compiled_block if compiled else self._block
        layers = []
        for index, block in enumerate(blocks):
            own = {
                name.removeprefix(f"{block}/"): tf.convert_to_tensor(weight)
                for name, weight in weights.items()
                if name.startswith(f"{block}/")
            }
            bias, rotation = geometry(self.architecture.attention[block])
            past = [] if cache is None else [cache.layers[index]]
            if opening is not None:
                past.insert(0, tuple(each[0] for each in opening.layers[index]))
            wanted = places if block == blocks[-1] else None
            states, layer = run_block(own, states, bias, rotation, past, wanted)
            layers.append(layer)
        return states, Cache(positions, layers)

    def final_states(self, states: tf.Tensor) -> tf.Tensor:
        return self._norm(self.weights, "final_norm", states)

    def logits(self, final_states: tf.Tensor) -> tf.Tensor:
        """Maps [B, W] to [B, vocabulary]."""
        output = self.weights.get("output", self.weights["embeddings"])
        output = tf.cast(output, self._dtype)
        states = tf.cast(final_states, self._dtype)
        logits = tf.cast(_product(states, output), tf.float32)
        cap = self.architecture.logit_cap
        return cap * tf.tanh(logits / cap) if cap else logits

    def _geometry(self, queries: tf.Tensor, keys: tf.Tensor, attention: Attention) -> tuple[tf.Tensor, Any]:
        """Returns what is added to the scores, [B, heads or 1, N, S], and the rotary cosines and sines if any."""
        distance = queries[:, None, :, None] - keys[:, None, None, :]
        window = attention.window or 2**30
        is_token = keys[:, None, None, :] != PADDING
        is_seen = is_token & (distance >= 0) & (distance < window)
        bias = tf.where(is_seen, 0.0, -1e30)  # finite, because a row of padding sees nothing
        if slopes := self.architecture.alibi_slopes:
            bias -= np.array(slopes, np.float32)[:, None, None] * tf.cast(distance, tf.float32)
        if not attention.frequencies:
            return bias, None
        frequencies = np.array(attention.frequencies, np.float32)
        angles = tf.cast(queries, tf.float32)[:, None, :, None] * frequencies
        return bias, (tf.cos(angles), tf.sin(angles))

    def _block(
        self, weights: Weights, states: tf.Tensor, bias: tf.Tensor, rotation: Any, past: Any, places: Any
    ) -> Any:
        linear = functools.partial(self._linear, weights)
        norm = functools.partial(self._norm, weights)
        activate = ACTIVATIONS[self.architecture.activation]

        normed = norm("attention_norm", states)
        attended, layer = self._attention(weights, normed, bias, rotation, past, places)
        states = _at(states, places, axis=1) + norm("attention_output_norm", attended)

        normed = norm("mlp_norm", states)
        hidden = linear("up", normed)
        hidden = activate(linear("gate", normed)) * hidden if "gate" in weights else activate(hidden)
        output = norm("mlp_output_norm", linear("down", hidden))
        return states + output, layer

    def _attention(
        self, weights: Weights, states: tf.Tensor, bias: tf.Tensor, rotation: Any, past: Any, places: Any
    ) -> Any:
        sizes = self.architecture
        batch = tf.shape(states)[0]
        length = tf.shape(states)[1]

        def heads(projected: tf.Tensor) -> tf.Tensor:
            split = [batch, length, projected.shape[-1] // sizes.head_width, sizes.head_width]
            return tf.transpose(tf.reshape(projected, split), [0, 2, 1, 3])

        if "qkv" in weights:
            fused = heads(self._linear(weights, "qkv", states))
            if sizes.interleaves:
                queries = fused[:, 0::3]
                keys = fused[:, 1::3]
                values = fused[:, 2::3]
            else:
                queries, keys, values = tf.split(fused, 3, axis=1)
        else:
            queries = heads(self._linear(weights, "q", states))
            keys = heads(self._linear(weights, "k", states))
            values = heads(self._linear(weights, "v", states))
        queries = _rotated(self._norm(weights, "q_norm", queries), rotation)
        keys = _rotated(self._norm(weights, "k_norm", keys), rotation)
        # The cache and the new tokens are read apart, because joining them would copy the cache.
        stretches = [*past, (keys, values)]
        queries = _at(queries, places, axis=2)
        bias = _at(bias, places, axis=2)
        length = tf.shape(queries)[2]
        # The query heads that share a key head are read as more rows of it.
        grouped = [batch, keys.shape[1], sizes.heads // keys.shape[1] * length]
        queries = tf.reshape(queries, [*grouped, sizes.head_width])
        scores = tf.concat([_scores(queries, each) for each, _ in stretches], axis=-1)
        scores = tf.reshape(scores, [batch, sizes.heads, length, -1]) * sizes.attention_scale + bias
        shares = tf.reshape(tf.nn.softmax(scores), [*grouped, -1])
        parts = tf.split(shares, [tf.shape(each)[-2] for each, _ in stretches], axis=-1)
        mixed = tf.add_n([_mixed(part, each) for part, (_, each) in zip(parts, stretches, strict=True)])
        mixed = tf.reshape(mixed, [batch, sizes.heads, length, sizes.head_width])
        mixed = tf.transpose(mixed, [0, 2, 1, 3])
        mixed = tf.reshape(mixed, [batch, length, sizes.heads * sizes.head_width])
        return self._linear(weights, "o", mixed), (keys, values)

    def _linear(self, weights: Weights, name: str, inputs: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
        product = _product(tf.cast(rows, self._dtype), tf.cast(weights[name], self._dtype))
        outputs = tf.cast(product, tf.float32)
        if f"{name}.bias" in weights:
            outputs += weights[f"{name}.bias"]
        if f"{name}.a" in weights:
            low_rank = LORA_SCALE * (rows @ weights[f"{name}.a"])
            outputs += low_rank @ weights[f"{name}.b"]
        return tf.reshape(outputs, [tf.shape(inputs)[0], tf.shape(inputs)[1], outputs.shape[-1]])

    def _norm(self, weights: Weights, name: str, inputs: tf.Tensor) -> tf.Tensor:
        """A layer norm where there is a bias, an RMS norm where there is none, or nothing if the family lacks it."""
        if name not in weights:
            return inputs
        if f"{name}.bias" in weights:
            inputs -= tf.reduce_mean(inputs, axis=-1, keepdims=True)
        mean_square = tf.reduce_mean(tf.square(inputs), axis=-1, keepdims=True)
        inputs *= tf.math.rsqrt(mean_square + self.architecture.epsilon)
        gain = self.architecture.norm_offset + weights[name]
        return inputs * gain + weights.get(f"{name}.bias", 0.0)


def _product(rows: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns rows · kernelᵀ. For a few rows, a CPU is much faster when the kernel is the left factor."""
    count = rows.shape[0]  # None in sampling, which is traced for all counts
    if count is not None and count > _FEW_ROWS:
        return tf.matmul(rows, kernel, transpose_b=True)
    product = tf.matmul(kernel, rows, transpose_b=True)
    # XLA would swap the factors back, if the product itself were transposed.
    return tf.transpose(product[:, :, None], [1, 2, 0])[:, 0]


def _scores(queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Keys without a batch's axis are all the rows', and are read once."""
    if keys.shape.rank == 3:
        return tf.einsum("bhnd,hsd->bhns", queries, keys)
    return tf.matmul(queries, keys, transpose_b=True)


def _mixed(shares: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    if values.shape.rank == 3:
        return tf.einsum("bhns,hsd->bhnd", shares, values)
    return tf.matmul(shares, values)


def _rows(table: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
    # After a gather from the variable itself, TensorFlow would copy it at every read.
    rows = tf.gather(tf.convert_to_tensor(table), tf.maximum(indices, 0))
    return tf.cast(rows, tf.float32)


def _at(tensor: tf.Tensor, places: tf.Tensor | None, axis: int) -> tf.Tensor:
    return tensor if places is None else tf.gather(tensor, places, axis=axis, batch_dims=1)


def _rotated(heads: tf.Tensor, rotation: Any) -> tf.Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation
    first, second = tf.split(heads, 2, axis=-1)
    return tf.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)
