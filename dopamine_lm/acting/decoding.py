"""Writes completions in batches: each token from the model's top k, tilted by beta times its Q-value."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel, Prefix
from dopamine_lm.networks.distributions import require_finite
from dopamine_lm.networks.implicit import ImplicitHead, policy_terms
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.padding import PADDING, bucket
from dopamine_lm.utils.seeding import derive_seed

_SHORTEST_PROMPT = 8


@configurable()
@dataclasses.dataclass
class Decoding:
    """How completions are sampled, in training and afterwards.

    Args:
        top_k: how many of the model's likeliest tokens are the actions.
        temperature: divides the model's own logits.
        beta: a token's probability is the model's times exp(beta * Q). 0 is the untuned model, or ILQL's clone.
        stop_strings: the first of these ends a completion, and is no part of it.
    """

    max_new_tokens: PositiveCount = 20
    top_k: PositiveCount = 40
    temperature: Positive = 1.0
    beta: float = 10.0
    stop_strings: Sequence[str] = ()

    def __post_init__(self) -> None:
        if "" in self.stop_strings:
            raise UserError("Decoding.stop_strings holds an empty string, which would end every completion at once.")


@dataclasses.dataclass
class Completion:
    prompt: np.ndarray  # token ids
    truncated: bool = False  # whether the prompt lost its beginning
    text: str = ""
    separator: str = ""  # the space, if any, that joins the prompt to the text
    tokens: list[int] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)  # each token's place among its candidates
    prefixes: list[Prefix] = dataclasses.field(default_factory=list)  # the state before each token
    kl: float = 0.0  # the KL to the untuned model with the same sampling settings, summed over the tokens
    log_likelihood: float = 0.0  # under the untuned model, over its whole vocabulary


class TokenSampler:
    """The policy of a run that writes text. Training, evaluation, saved models and `collect` all sample here."""

    def __init__(
        self, model: LanguageModel, network: QNetwork, decoding: Decoding, batch_size: int, jit_compile: bool
    ) -> None:
        self.model, self.network, self.decoding, self.batch_size = model, network, decoding, batch_size
        self.endings = Endings(model.tokenizer, decoding.stop_strings)
        # With trainable layers, the Q-network's own copy of the model also reads each token.
        self._decoders = [model.decoder] if model.frozen else [model.decoder, network.encoder.decoder]
        compiled = functools.partial(tf.function, jit_compile=jit_compile, autograph=False)
        # New partials for each length, because TensorFlow warns when it traces one function's code often.
        self._compiled_for = functools.cache(
            lambda length: [compiled(functools.partial(function)) for function in (self._begin, self._step)]
        )
        self._policy_terms = Compiled(lambda prefixes: list(policy_terms(network.head(prefixes))), jit_compile)

    def complete(
        self,
        prompts: Sequence[str],
        seed: int,
        beta: float | None = None,
        keep_prefixes: bool = False,
        before_step: Callable[[], None] = lambda: None,
    ) -> list[Completion]:
        """Samples a completion for each prompt. Its noise and its batch's shape depend on that prompt alone."""
        times_seen = collections.Counter[str]()
        completions = [Completion(*self.model.tokenize(prompt)) for prompt in prompts]
        noise_seeds = []
        for prompt in prompts:
            noise_seeds.append([derive_seed(seed, ascii(prompt), part) for part in range(2)] + [times_seen[prompt]])
            times_seen[prompt] += 1
        for batch in self._batches(completions):
            noise = np.zeros((self.batch_size, self.decoding.max_new_tokens, self.decoding.top_k))
            for row, index in enumerate(batch):
                noise[row] = np.random.default_rng(noise_seeds[index]).gumbel(size=noise.shape[1:])
            tilt = self.decoding.beta if beta is None else beta
            self._sample([completions[index] for index in batch], noise, tilt, keep_prefixes, before_step)
        for prompt, completion in zip(prompts, completions, strict=True):
            if prompt[-1:].strip() and completion.text[:1].strip():
                completion.separator = self.model.separator(completion.prompt, completion.tokens)
        return completions

    def follow(
        self, prompts: Sequence[np.ndarray], logged: Sequence[list[int]], force_candidate: bool
    ) -> list[Completion]:
        """Feeds logged tokens to the model, and returns the states and actions that would have written them.

        Args:
            force_candidate: whether a token outside the top k replaces the last candidate. If not, its action is -1.
        """
        completions = [Completion(prompt, tokens=tokens) for prompt, tokens in zip(prompts, logged, strict=True)]
        for batch in self._batches(completions):
            own = [completions[index] for index in batch]
            written = self._blank_rows()
            for row, completion in zip(written, own, strict=False):
                row[: len(completion.tokens)] = completion.tokens
            longest = max(len(each.tokens) for each in own)
            steps = itertools.islice(self._prefixes(own, written, force_candidate), longest)
            for index, (prefixes, _) in enumerate(steps):
                for row, completion in enumerate(own):
                    if index < len(completion.tokens):
                        places = np.flatnonzero(prefixes.candidates[row] == written[row, index])
                        completion.actions.append(int(places[0]) if len(places) else -1)
                        completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
        return completions

    def _batches(self, completions: Sequence[Completion]) -> Iterator[list[int]]:
        by_length = collections.defaultdict(list)
        for index, completion in enumerate(completions):
            by_length[padded_length(len(completion.prompt))].append(index)
        for alike in by_length.values():
            yield from (alike[start : start + self.batch_size] for start in range(0, len(alike), self.batch_size))

    def _blank_rows(self) -> np.ndarray:
        return np.full((self.batch_size, self.decoding.max_new_tokens), PADDING, np.int32)

    def _sample(
        self, batch: list[Completion], noise: np.ndarray, beta: float, keeps: bool, before_step: Callable[[], None]
    ) -> None:
        written, unfinished = self._blank_rows(), dict(enumerate(batch))
        for index, (prefixes, log_probabilities) in enumerate(self._prefixes(batch, written)):
            before_step()
            log_policy = self._log_policy(prefixes, beta)
            actions = np.argmax(log_policy + noise[:, index], axis=1)
            written[:, index] = prefixes.candidates[np.arange(self.batch_size), actions]
            for row, completion in list(unfinished.items()):
                completion.actions.append(int(actions[row]))
                completion.kl += float(np.exp(log_policy[row]) @ (log_policy[row] - prefixes.log_prior[row]))
                completion.log_likelihood += float(log_probabilities[row, actions[row]])
                if keeps:
                    completion.prefixes.append(Prefix(*(part[row] for part in prefixes)))
                completion.tokens.append(int(written[row, index]))
                completion.text, has_ended = self.endings.read(completion.tokens)
                if has_ended:
                    del unfinished[row]
            if not unfinished:
                return

    def _prefixes(
        self, batch: list[Completion], written: np.ndarray, force_candidate: bool = False
    ) -> Iterator[tuple[Prefix, np.ndarray]]:
        """Yields the states before each column of `written`, and the candidates' log-probabilities among all tokens.

        The caller fills each column before it goes on. With `force_candidate`, a filled column is always a candidate.
        """
        length = padded_length(len(batch[0].prompt))
        (begin, step), columns = self._compiled_for(length), np.arange(written.shape[1])
        prompts = np.stack([padded_left(batch[row % len(batch)].prompt, length) for row in range(self.batch_size)])
        (tokens, caches), total = begin(prompts), 0.0
        for index in columns.tolist():
            outputs, caches = step(tokens, tf.constant(np.where(force_candidate, written[:, index], PADDING)), caches)
            states, candidates, log_probabilities = (output.numpy() for output in outputs)
            if not np.isfinite(log_probabilities).all():
                raise UserError(
                    "The model gave NaN or infinity. Check its weights, and TransformerEncoder.dtype_policy."
                )
            total = total + states
            log_prior = _log_softmax(log_probabilities / self.decoding.temperature)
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


def padded_length(length: int) -> int:
    return bucket(length, _SHORTEST_PROMPT)  # padding takes no position, so this may exceed the model's limit


def padded_left(tokens: np.ndarray, length: int) -> np.ndarray:
    return np.pad(tokens, (length - len(tokens), 0), constant_values=PADDING)


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
