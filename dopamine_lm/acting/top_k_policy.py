"""Writes with a frozen model: each token from its top k, tilted by beta times the token's Q-value."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.acting.decoding import (
    Completion,
    Decoding,
    Request,
    batches,
    padded_length,
    padded_prompts,
    require_finite_logits,
)
from dopamine_lm.errors import UserError
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel, Prefix
from dopamine_lm.networks.distributions import require_finite
from dopamine_lm.networks.implicit import ImplicitHead, policy_terms
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.padding import PADDING


class TopKPolicy:
    def __init__(self, model: LanguageModel, network: QNetwork, decoding: Decoding, jit_compile: bool) -> None:
        self.model, self.network, self.decoding = model, network, decoding
        self.endings = Endings(model.tokenizer, decoding.stop_strings)
        # With trainable layers, the Q-network's own copy of the model also reads each token.
        self._decoders = [model.decoder] if model.frozen else [model.decoder, network.encoder.decoder]
        compiled = functools.partial(tf.function, jit_compile=jit_compile, autograph=False)
        # New partials for each shape, because TensorFlow warns when it traces one function's code often.
        self._compiled_for = functools.cache(
            lambda *shape: [compiled(functools.partial(function)) for function in (self._begin, self._step)]
        )
        self._policy_terms = Compiled(lambda prefixes: list(policy_terms(network.head(prefixes))), jit_compile)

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
        written, unfinished = self._blank_rows(rows), dict(enumerate(batch))
        steps = itertools.islice(self._prefixes(batch, written, request.temperature), request.max_new_tokens)
        for index, (prefixes, log_probabilities) in enumerate(steps):
            request.before_step()
            log_policy = self._log_policy(prefixes, request.beta or 0.0)
            actions = np.argmax(log_policy + noise[:, index], axis=1)
            written[:, index] = prefixes.candidates[np.arange(rows), actions]
            for row, completion in list(unfinished.items()):
                completion.actions.append(int(actions[row]))
                completion.kl += float(np.exp(log_policy[row]) @ (log_policy[row] - prefixes.log_prior[row]))
                completion.log_likelihood += float(log_probabilities[row, actions[row]])
                if request.keeps_prefixes:
                    completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
                completion.tokens.append(int(written[row, index]))
                completion.text, has_ended = self.endings.read(completion.tokens)
                if has_ended:
                    del unfinished[row]
            if not unfinished:
                return

    def follow(
        self, prompts: Sequence[np.ndarray], logged: Sequence[list[int]], force_candidate: bool, batch_size: int
    ) -> list[Completion]:
        """Feeds logged tokens to the model, and returns the states and actions that would have written them.

        Args:
            force_candidate: whether a token outside the top k replaces the last candidate. If not, its action is -1.
        """
        completions = [Completion(prompt, tokens=tokens) for prompt, tokens in zip(prompts, logged, strict=True)]
        for batch in batches(completions, batch_size):
            own = [completions[index] for index in batch]
            written = self._blank_rows(batch_size)
            for row, completion in zip(written, own, strict=False):
                row[: len(completion.tokens)] = completion.tokens
            longest = max(len(each.tokens) for each in own)
            steps = itertools.islice(self._prefixes(own, written, self.decoding.temperature, force_candidate), longest)
            for index, (prefixes, _) in enumerate(steps):
                for row, completion in enumerate(own):
                    if index < len(completion.tokens):
                        places = np.flatnonzero(prefixes.candidates[row] == written[row, index])
                        completion.actions.append(int(places[0]) if len(places) else -1)
                        completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
        return completions

    def _blank_rows(self, rows: int) -> np.ndarray:
        return np.full((rows, self.decoding.max_new_tokens), PADDING, np.int32)

    def _prefixes(
        self, batch: list[Completion], written: np.ndarray, temperature: float, force_candidate: bool = False
    ) -> Iterator[tuple[Prefix, np.ndarray]]:
        """Yields the states before each column of `written`, and the candidates' log-probabilities among all tokens.

        The caller fills each column before it goes on. With `force_candidate`, a filled column is always a candidate.
        """
        length = padded_length(len(batch[0].prompt))
        (begin, step), columns = self._compiled_for(len(written), length), np.arange(written.shape[1])
        prompts = padded_prompts(batch, len(written), length)
        (tokens, caches), total = begin(prompts), 0.0
        for index in columns.tolist():
            outputs, caches = step(tokens, tf.constant(np.where(force_candidate, written[:, index], PADDING)), caches)
            states, candidates, log_probabilities = (output.numpy() for output in outputs)
            require_finite_logits(log_probabilities)
            total = total + states
            log_prior = _log_softmax(log_probabilities / (temperature or 1.0))
            so_far, context = np.where(columns < index, written, PADDING), np.hstack([states, total / (index + 1)])
            yield Prefix(so_far, candidates, log_prior, context), log_probabilities
            tokens = tf.constant(np.maximum(written[:, index], 0))

    def _log_policy(self, prefixes: Prefix, beta: float) -> np.ndarray:
        if beta == 0 and not isinstance(self.network.head, ImplicitHead):
            return np.asarray(prefixes.log_prior)
        clone, q_values = self._policy_terms(prefixes)
        scores = prefixes.log_prior + clone + beta * q_values.astype(np.float64)
        require_finite(scores)
        return _log_softmax(scores)

    def _begin(self, prompts: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        begun = [decoder.begin(prompts, self.decoding.max_new_tokens) for decoder in self._decoders]
        return begun[0][0], [cache for _, cache in begun]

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


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
