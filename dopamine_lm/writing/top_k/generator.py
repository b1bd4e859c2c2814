"""Writes with a frozen model: each token from its top k, tilted by beta times the token's Q-value."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.lm.language_model import LanguageModel, Prefix
from dopamine_lm.networks.distributions import require_finite
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.offline.implicit import policy_terms
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.decoding import (
    Completion,
    Decoding,
    Request,
    batches,
    padded_length,
    padded_prompts,
    require_finite_logits,
)
from dopamine_lm.writing.generator import Writer, token_loop, tokens_per_call


class TopKPolicy:
    def __init__(self, model: LanguageModel, network: QNetwork, decoding: Decoding, jit_compile: bool) -> None:
        self.model, self.network, self.decoding = model, network, decoding
        self.endings = Endings(model.tokenizer, decoding.stop_strings)
        # With trainable layers, the Q-network's own copy of the model also reads each token.
        self._decoders = [model.decoder] if model.frozen else [model.decoder, network.encoder.decoder]
        compiled = functools.partial(tf.function, jit_compile=jit_compile, autograph=False)
        # New partials for each shape, because TensorFlow warns when it traces one function's code often.
        self._compiled_for = functools.cache(
            lambda *shape: [compiled(functools.partial(function)) for function in (self._begin, self._loop)]
        )

    def write(self, batch: list[Completion], rngs: list[np.random.Generator], request: Request) -> None:
        limit, rows = self.decoding.max_new_tokens, request.batch_size
        if request.max_new_tokens > limit:
            raise UserError(
                f"max_new_tokens is {request.max_new_tokens}, and this run's head reads {limit} tokens at most. "
                "A run of generation/lora.gin has no such limit."
            )
        noise = np.zeros((rows, limit, self.decoding.top_k or 0))
        if request.temperature:
            noise[: len(batch)] = [rng.gumbel(size=noise.shape[1:]) for rng in rngs]
        tilt = self.network.tilt(request.beta)
        loop, state = self._start(batch, self._blank_rows(rows), noise, request.temperature, tilt, False)
        for completion, record in Writer(batch, rows, self.endings, request).take_all(loop, state):
            _, action, kl, log_likelihood, *prefix = record
            require_finite_logits(log_likelihood)
            require_finite(kl)
            completion.actions.append(int(action))
            completion.kl += float(kl)
            completion.log_likelihood += float(log_likelihood)
            if request.keeps_prefixes:
                completion.prefixes.append(Prefix(*prefix))

    @reporting_exhaustion(LESS_TEXT)
    def follow(
        self, prompts: Sequence[np.ndarray], logged: Sequence[list[int]], force_candidate: bool, batch_size: int
    ) -> list[Completion]:
        """Feeds logged tokens to the model, and returns the states and actions that would have written them.

        Args:
            force_candidate: whether a token outside the top k replaces the last candidate. If not, its action is -1.
        """
        completions = [Completion(prompt, tokens=tokens) for prompt, tokens in zip(prompts, logged, strict=True)]
        for batch, rows in batches(self.model, completions, batch_size):
            own = [completions[index] for index in batch]
            written = self._blank_rows(rows)
            for row, completion in zip(written, own, strict=False):
                row[: len(completion.tokens)] = completion.tokens
            longest, index = max(len(each.tokens) for each in own), 0
            no_noise = np.zeros((*written.shape, self.decoding.top_k or 0))
            loop, state = self._start(own, written, no_noise, self.decoding.temperature, 0.0, force_candidate)
            while index < longest:
                span = tf.constant([index, min(index + tokens_per_call(self.endings), longest)])
                count, records, state = loop(span, tf.zeros(rows, tf.bool), state)
                for _, _, _, log_likelihoods, *prefixes in zip(
                    *(each.numpy()[: int(count)] for each in records), strict=True
                ):
                    require_finite_logits(log_likelihoods)
                    for row, completion in enumerate(own):
                        if index < len(completion.tokens):
                            completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
                            places = np.flatnonzero(completion.prefixes[-1].candidates == written[row, index])
                            completion.actions.append(int(places[0]) if len(places) else -1)
                    index += 1
        return completions

    def _blank_rows(self, rows: int) -> np.ndarray:
        return np.full((rows, self.decoding.max_new_tokens), PADDING, np.int32)

    def _start(self, batch: list[Completion], logged: np.ndarray, noise: np.ndarray, *settings: Any) -> tuple[Any, Any]:
        """Returns the `token_loop` and its first state. `settings` are the temperature, beta and `force_candidate`."""
        length = padded_length(len(batch[0].prompt))
        begin, loop = self._compiled_for(len(logged), length)
        inputs = (tf.constant(logged), tf.constant(noise), tf.constant(settings, tf.float64))
        return functools.partial(loop, *inputs), begin(padded_prompts(batch, len(logged), length))

    def _begin(self, prompts: tf.Tensor) -> tuple[Any, ...]:
        limit, rows = self.decoding.max_new_tokens, prompts.shape[0]
        begun = [decoder.begin(prompts, limit) for decoder in self._decoders]
        total = tf.zeros([rows, self.model.backbone.width])
        return begun[0][0], tf.fill([rows, limit], PADDING), total, [cache for _, cache in begun]

    def _loop(self, logged: tf.Tensor, noise: tf.Tensor, settings: tf.Tensor, *progress: Any) -> Any:
        """A token is sampled, unless it is `logged`, [B, T]."""
        temperature, beta, force_candidate = tf.unstack(settings)

        def step(index: tf.Tensor, state: tuple[Any, ...]) -> tuple[list[tf.Tensor], Any]:
            tokens, written, total, caches = state
            given = tf.gather(logged, index, axis=1)
            forced = tf.where(force_candidate > 0, given, PADDING)
            (states, candidates, log_probabilities), caches = self._step(tokens, forced, caches)
            total += states
            log_prior = tf.nn.log_softmax(
                log_probabilities / tf.cast(tf.where(temperature > 0, temperature, 1), tf.float32)
            )
            prefix = Prefix(
                written, candidates, log_prior, tf.concat([states, total / tf.cast(index + 1, tf.float32)], 1)
            )
            clone, q_values = (tf.cast(each, tf.float64) for each in policy_terms(self.network.head(prefix)))
            prior = tf.nn.log_softmax(tf.cast(log_prior, tf.float64))
            log_policy = tf.nn.log_softmax(tf.cast(log_prior, tf.float64) + clone + beta * q_values)
            actions = tf.argmax(log_policy + tf.gather(noise, index, axis=1), axis=1, output_type=tf.int32)
            tokens = tf.where(given != PADDING, given, tf.gather(candidates, actions, batch_dims=1))
            kl = tf.reduce_sum(tf.exp(log_policy) * (log_policy - prior), axis=1)
            written = tf.where(tf.range(written.shape[1]) == index, tokens[:, None], written)
            records = [tokens, actions, kl, tf.gather(log_probabilities, actions, batch_dims=1), *prefix]
            return records, (tokens, written, total, caches)

        dtypes = [tf.int32, tf.int32, tf.float64, tf.float32, tf.int32, tf.int32, tf.float32, tf.float32]
        return token_loop(step, dtypes, self.endings, *progress)

    def _step(self, tokens: tf.Tensor, logged: tf.Tensor, caches: list[Any]) -> tuple[list[tf.Tensor], list[Any]]:
        stepped = [decoder.step(tokens, cache) for decoder, cache in zip(self._decoders, caches, strict=True)]
        logits = self.model.decoder.logits(stepped[0][0])
        top = tf.math.top_k(logits, self.decoding.top_k)
        is_outside = (logged != PADDING) & tf.reduce_all(top.indices != logged[:, None], axis=1)
        is_replaced = is_outside[:, None] & (tf.range(top.indices.shape[1]) == top.indices.shape[1] - 1)
        candidates = tf.where(is_replaced, logged[:, None], top.indices)
        # XLA sorts the whole vocabulary unless both of top_k's outputs are used whole.
        scores = tf.where(is_replaced, tf.gather(logits, tf.maximum(logged, 0)[:, None], batch_dims=1), top.values)
        log_probabilities = scores - tf.reduce_logsumexp(logits, axis=1, keepdims=True)
        return [stepped[-1][0], candidates, log_probabilities], [cache for _, cache in stepped]
