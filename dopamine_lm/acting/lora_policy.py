"""Writes with the adapted model itself, over its whole vocabulary. B is the batch size and V the vocabulary's."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.acting.decoding import Completion, Decoding, Request, padded_prompts, require_finite_logits
from dopamine_lm.lm.causal_model import Cache, positions_of
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.lora import Lora
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.utils.padding import bucket, close_bucket


class LoraPolicy:
    """The frozen blocks run once for each token. The adapted ones run again as the reference, where that is needed."""

    def __init__(self, model: LanguageModel, network: QNetwork, decoding: Decoding) -> None:
        self.model, self.network, self.decoding = model, network, decoding
        self.endings = Endings(model.tokenizer, decoding.stop_strings)
        self._lora: Lora = network.encoder
        self._traced = functools.cache(self._trace)

    def write(self, batch: list[Completion], rngs: list[np.random.Generator], request: Request) -> None:
        rows, unfinished = min(request.batch_size, bucket(len(batch), 1)), dict(enumerate(batch))
        prompts = padded_prompts(batch, rows, close_bucket(max(len(each.prompt) for each in batch)))
        uniforms = np.zeros((request.max_new_tokens, rows))
        uniforms[:, : len(batch)] = np.transpose([rng.random(request.max_new_tokens) for rng in rngs])
        strength = 1.0 if request.beta is None else request.beta * self._lora.kl_weight
        begin, step, choose = self._traced(request.measures or strength != 1)
        logits, caches = begin(prompts, close_bucket(request.max_new_tokens))
        for index, uniform in enumerate(uniforms, start=1):
            request.before_step()
            tokens, kl, log_likelihood = (
                each.numpy() for each in choose(logits, uniform, strength, request.temperature)
            )
            require_finite_logits(log_likelihood)
            require_finite_logits(kl)
            for row, completion in list(unfinished.items()):
                completion.kl += float(kl[row])
                completion.log_likelihood += float(log_likelihood[row])
                completion.tokens.append(int(tokens[row]))
                completion.text, has_ended = self.endings.read(completion.tokens)
                if has_ended:
                    del unfinished[row]
            if not unfinished or index == len(uniforms):
                return
            logits, caches = step(tokens, caches)

    def _trace(self, with_reference: bool) -> list[Any]:
        """Traces once for all shapes. Only the shared block is compiled for each."""

        def traced(function: Any, *specs: Any) -> Any:
            return tf.function(function, autograph=False).get_concrete_function(*specs)

        adapters = [self._lora.adapters, *[self._lora.reference] * with_reference]
        tokens, count, number = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32), tf.TensorSpec([])
        begin = traced(functools.partial(self._begin, adapters), tokens, count)
        logits, caches = tf.nest.map_structure(tf.TensorSpec.from_tensor, begin.structured_outputs)
        step = traced(functools.partial(self._step, adapters), tf.TensorSpec([None], tf.int32), caches)
        choose = traced(functools.partial(self._choose), logits, tf.TensorSpec([None], tf.float64), number, number)
        return [begin, step, choose]

    def _begin(self, adapters: list[Any], prompts: tf.Tensor, room: tf.Tensor) -> tuple[list[tf.Tensor], list[Cache]]:
        logits, caches = self._pass(adapters, prompts, positions_of(prompts), [None] * (1 + len(adapters)))
        return logits, [cache.with_room(room) for cache in caches]

    def _step(self, adapters: list[Any], tokens: tf.Tensor, caches: list[Cache]) -> tuple[list[tf.Tensor], list[Cache]]:
        return self._pass(adapters, tokens[:, None], caches[0].next_positions(), caches)

    def _pass(self, adapters: list[Any], tokens: tf.Tensor, positions: tf.Tensor, caches: list[Any]) -> Any:
        """Returns the [B, V] logits under each set of adapters, and the caches: the frozen blocks', then each set's."""
        lora, model = self._lora, self._lora.backbone.model
        frozen, below = lora.run_frozen(tokens, positions, caches[0])
        tops = [lora.run_adapted(frozen, positions, *pair) for pair in zip(adapters, caches[1:], strict=True)]
        newest = tf.concat([states[:, -1] for states, _ in tops], axis=0)  # so that the output layer is read once
        return tf.split(model.logits(newest), len(tops)), [below, *(cache for _, cache in tops)]

    def _choose(self, logits: list[tf.Tensor], uniform: tf.Tensor, strength: tf.Tensor, temperature: tf.Tensor) -> Any:
        """Returns the tokens, the KL to the reference at this temperature, and the reference's log-probabilities."""
        tuned, reference = logits[0], logits[-1]
        scores = reference + strength * (tuned - reference)
        divisor = tf.where(temperature > 0, tf.maximum(temperature, 1e-6), 1.0)
        log_policy = tf.nn.log_softmax(scores / divisor)
        # In float32, the running sum would not register the rarest tokens.
        shares = tf.cast(tf.exp(log_policy), tf.float64)
        if top_k := self.decoding.top_k:
            shares = tf.where(scores >= tf.math.top_k(scores, top_k).values[:, -1:], shares, 0)
        sums = tf.cumsum(shares, axis=1)
        sampled = tf.searchsorted(sums, uniform[:, None] * sums[:, -1:], side="right")[:, 0]
        tokens = tf.where(temperature > 0, sampled, tf.argmax(scores, axis=1, output_type=tf.int32))
        tokens = tf.minimum(tokens, scores.shape[1] - 1)  # NaN sorts past the end, and is reported by the caller
        kl = tf.reduce_sum(tf.exp(log_policy) * (log_policy - tf.nn.log_softmax(reference / divisor)), axis=1)
        return tokens, kl, tf.gather(tf.nn.log_softmax(reference), tokens, batch_dims=1)
