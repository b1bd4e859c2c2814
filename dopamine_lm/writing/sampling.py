"""Completes prompts: for training, for evaluation, and for the user of a tuned model."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.errors import warn
from dopamine_lm.lm.chats import Prompt, as_key
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.utils.compiled import reporting_exhaustion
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
