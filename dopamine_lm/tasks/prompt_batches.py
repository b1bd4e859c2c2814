"""Draws batches of training prompts that are padded to one length."""

import functools
from collections.abc import Sequence

import numpy as np

from dopamine_lm.errors import warn
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.writing.decoding import padded_length
from dopamine_lm.writing.prompts import Row

_MOST_TOKENIZED_AT_START = 4096
_BATCHES_IN_A_POOL = 8


class PromptBatches:
    """Tokenizes a small set once. For a large one it tokenizes a random pool for each batch, to start quickly."""

    def __init__(self, rows: Sequence[Row], model: LanguageModel) -> None:
        self._rows, self._model = rows, model
        self._lengths: np.ndarray | None = None
        if len(rows) <= _MOST_TOKENIZED_AT_START:
            self._lengths, cut = self._measured(rows)
            self._warn_of_cut(cut, str(cut))

    @functools.cached_property
    def longest(self) -> int:
        """The longest prompt's padded length. Only trainable layers need it, because their states hold the prompt."""
        if self._model.frozen:
            return 0
        most = self._model.backbone.tokenizer.most_tokens([row["prompt"] for row in self._rows])
        return padded_length(min(most, self._model.max_prompt_tokens))

    def draw(self, count: int, rng: np.random.Generator) -> list[Row]:
        """Returns prompts of one padded length. Over many batches, each prompt is as likely as any other."""
        pool, lengths = self._rows, self._lengths
        if lengths is None:
            pool = [pool[index] for index in rng.integers(len(pool), size=_BATCHES_IN_A_POOL * count)]
            lengths, cut = self._measured(pool)
            self._warn_of_cut(cut, "Some")
        alike = np.flatnonzero(lengths == lengths[rng.integers(len(lengths))])
        return [pool[index] for index in rng.choice(alike, count)]

    def _measured(self, rows: Sequence[Row]) -> tuple[np.ndarray, int]:
        """Returns the padded lengths, and how many of the prompts had to be cut."""
        tokenized = [self._model.tokenize(row["prompt"]) for row in rows]
        return np.array([padded_length(len(tokens)) for tokens, _ in tokenized]), sum(cut for _, cut in tokenized)

    def _warn_of_cut(self, count: int, how_many: str) -> None:
        if count:
            warn(self._model.cut_message(f"{how_many} training prompts"))
