"""Writes with a frozen model: each token from its top k, tilted by beta times the token's Q-value.

B is the batch size, T the limit of new tokens, and K the number of candidates.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.core.policy import require_finite
from dopamine_lm.errors import UserError
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.offline.implicit import policy_terms
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.decoding import Completion, Decoding, Request
from dopamine_lm.writing.generator import (
    Begun,
    Carry,
    Generator,
    Records,
    batches,
    padded_length,
    padded_prompts,
    require_finite_logits,
)
from dopamine_lm.writing.task import WritingNetwork
from dopamine_lm.writing.top_k.network import Prefix

# Of a token's records: the token, its place among the candidates, the KL, its log-likelihood, and then a Prefix.
_RECORD_DTYPES = [tf.int32, tf.int32, tf.float64, tf.float32, tf.int32, tf.int32, tf.float32, tf.float32]


class TopKGenerator(Generator):
    """It can also follow logged tokens, to find the states and actions that would have written them."""

    def __init__(self, model: LanguageModel, network: WritingNetwork, decoding: Decoding, jit_compile: bool) -> None:
        super().__init__(Endings(model.tokenizer, decoding.stop_strings))
        self._model = model
        self._network = network
        self._decoding = decoding
        self._jit_compile = jit_compile
        self._decoders = [model.decoder]
        if not network.encoder.frozen:  # the Q-network's own copy of the model also reads each token
            self._decoders.append(network.encoder.decoder)
        self._compiled_for = functools.cache(self._compile)

    @reporting_exhaustion(LESS_TEXT)
    def follow(self, completions: Sequence[Completion], batch_size: int, trains: bool) -> None:
        """Feeds each completion's `logged` tokens to the model.

        A token outside the top k replaces the last candidate in data that `trains`, and otherwise has the action -1.
        """
        for indices, rows in batches(self._model, completions, batch_size):
            request = dataclasses.replace(Request.of(self._decoding, rows), beta=0.0, for_replay=trains)
            self.write([completions[index] for index in indices], (), request)

    def _begin(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> Begun:
        rows = request.batch_size
        limit = self._decoding.max_new_tokens
        if request.max_new_tokens > limit:
            raise UserError(
                f"max_new_tokens is {request.max_new_tokens}, and this run's head reads {limit} tokens at most. "
                "A run of generation/lora.gin has no such limit."
            )
        logged = np.full((rows, limit), PADDING, np.int32)
        for row, completion in enumerate(batch):
            logged[row, : len(completion.logged or ())] = completion.logged or ()
        noise = np.zeros((rows, limit, self._decoding.top_k or 0))
        if request.temperature:
            for row, rng in enumerate(rngs):
                noise[row] = rng.gumbel(size=noise.shape[1:])
        settings = [request.temperature, self._network.tilt(request.beta), request.for_replay]
        length = padded_length(len(batch[0].prompt))
        read_prompts, loop = self._compiled_for(rows, length)
        loop = functools.partial(loop, tf.constant(logged), tf.constant(noise), tf.constant(settings, tf.float64))
        return Begun(rows, loop, read_prompts(padded_prompts(batch, rows, length)))

    def _keep(self, completion: Completion, records: Sequence[np.ndarray], request: Request) -> None:
        _, action, kl, log_likelihood, *fields = records
        prefix = Prefix(*fields)
        require_finite_logits(log_likelihood)
        if completion.logged is None:
            require_finite(kl)
            completion.actions.append(int(action))
            completion.kl += float(kl)
            completion.log_likelihood += float(log_likelihood)
        else:
            places = np.flatnonzero(prefix.candidates == completion.logged[len(completion.tokens)])
            completion.actions.append(int(places[0]) if len(places) else -1)
        if request.for_replay or completion.logged is not None:
            completion.prefixes.append(prefix._asdict())

    def _compile(self, rows: int, length: int) -> list[Any]:
        """Makes new partials for each shape, because TensorFlow warns when it traces one function's code often."""
        functions = [functools.partial(self._read_prompts), functools.partial(self._loop)]
        return [tf.function(function, jit_compile=self._jit_compile, autograph=False) for function in functions]

    def _read_prompts(self, prompts: tf.Tensor) -> Carry:
        rows = prompts.shape[0]
        limit = self._decoding.max_new_tokens
        tokens, caches = zip(*(decoder.begin(prompts, limit) for decoder in self._decoders), strict=True)
        total = tf.zeros([rows, self._model.backbone.width])  # of the states so far
        return tokens[0], tf.fill([rows, limit], PADDING), total, list(caches)

    def _loop(self, logged: tf.Tensor, noise: tf.Tensor, settings: tf.Tensor, *progress: Any) -> Any:
        """A token is sampled by the [B, T, K] Gumbel `noise`, unless it is `logged`, [B, T]."""
        temperature, beta, force_candidate = tf.unstack(settings)

        def step(index: tf.Tensor, carry: Carry) -> tuple[Records, Carry]:
            tokens, written, total, caches = carry
            given = tf.gather(logged, index, axis=1)
            forced = tf.where(force_candidate > 0, given, PADDING)
            (states, candidates, log_probabilities), caches = self._step(tokens, forced, caches)
            total += states
            divisor = tf.cast(tf.where(temperature > 0, temperature, 1), tf.float32)
            log_prior = tf.nn.log_softmax(log_probabilities / divisor)
            context = tf.concat([states, total / tf.cast(index + 1, tf.float32)], 1)
            prefix = Prefix(written, candidates, log_prior, context)
            clone, q_values = (tf.cast(each, tf.float64) for each in policy_terms(self._network.head(prefix)))
            prior = tf.nn.log_softmax(tf.cast(log_prior, tf.float64))
            log_policy = tf.nn.log_softmax(tf.cast(log_prior, tf.float64) + clone + beta * q_values)
            actions = tf.argmax(log_policy + tf.gather(noise, index, axis=1), axis=1, output_type=tf.int32)
            tokens = tf.where(given != PADDING, given, tf.gather(candidates, actions, batch_dims=1))
            kl = tf.reduce_sum(tf.exp(log_policy) * (log_policy - prior), axis=1)
            written = tf.where(tf.range(written.shape[1]) == index, tokens[:, None], written)
            records = [tokens, actions, kl, tf.gather(log_probabilities, actions, batch_dims=1), *prefix]
            return records, (tokens, written, total, caches)

        return self.token_loop(step, _RECORD_DTYPES, *progress)

    def _step(self, tokens: tf.Tensor, logged: tf.Tensor, caches: list[Any]) -> tuple[list[tf.Tensor], list[Any]]:
        stepped = [decoder.step(tokens, cache) for decoder, cache in zip(self._decoders, caches, strict=True)]
        logits = self._model.decoder.logits(stepped[0][0])
        top = tf.math.top_k(logits, self._decoding.top_k)
        is_outside = (logged != PADDING) & tf.reduce_all(top.indices != logged[:, None], axis=1)
        is_replaced = is_outside[:, None] & (tf.range(top.indices.shape[1]) == top.indices.shape[1] - 1)
        candidates = tf.where(is_replaced, logged[:, None], top.indices)
        # XLA sorts the whole vocabulary unless both of top_k's outputs are used whole.
        scores = tf.where(is_replaced, tf.gather(logits, tf.maximum(logged, 0)[:, None], batch_dims=1), top.values)
        log_probabilities = scores - tf.reduce_logsumexp(logits, axis=1, keepdims=True)
        return [stepped[-1][0], candidates, log_probabilities], [cache for _, cache in stepped]
