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
from dopamine_lm.lm.transformers_backbone import TransformersBackbone, forward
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
        return self._pass(tokens, positions_of(tokens))[0][:, prompts.shape[1] - 1 :]

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return self._backbone.model.logits(states)

    def _pass(self, tokens: tf.Tensor, positions: tf.Tensor, cache: Any = None) -> tuple[tf.Tensor, Cache]:
        model = self._backbone.model
        states, cache = model.run(model.embed(tokens, positions), positions, cache)
        return model.final_states(states), cache


class Gpt2:
    def __init__(self, backbone: TransformersBackbone) -> None:
        self._backbone = backbone

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Cache]:
        layers = [(layer[0], layer[1]) for layer in self._pass(prompts[:, :-1]).past_key_values]
        return prompts[:, -1], Cache(positions_of(prompts[:, :-1]), layers).with_room(new_tokens)

    @tf.autograph.experimental.do_not_convert
    def step(self, tokens: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        model, new = self._backbone.model.transformer, Cache(cache.next_positions(), [])
        states = model.wte(tokens[:, None]) + model.wpe(new.positions)
        bias = _padding_bias(tf.concat([cache.positions, new.positions], axis=1))
        for block, past in zip(model.h, cache.layers, strict=True):
            queries, keys, values = map(block.attn.split_heads, tf.split(block.attn.c_attn(block.ln_1(states)), 3, 2))
            new.layers.append((keys, values))
            states += block.attn.c_proj(_attended(queries / queries.shape[-1] ** 0.5, [past, (keys, values)], bias))
            states += block.mlp(block.ln_2(states))
        return tf.cast(model.ln_f(states)[:, 0], tf.float32), cache.written(new, after=states)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        states = self._pass(tf.concat([prompts, completions], axis=1)).last_hidden_state
        return tf.cast(states[:, prompts.shape[1] - 1 :], tf.float32)

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return tf.matmul(states, self._backbone.token_embeddings, transpose_b=True)

    def _pass(self, tokens: tf.Tensor) -> Any:
        # GPT-2's default positions would count the padding.
        inputs = {"attention_mask": _present(tokens), "position_ids": tf.maximum(positions_of(tokens), 0)}
        return forward(self._backbone.model.transformer, input_ids=tf.maximum(tokens, 0), use_cache=True, **inputs)


class SequenceToSequence:
    def __init__(self, backbone: TransformersBackbone) -> None:
        self._backbone = backbone

    @tf.autograph.experimental.do_not_convert
    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Any]:
        """The cache comes with what every step reads: the prompts' keys and values, and the bias of each distance."""
        encoded, blocks = self._encoded(prompts), self._backbone.model.decoder.block
        readers = [block.layer[1].EncDecAttention for block in blocks]
        sources = [(self._heads(each.k(encoded)), self._heads(each.v(encoded))) for each in readers]
        empty = Cache(prompts[:, :0], [(keys[:, :, :0], values[:, :, :0]) for keys, values in sources])
        by_distance = blocks[0].layer[0].SelfAttention.compute_bias(new_tokens + 1, 1)[0, :, :, 0]
        fixed = (sources, _padding_bias(prompts), tf.cast(by_distance, tf.float32))
        return self._start_tokens(prompts), (empty.with_room(new_tokens), fixed)

    @tf.autograph.experimental.do_not_convert
    def step(self, tokens: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        cache, (sources, source_bias, by_distance) = state
        model, new = self._backbone.model.decoder, Cache(cache.next_positions(), [])
        states, positions = model.embed_tokens(tokens[:, None]), tf.concat([cache.positions, new.positions], axis=1)
        bias = _padding_bias(positions) + tf.gather(by_distance, new.positions[0] - positions[0], axis=1)[:, None]
        for block, past, source in zip(model.block, cache.layers, sources, strict=True):
            own, cross, normed = block.layer[0].SelfAttention, block.layer[1], block.layer[0].layer_norm(states)
            new.layers.append((self._heads(own.k(normed)), self._heads(own.v(normed))))
            states += own.o(_attended(self._heads(own.q(normed)), [past, new.layers[-1]], bias))
            queries = self._heads(cross.EncDecAttention.q(cross.layer_norm(states)))
            states = block.layer[2](states + cross.EncDecAttention.o(_attended(queries, [source], source_bias)))
        cache = cache.written(new, after=states)
        return tf.cast(model.final_layer_norm(states)[:, 0], tf.float32), (cache, state[1])

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([self._start_tokens(prompts)[:, None], tf.maximum(completions, 0)], axis=1)
        source = {"encoder_hidden_states": self._encoded(prompts), "encoder_attention_mask": _present(prompts)}
        return tf.cast(forward(self._backbone.model.decoder, input_ids=tokens, **source).last_hidden_state, tf.float32)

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
        return tf.transpose(tf.reshape(projected, [*projected.shape[:2], -1, self._backbone.config.d_kv]), [0, 2, 1, 3])


def _attended(queries: tf.Tensor, stretches: Sequence[KeysAndValues], bias: tf.Tensor) -> tf.Tensor:
    """Maps one token's queries to [B, 1, W]. The stretches are read apart, because joining them would copy them."""
    scores = tf.concat([tf.matmul(queries, keys, transpose_b=True) for keys, _ in stretches], axis=-1)
    shares = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + bias), queries.dtype)
    parts = tf.split(shares, [keys.shape[2] for keys, _ in stretches], axis=-1)
    mixed = tf.add_n([part @ values for part, (_, values) in zip(parts, stretches, strict=True)])
    return tf.reshape(mixed, [queries.shape[0], 1, -1])


def _padding_bias(keys: tf.Tensor) -> tf.Tensor:
    return tf.where(keys == PADDING, -1e30, 0.0)[:, None, None]


def _present(tokens: tf.Tensor) -> tf.Tensor:
    return tf.cast(tokens != PADDING, tf.int32)
