"""The settings of sampling, a completion, and what the two ways to write one share."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import NonNegative, PositiveCount
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.chats import Prompt, as_key
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.lm.language_model import LanguageModel, Prefix
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING, bucket
from dopamine_lm.utils.seeding import derive_seed

_SHORTEST_PROMPT = 8


@configurable()
@dataclasses.dataclass
class Decoding:
    """How completions are sampled, in training and afterwards.

    Args:
        top_k: how many of the model's likeliest tokens are the actions. None, with Lora, is the whole vocabulary.
        temperature: divides the model's own logits. 0 takes the tuned policy's likeliest token.
        beta: a token's probability is the model's times exp(beta * Q). 0 is the untuned model, or ILQL's clone.
            'auto' is 10 for each reward unit, or 16 with twin Q-values. With Lora alone, 'auto' and None are the
            adapted model as it is.
        stop_strings: the first of these ends a completion, and is no part of it.
    """

    max_new_tokens: PositiveCount = 20
    top_k: PositiveCount | None = 40
    temperature: NonNegative = 1.0
    beta: float | Auto | None = "auto"
    stop_strings: Sequence[str] = ()

    def __post_init__(self) -> None:
        if "" in self.stop_strings:
            raise UserError("Decoding.stop_strings holds an empty string, which would end every completion at once.")


@dataclasses.dataclass(frozen=True)
class Request:
    """The settings of one call of a sampler."""

    max_new_tokens: int
    temperature: float
    beta: float | Auto | None
    batch_size: int
    measures: bool = True  # whether the completions need their KL and log-likelihood
    keeps_prefixes: bool = False  # for replay. The prompts must then fit in an update.
    before_step: Callable[[], None] = lambda: None


@dataclasses.dataclass
class Completion:
    prompt: np.ndarray  # token ids
    truncated: bool = False  # whether the prompt was cut to fit
    text: str = ""
    separator: str = ""  # the space, if any, that joins the prompt to the text
    tokens: list[int] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)  # each token's place among its top-k candidates
    prefixes: list[Prefix] = dataclasses.field(default_factory=list)  # the state before each token
    kl: float = 0.0  # the KL to the untuned model, summed over the tokens
    log_likelihood: float = 0.0  # under the untuned model, over its whole vocabulary


class TokenPolicy(Protocol):
    model: LanguageModel
    network: QNetwork
    decoding: Decoding

    def write(self, batch: list[Completion], rngs: list[np.random.Generator], request: Request) -> None:
        """Writes the completions of prompts that have one padded length."""


class Sampler:
    """The policy of a run that writes text. Training, evaluation, saved models and `collect` all sample here."""

    def __init__(self, policy: TokenPolicy, batch_size: int) -> None:
        self.policy, self.batch_size = policy, batch_size
        self.model, self.network, decoding = policy.model, policy.network, policy.decoding
        self._request = Request(decoding.max_new_tokens, decoding.temperature, decoding.beta, batch_size)

    def complete(self, prompts: Sequence[Prompt], seed: int, **changes: object) -> list[Completion]:
        """Samples a completion for each prompt, with noise that depends on that prompt alone.

        Args:
            changes: fields of `Request`. Those that are None keep the run's settings.
        """
        given: dict = {name: value for name, value in changes.items() if value is not None}
        request, times_seen, seeds = dataclasses.replace(self._request, **given), collections.Counter[str](), []
        completions = self._begun(prompts, request)
        for key in map(as_key, prompts):
            seeds.append([derive_seed(seed, ascii(key), part) for part in range(2)] + [times_seen[key]])
            times_seen[key] += 1
        for batch, rows in batches(self.model, completions, request.batch_size):
            rngs = [np.random.default_rng(seeds[index]) for index in batch]
            own = [completions[index] for index in batch]
            with reporting_exhaustion(LESS_TEXT):
                self.policy.write(own, rngs, dataclasses.replace(request, batch_size=rows))
        for prompt, completion in zip(prompts, completions, strict=True):
            if isinstance(prompt, str) and prompt[-1:].strip() and completion.text[:1].strip():
                completion.separator = self.model.separator(completion.prompt, completion.tokens)
        return completions

    def _begun(self, prompts: Sequence[Prompt], request: Request) -> list[Completion]:
        model = self.model
        limit = model.limit if request.keeps_prefixes else model.backbone.limit
        room = model.room_for_prompt(limit, request.max_new_tokens)
        completions = [Completion(*model.tokenize(prompt, room)) for prompt in prompts]
        # The training prompts are counted where they are drawn.
        if not request.keeps_prefixes and any(completion.truncated for completion in completions):
            warn(model.cut_message("Long prompts", limit, room))
        return completions


def batches(model: LanguageModel, completions: Sequence[Completion], size: int) -> Iterator[tuple[list[int], int]]:
    """Yields the indices of prompts of one padded length, and their batch's rows: `size`, if the memory allows."""
    by_length = collections.defaultdict(list)
    for index, completion in enumerate(completions):
        by_length[padded_length(len(completion.prompt))].append(index)
    for length, alike in by_length.items():
        rows = model.rows_at_once(length, size)
        for start in range(0, len(alike), rows):
            yield alike[start : start + rows], rows


def padded_length(length: int) -> int:
    return bucket(length, _SHORTEST_PROMPT)  # padding takes no position, so this may exceed the model's limit


def padded_left(tokens: np.ndarray, length: int) -> np.ndarray:
    return np.pad(tokens, (length - len(tokens), 0), constant_values=PADDING)


def padded_prompts(batch: Sequence[Completion], rows: int, length: int) -> np.ndarray:
    """Fills the rows past the batch's end with its prompts again."""
    return np.stack([padded_left(batch[row % len(batch)].prompt, length) for row in range(rows)])


def require_finite_logits(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise UserError("The model gave NaN or infinity. Check its weights, and TransformerEncoder.dtype_policy.")
