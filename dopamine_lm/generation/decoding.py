"""Writes completions in batches: each token from the model's top k, tilted by beta times its Q-value."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.agents.compiled import Compiled
from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.language_model import LanguageModel, Prefix, PrefixLayout
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.texts import PADDING, bucket
from dopamine_lm.seeding import derive_seed

_SHORTEST_PROMPT = 8


@configurable()
class Decoding:
    """How completions are sampled, in training and afterwards.

    Args:
        top_k: how many of the model's likeliest tokens are the actions.
        temperature: of the model's own probabilities.
        beta: a token's probability is the model's times exp(beta * Q). 0 is the untuned model.
        stop_strings: the first of these ends a completion, and is no part of it.
    """

    def __init__(
        self,
        max_new_tokens: PositiveCount = 20,
        top_k: PositiveCount = 40,
        temperature: Positive = 1.0,
        beta: float = 10.0,
        stop_strings: Sequence[str] = (),
    ) -> None:
        if "" in stop_strings:
            raise UserError("Decoding.stop_strings holds an empty string, which would end every completion at once.")
        self.layout = PrefixLayout(max_new_tokens, top_k)
        self.temperature, self.beta, self.stop_strings = temperature, beta, stop_strings


@dataclasses.dataclass
class Completion:
    text: str = ""
    tokens: list[int] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)  # each token's place among its candidates
    prefixes: list[Prefix] = dataclasses.field(default_factory=list)  # the state before each token
    kl: float = 0.0  # to the untuned model under the same sampling settings, summed over the tokens
    log_likelihood: float = 0.0  # under the untuned model, over its whole vocabulary
    truncated: bool = False  # whether the prompt lost its beginning


class Sampler:
    def __init__(
        self, model: LanguageModel, network: QNetwork, decoding: Decoding, batch_size: int, jit_compile: bool
    ) -> None:
        self.model, self.decoding, self.batch_size = model, decoding, batch_size
        # With trainable layers, the Q-network's own copy of the model reads along.
        self._decoders = [model.decoder] if model.frozen else [model.decoder, network.encoder.decoder]
        compiled = functools.partial(tf.function, jit_compile=jit_compile, autograph=False)
        # A pair for each length, because TensorFlow warns of a function that it traces often.
        self._compiled_for = functools.cache(lambda length: (compiled(self._begin), compiled(self._step)))
        self._q_values = Compiled(lambda vectors: [network.head(vectors).q_values], jit_compile)

    def complete(
        self,
        prompts: Sequence[str],
        seed: int,
        beta: float | None = None,
        keep_prefixes: bool = False,
        before_step: Callable[[], None] = lambda: None,
    ) -> list[Completion]:
        """A prompt's noise and the shape of its batch depend on it alone, so its neighbours cannot change it."""
        tokenized = [self.model.tokenize(prompt) for prompt in prompts]
        completions = [Completion(truncated=truncated) for _, truncated in tokenized]
        by_length, times_seen = collections.defaultdict(list), collections.Counter[str]()
        for prompt, (tokens, _), completion in zip(prompts, tokenized, completions, strict=True):
            noise_seed = [derive_seed(seed, ascii(prompt), part) for part in range(2)] + [times_seen[prompt]]
            by_length[padded_length(tokens)].append((tokens, noise_seed, completion))
            times_seen[prompt] += 1
        beta = self.decoding.beta if beta is None else beta
        for length, jobs in by_length.items():
            for start in range(0, len(jobs), self.batch_size):
                self._fill(length, jobs[start : start + self.batch_size], beta, keep_prefixes, before_step)
        return completions

    def _fill(
        self,
        length: int,
        jobs: list[tuple[np.ndarray, list[int], Completion]],
        beta: float,
        keep_prefixes: bool,
        before_step: Callable[[], None],
    ) -> None:
        layout, (begin, step) = self.decoding.layout, self._compiled_for(length)
        prompts = np.stack([padded_left(jobs[row % len(jobs)][0], length) for row in range(self.batch_size)])
        noise = np.zeros((self.batch_size, layout.new_tokens, layout.top_k))
        for row, (_, noise_seed, _) in enumerate(jobs):
            noise[row] = np.random.default_rng(noise_seed).gumbel(size=noise.shape[1:])
        written = np.full((self.batch_size, layout.new_tokens), PADDING, np.int32)
        unfinished = {row: completion for row, (*_, completion) in enumerate(jobs)}
        (tokens, caches), total = begin(prompts), 0.0
        for index in range(layout.new_tokens):
            before_step()
            outputs, caches = step(tokens, caches)
            states, candidates, log_probabilities = (output.numpy() for output in outputs)
            total = total + states
            log_prior = _log_softmax(log_probabilities / self.decoding.temperature)
            prefixes = Prefix(written.copy(), candidates, log_prior, np.hstack([states, total / (index + 1)]))
            log_policy = self._log_policy(prefixes, beta)
            actions = np.argmax(log_policy + noise[:, index], axis=1)
            written[:, index] = candidates[np.arange(self.batch_size), actions]
            tokens = tf.constant(written[:, index])
            for row, completion in list(unfinished.items()):
                completion.actions.append(int(actions[row]))
                completion.kl += float(np.exp(log_policy[row]) @ (log_policy[row] - log_prior[row]))
                completion.log_likelihood += float(log_probabilities[row, actions[row]])
                if keep_prefixes:
                    completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
                if self._is_ended_by(completion, int(written[row, index])):
                    del unfinished[row]
            if not unfinished:
                return

    def _log_policy(self, prefixes: Prefix, beta: float) -> np.ndarray:
        if not np.isfinite(prefixes.log_prior).all():
            raise UserError("The model gave NaN or infinity. Check its weights, and TransformerEncoder.dtype_policy.")
        if beta == 0:
            return np.asarray(prefixes.log_prior)
        (q_values,) = self._q_values(self.decoding.layout.pack(prefixes))
        return _log_softmax(prefixes.log_prior + beta * q_values.astype(np.float64))

    def _is_ended_by(self, completion: Completion, token: int) -> bool:
        backbone = self.model.backbone
        completion.tokens.append(token)
        text = backbone.detokenize(completion.tokens)
        stops = [text.index(stop) for stop in self.decoding.stop_strings if stop in text]
        completion.text = text[: min(stops, default=None)]
        return bool(stops) or token == backbone.end_token

    def _begin(self, prompts: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        begun = [decoder.begin(prompts, self.decoding.layout.new_tokens) for decoder in self._decoders]
        return begun[0][0], [cache for _, cache in begun]

    def _step(self, tokens: tf.Tensor, caches: list[Any]) -> tuple[list[tf.Tensor], list[Any]]:
        stepped = [decoder.step(tokens, cache) for decoder, cache in zip(self._decoders, caches, strict=True)]
        logits = self.model.decoder.logits(stepped[0][0])
        top = tf.math.top_k(logits, self.decoding.layout.top_k)
        log_probabilities = top.values - tf.reduce_logsumexp(logits, axis=1, keepdims=True)
        return [stepped[-1][0], top.indices, log_probabilities], [cache for _, cache in stepped]


def padded_length(tokens: np.ndarray) -> int:
    return bucket(len(tokens), _SHORTEST_PROMPT)  # padding takes no position, so this may pass the model's limit


def padded_left(tokens: np.ndarray, length: int) -> np.ndarray:
    return np.pad(tokens, (length - len(tokens), 0), constant_values=PADDING)


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
