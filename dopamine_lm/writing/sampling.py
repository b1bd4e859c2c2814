"""Completes prompts: for training, for evaluation, and for the user of a tuned model."""

import collections
import dataclasses
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.config.values import Count, NonNegative, PositiveCount, checked
from dopamine_lm.errors import warn
from dopamine_lm.lm.chats import Prompt, as_key, is_message, read_prompt
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import bucket
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.decoding import Completion, Request
from dopamine_lm.writing.generator import batches
from dopamine_lm.writing.task import WritingTask


class PromptSampler:
    """Tokenizes prompts, groups them into batches of up to `batch_size`, and has a task's generator write."""

    def __init__(self, task: WritingTask, batch_size: int) -> None:
        self.task = task
        self.batch_size = batch_size

    def complete(self, prompts: Sequence[Prompt], seed: int, **changes: Any) -> list[Completion]:
        """Samples a completion for each prompt, with noise that depends on that prompt alone.

        Args:
            changes: fields of `Request`. Those that are None keep the run's settings.
        """
        model = self.task.model
        given = {name: value for name, value in changes.items() if value is not None}
        request = dataclasses.replace(Request.of(self.task.decoding, self.batch_size), **given)
        completions = self._tokenized(prompts, request)
        seeds = _seeds_of(prompts, seed)
        for indices, rows in batches(model, completions, request.batch_size):
            batch = [completions[index] for index in indices]
            rngs = [np.random.default_rng(seeds[index]) for index in indices]
            with reporting_exhaustion(LESS_TEXT):
                self.task.generator.write(batch, rngs, dataclasses.replace(request, batch_size=rows))
        for prompt, completion in zip(prompts, completions, strict=True):
            if isinstance(prompt, str) and prompt[-1:].strip() and completion.text[:1].strip():
                completion.separator = model.separator(completion.prompt, completion.tokens)
        return completions

    def _tokenized(self, prompts: Sequence[Prompt], request: Request) -> list[Completion]:
        model = self.task.model
        limit = model.limit if request.for_replay else model.backbone.limit
        room = model.room_for_prompt(limit, request.max_new_tokens)
        completions = [Completion(*model.tokenize(prompt, room)) for prompt in prompts]
        # The training prompts are counted where they are drawn.
        if not request.for_replay and any(completion.truncated for completion in completions):
            warn(model.cut_message("Long prompts", limit, room))
        return completions


def _seeds_of(prompts: Sequence[Prompt], seed: int) -> list[list[int]]:
    """A prompt's seed follows from its text, and from how often that has come before."""
    times_seen: collections.Counter[str] = collections.Counter()
    seeds = []
    for key in map(as_key, prompts):
        seeds.append([derive_seed(seed, ascii(key), 0), derive_seed(seed, ascii(key), 1), times_seen[key]])
        times_seen[key] += 1
    return seeds


class TunedModel:
    """What `tune` and `load_policy` return for a run on prompts."""

    hides_variables = True  # from a part that holds it: they never change

    def __init__(self, sampler: PromptSampler) -> None:
        self._sampler = sampler

    def generate(
        self,
        prompts: str | Iterable[Any],
        beta: float | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
    ) -> list[str]:
        """Returns a completion for each prompt, without the prompt. What is None is the run's own setting.

        Args:
            prompts: each a string, a list of messages, or a dict whose "prompt" is either. Or one prompt.
            beta: the strength of the tuning, where 0 is the untuned model.
            seed: with one, a prompt's random draws depend on no other prompt. A repeated prompt gets new ones.
            temperature: 0 is greedy.
        """
        given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        given = [given] if given and all(map(is_message, given)) else given
        given = [each.get("prompt", each) if isinstance(each, Mapping) else each for each in given]
        completions = self._sampler.complete(
            [read_prompt("A prompt", each) for each in given],
            secrets.randbits(63) if seed is None else checked("seed", Count, seed),
            beta=checked("beta", float | None, beta),
            temperature=checked("temperature", NonNegative | None, temperature),
            max_new_tokens=checked("max_new_tokens", PositiveCount | None, max_new_tokens),
            batch_size=min(self._sampler.batch_size, bucket(len(given), 1)),
            measures=False,
        )
        return [completion.text for completion in completions]
