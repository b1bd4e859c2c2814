"""Runs a language model token by token. B is the batch size, P and T the prompt and completion lengths, W the width.

The key-value cache has a fixed length, so every step has the same shapes and is compiled once. transformers' classes
would copy it at each token. So a step calls their layers one by one, and does the attention itself.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from dopamine_lm.lm.backbone import Backbone
from dopamine_lm.lm.causal_backbone import CausalBackbone
from dopamine_lm.lm.causal_model import Cache, positions_of
from dopamine_lm.lm.transformers_backbone import TransformersBackbone
from dopamine_lm.lm.transformers_model import forward
from dopamine_lm.utils.padding import PADDING

KeysAndValues = tuple[tf.Tensor, tf.Tensor]  # each [B, heads, keys, head width]


class Decoder(Protocol):
    """The interface to a causal or sequence-to-sequence model. Prompts are [B, P] token ids, padded on the left."""

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Any]:
        """Returns the [B] tokens for the first `step`, and a cache with room for `new_tokens` steps."""

    def step(self, tokens: tf.Tensor, cache: Any) -> tuple[tf.Tensor, Any]:
        """Reads [B] tokens, and returns the [B, W] hidden states that predict the next tokens, with the new cache."""

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        """Computes in one pass the [B, T + 1, W] states that `step` would give. Completions are padded on the right."""

    def logits(self, states: tf.Tensor) -> tf.Tensor: ...


def decoder_of(backbone: Backbone) -> Decoder:
    if isinstance(backbone, CausalBackbone):
        return Causal(backbone)
    return SequenceToSequence(backbone) if backbone.has_encoder else Gpt2(backbone)


class Causal:
    """The `Decoder` of the families that run on `CausalModel`."""

    def __init__(self, backbone: CausalBackbone) -> None:
        self._backbone = backbone

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Cache]:
        _, cache = self._pass(prompts[:, :-1], positions_of(prompts[:, :-1]))
        return prompts[:, -1], cache.with_room(new_tokens)

    def step(self, tokens: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        states, new = self._pass(tokens[:, None], cache.next_positions(), cache)
        return states[:, 0], cache.written(new, after=states)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([prompts, completions], axis=1)
        states, _ = self._pass(tokens, positions_of(tokens))
        return states[:, prompts.shape[1] - 1 :]

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return self._backbone.model.logits(states)

    def _pass(self, tokens: tf.Tensor, positions: tf.Tensor, cache: Any = None) -> tuple[tf.Tensor, Cache]:
        model = self._backbone.model
        states = model.embed(tokens, positions)
        states, cache = model.run(states, positions, cache)
        return model.final_states(states), cache


class Gpt2:
    """The `Decoder` of transformers' GPT-2."""

    def __init__(self, backbone: TransformersBackbone) -> None:
        self._backbone = backbone

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Cache]:
        outputs = self._pass(prompts[:, :-1])
        layers = [(layer[0], layer[1]) for layer in outputs.past_key_values]
        last_tokens = prompts[:, -1]
        cache = Cache(positions_of(prompts[:, :-1]), layers)
        return last_tokens, cache.with_room(new_tokens)

    @tf.autograph.experimental.do_not_convert
    def step(self, tokens: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        model = self._backbone.model.transformer
        new = Cache(cache.next_positions(), [])
        states = model.wte(tokens[:, None]) + model.wpe(new.positions)
        bias = _padding_bias(tf.concat([cache.positions, new.positions], axis=1))
        for block, past in zip(model.h, cache.layers, strict=True):
            fused = block.attn.c_attn(block.ln_1(states))
            queries, keys, values = tf.split(fused, 3, axis=2)
            queries = block.attn.split_heads(queries)
            keys = block.attn.split_heads(keys)
            values = block.attn.split_heads(values)
            new.layers.append((keys, values))
            queries = queries / queries.shape[-1] ** 0.5
            attended = _attended(queries, [past, (keys, values)], bias)
            states += block.attn.c_proj(attended)
            states += block.mlp(block.ln_2(states))
        final_states = tf.cast(model.ln_f(states)[:, 0], tf.float32)
        return final_states, cache.written(new, after=states)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([prompts, completions], axis=1)
        states = self._pass(tokens).last_hidden_state
        return tf.cast(states[:, prompts.shape[1] - 1 :], tf.float32)

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return tf.matmul(states, self._backbone.token_embeddings, transpose_b=True)

    def _pass(self, tokens: tf.Tensor) -> Any:
        # GPT-2's default positions would count the padding.
        inputs = {"attention_mask": _present(tokens), "position_ids": tf.maximum(positions_of(tokens), 0)}
        return forward(self._backbone.model.transformer, input_ids=tf.maximum(tokens, 0), use_cache=True, **inputs)


class SequenceToSequence:
    """The `Decoder` of transformers' T5, whose encoder reads the prompt."""

    def __init__(self, backbone: TransformersBackbone) -> None:
        self._backbone = backbone

    @tf.autograph.experimental.do_not_convert
    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Any]:
        """The cache comes with what every step reads: the prompts' keys and values, and the bias of each distance."""
        encoded = self._encoded(prompts)
        blocks = self._backbone.model.decoder.block
        readers = [block.layer[1].EncDecAttention for block in blocks]
        sources = [(self._heads(each.k(encoded)), self._heads(each.v(encoded))) for each in readers]
        empty = Cache(prompts[:, :0], [(keys[:, :, :0], values[:, :, :0]) for keys, values in sources])
        first_attention = blocks[0].layer[0].SelfAttention
        by_distance = first_attention.compute_bias(new_tokens + 1, 1)[0, :, :, 0]
        fixed = (sources, _padding_bias(prompts), tf.cast(by_distance, tf.float32))
        return self._start_tokens(prompts), (empty.with_room(new_tokens), fixed)

    @tf.autograph.experimental.do_not_convert
    def step(self, tokens: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        cache, fixed = state
        sources, source_bias, by_distance = fixed
        model = self._backbone.model.decoder
        new = Cache(cache.next_positions(), [])
        states = model.embed_tokens(tokens[:, None])
        positions = tf.concat([cache.positions, new.positions], axis=1)
        bias = _padding_bias(positions)
        distances = new.positions[0] - positions[0]
        bias += tf.gather(by_distance, distances, axis=1)[:, None]
        for block, past, source in zip(model.block, cache.layers, sources, strict=True):
            own = block.layer[0].SelfAttention
            normed = block.layer[0].layer_norm(states)
            keys = self._heads(own.k(normed))
            values = self._heads(own.v(normed))
            queries = self._heads(own.q(normed))
            new.layers.append((keys, values))
            states += own.o(_attended(queries, [past, (keys, values)], bias))

            cross = block.layer[1].EncDecAttention
            normed = block.layer[1].layer_norm(states)
            queries = self._heads(cross.q(normed))
            states += cross.o(_attended(queries, [source], source_bias))

            feed_forward = block.layer[2]
            states = feed_forward(states)
        cache = cache.written(new, after=states)
        final_states = tf.cast(model.final_layer_norm(states)[:, 0], tf.float32)
        return final_states, (cache, fixed)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([self._start_tokens(prompts)[:, None], tf.maximum(completions, 0)], axis=1)
        source = {"encoder_hidden_states": self._encoded(prompts), "encoder_attention_mask": _present(prompts)}
        outputs = forward(self._backbone.model.decoder, input_ids=tokens, **source)
        return tf.cast(outputs.last_hidden_state, tf.float32)

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        model = self._backbone.model
        if model.config.scale_decoder_outputs:
            states = states * states.shape[-1] ** -0.5
        if model.config.tie_word_embeddings:
            return tf.matmul(states, self._backbone.token_embeddings, transpose_b=True)
        return tf.matmul(states, model.lm_head.kernel)

    def _start_tokens(self, prompts: tf.Tensor) -> tf.Tensor:
        return tf.fill(prompts.shape[:1], self._backbone.model.config.decoder_start_token_id)

    def _encoded(self, prompts: tf.Tensor) -> tf.Tensor:
        encoder = self._backbone.model.encoder
        return forward(encoder, input_ids=tf.maximum(prompts, 0), attention_mask=_present(prompts)).last_hidden_state

    def _heads(self, projected: tf.Tensor) -> tf.Tensor:
        split = [*projected.shape[:2], -1, self._backbone.config.d_kv]
        return tf.transpose(tf.reshape(projected, split), [0, 2, 1, 3])


def _attended(queries: tf.Tensor, stretches: Sequence[KeysAndValues], bias: tf.Tensor) -> tf.Tensor:
    """Maps one token's queries to [B, 1, W]. The stretches are read apart, because joining them would copy them."""
    scores = tf.concat([tf.matmul(queries, keys, transpose_b=True) for keys, _ in stretches], axis=-1)
    scores = tf.cast(scores, tf.float32) + bias
    shares = tf.cast(tf.nn.softmax(scores), queries.dtype)
    parts = tf.split(shares, [keys.shape[2] for keys, _ in stretches], axis=-1)
    mixed = tf.add_n([part @ values for part, (_, values) in zip(parts, stretches, strict=True)])
    return tf.reshape(mixed, [queries.shape[0], 1, -1])


def _padding_bias(keys: tf.Tensor) -> tf.Tensor:
    return tf.where(keys == PADDING, -1e30, 0.0)[:, None, None]


def _present(tokens: tf.Tensor) -> tf.Tensor:
    return tf.cast(tokens != PADDING, tf.int32)
