"""Runs a language model token by token. B is the batch size, P and T the prompt and completion lengths, W the width.

The key-value cache has a fixed length, under a mask that hides what was never written. So every step has the same
shapes, and is compiled once. transformers' classes return a longer copy at each step, whose oldest slot we drop.
"""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from dopamine_lm.lm import causal_model
from dopamine_lm.lm.backbone import Backbone
from dopamine_lm.lm.causal_backbone import CausalBackbone
from dopamine_lm.lm.transformers_backbone import forward
from dopamine_lm.utils.padding import PADDING


class Cache(NamedTuple):
    past: Any
    written: tf.Tensor  # [B, window] int32
    source: Any = ()  # an encoder's states and their mask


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

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, causal_model.Cache]:
        _, cache = self._pass(prompts[:, :-1], causal_model.positions_of(prompts[:, :-1]))
        return prompts[:, -1], cache.with_room(new_tokens)

    def step(self, tokens: tf.Tensor, cache: causal_model.Cache) -> tuple[tf.Tensor, causal_model.Cache]:
        states, new = self._pass(tokens[:, None], cache.next_positions(), cache)
        return states[:, 0], cache.written(new)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([prompts, completions], axis=1)
        return self._pass(tokens, causal_model.positions_of(tokens))[0][:, prompts.shape[1] - 1 :]

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return self._backbone.model.logits(states)

    def _pass(self, tokens: tf.Tensor, positions: tf.Tensor, cache: Any = None) -> tuple[tf.Tensor, causal_model.Cache]:
        model = self._backbone.model
        states, cache = model.run(model.embed(tokens, positions), positions, cache)
        return model.final_states(states), cache


class Gpt2:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Cache]:
        past = self._pass(prompts[:, :-1]).past_key_values
        room = [new_tokens - 1, 0]
        written = tf.pad(_present(prompts[:, :-1]), [[0, 0], room])
        return prompts[:, -1], Cache([tf.pad(layer, [[0, 0], [0, 0], [0, 0], room, [0, 0]]) for layer in past], written)

    def step(self, tokens: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        mask = tf.pad(cache.written, [[0, 0], [0, 1]], constant_values=1)
        outputs = forward(
            self._backbone.model.transformer,
            input_ids=tokens[:, None],
            past_key_values=cache.past,
            attention_mask=mask,
            position_ids=tf.reduce_sum(cache.written, axis=1, keepdims=True),
            use_cache=True,
        )
        past = [layer[..., 1:, :] for layer in outputs.past_key_values]
        return tf.cast(outputs.last_hidden_state[:, 0], tf.float32), Cache(past, mask[:, 1:])

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        states = self._pass(tf.concat([prompts, completions], axis=1)).last_hidden_state
        return tf.cast(states[:, prompts.shape[1] - 1 :], tf.float32)

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        return tf.matmul(states, self._backbone.token_embeddings, transpose_b=True)

    def _pass(self, tokens: tf.Tensor) -> Any:
        mask = _present(tokens)
        return forward(
            self._backbone.model.transformer,
            input_ids=tf.maximum(tokens, 0),
            attention_mask=mask,
            position_ids=tf.cumsum(mask, axis=1, exclusive=True),  # GPT-2's default ids would count the padding
            use_cache=True,
        )


class SequenceToSequence:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def begin(self, prompts: tf.Tensor, new_tokens: int) -> tuple[tf.Tensor, Cache]:
        source, first = self._encoded(prompts), self._start_tokens(prompts)
        # One pass computes the cross-attention keys and values. The self-attention ones only give the window its shape.
        layers = self._decoded(first[:, None], source).past_key_values
        past = [(*(tf.repeat(own, new_tokens, axis=2) for own in layer[:2]), *layer[2:]) for layer in layers]
        return first, Cache(past, tf.zeros([prompts.shape[0], new_tokens], tf.int32), source)

    def step(self, tokens: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        mask = tf.pad(cache.written, [[0, 0], [0, 1]], constant_values=1)
        # transformers finds the newest position by looking for the last key whose first number is not 0.
        (keys, *rest), *later = cache.past
        keys = tf.where(keys == 0, tf.constant(1e-30, keys.dtype), keys)
        outputs = self._decoded(
            tokens[:, None], cache.source, attention_mask=mask, past_key_values=[(keys, *rest), *later]
        )
        past = [(layer[0][:, :, 1:], layer[1][:, :, 1:], *layer[2:]) for layer in outputs.past_key_values]
        return tf.cast(outputs.last_hidden_state[:, 0], tf.float32), Cache(past, mask[:, 1:], cache.source)

    def read(self, prompts: tf.Tensor, completions: tf.Tensor) -> tf.Tensor:
        tokens = tf.concat([self._start_tokens(prompts)[:, None], tf.maximum(completions, 0)], axis=1)
        return tf.cast(self._decoded(tokens, self._encoded(prompts)).last_hidden_state, tf.float32)

    def logits(self, states: tf.Tensor) -> tf.Tensor:
        model = self._backbone.model
        if model.config.scale_decoder_outputs:
            states = states * states.shape[-1] ** -0.5
        if model.config.tie_word_embeddings:
            return tf.matmul(states, self._backbone.token_embeddings, transpose_b=True)
        return tf.matmul(states, model.lm_head.kernel)

    def _start_tokens(self, prompts: tf.Tensor) -> tf.Tensor:
        return tf.fill(prompts.shape[:1], self._backbone.model.config.decoder_start_token_id)

    def _encoded(self, prompts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mask = _present(prompts)
        outputs = forward(self._backbone.model.encoder, input_ids=tf.maximum(prompts, 0), attention_mask=mask)
        return outputs.last_hidden_state, mask

    def _decoded(self, tokens: tf.Tensor, source: tuple[tf.Tensor, tf.Tensor], **cached: Any) -> Any:
        return forward(
            self._backbone.model.decoder,
            input_ids=tokens,
            encoder_hidden_states=source[0],
            encoder_attention_mask=source[1],
            use_cache=True,
            **cached,
        )


def _present(tokens: tf.Tensor) -> tf.Tensor:
    return tf.cast(tokens != PADDING, tf.int32)
