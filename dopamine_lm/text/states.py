"""A text game's state, and batches of them: the task, the recent steps and the offered actions, each encoded apart."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.text.cache import EncodedText, TextGroup, batch_features
from dopamine_lm.utils.padding import PADDING, bucket

_FEWEST_ACTIONS, _FEWEST_TASK_PIECES = 16, 4
_SHARED_FROM_ACTIONS = 256  # below this, sharing an offer saves less than the compilation that it costs
# Padding a table saves compilations. A spare embedding is cheap, but a spare row of tokens costs a forward pass.
_FEWEST_EMBEDDINGS, _FEWEST_TOKEN_ROWS = 64, 8


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class TextState:
    task: TextGroup
    observations: tuple[EncodedText, ...]  # newest first, and blank before the episode began
    past_actions: tuple[EncodedText, ...]
    offer: TextGroup
    tried: np.ndarray  # int32 rows: a place in the offer, its uses in the episode, and its uses at this observation

    @property
    def truncated(self) -> int:
        """Counts the texts of the newest step that were too long for the encoder."""
        return self.observations[0].truncated + self.offer.truncated


class TextStates(NamedTuple):
    """B states among A actions. Two tables hold each distinct text once, and the rest are row numbers or PADDING."""

    texts: Any  # [U, ...], tasks and observations
    action_texts: Any  # [V, ...]
    task: Any  # [B, T]
    observations: Any  # [B, k]
    past_actions: Any  # [B, k]
    offer: Any  # [B, A], or [1, A] where one long list is on offer in all the states that have any
    tried: Any  # [B, A, 2] float32


def offer_width(lengths: Iterable[int]) -> int:
    return bucket(max(lengths), _FEWEST_ACTIONS)


def batch_text_states(batches: Sequence[Sequence[TextState]], num_actions: int) -> TextStates:
    """Stacks batches of one size on a first axis. With `num_actions` 0, offers are padded like all the rest."""
    every = [state for batch in batches for state in batch]
    shape = (len(batches), len(batches[0]))
    width = num_actions or offer_width(len(state.offer.texts) for state in every)
    pieces = bucket(max(len(state.task.texts) for state in every), _FEWEST_TASK_PIECES)
    offers = {state.offer for state in every if state.offer.texts}
    is_shared = len(offers) == 1 and width >= _SHARED_FROM_ACTIONS
    task = np.full((*shape, pieces), PADDING, np.int32)
    offer = np.full((len(batches), 1 if is_shared else shape[1], width), PADDING, np.int32)
    tried = np.zeros((*shape, width, 2), np.float32)
    tables = [(TextTable(), TextTable()) for _ in batches]
    observations, past_actions = [], []
    for index, (batch, (texts, action_texts)) in enumerate(zip(batches, tables, strict=True)):
        observations.append([texts.rows(state.observations) for state in batch])
        past_actions.append([action_texts.rows(state.past_actions) for state in batch])
        for row, state in enumerate(batch):
            task[index, row, : len(state.task.texts)] = texts.group_rows(state.task)
            offer[index, 0 if is_shared else row, : len(state.offer.texts)] = action_texts.group_rows(state.offer)
            tried[index, row, state.tried[:, 0]] = state.tried[:, 1:]
    return TextStates(
        _stacked([texts for texts, _ in tables]),
        _stacked([action_texts for _, action_texts in tables]),
        task,
        np.array(observations, np.int32),
        np.array(past_actions, np.int32),
        offer,
        tried,
    )


class TextTable:
    """Gives each distinct text a row number."""

    def __init__(self) -> None:
        self.numbers: dict[EncodedText, int] = {}
        self.groups: dict[TextGroup, np.ndarray] = {}

    def rows(self, texts: Sequence[EncodedText]) -> list[int]:
        numbers = self.numbers
        return [numbers.setdefault(text, len(numbers)) for text in texts]

    def group_rows(self, group: TextGroup) -> np.ndarray:
        if group not in self.groups:
            self.groups[group] = np.array(self.rows(group.texts), np.int32)
        return self.groups[group]


def _stacked(tables: Sequence[TextTable]) -> np.ndarray:
    distinct = [list(table.numbers) for table in tables]
    fewest = _FEWEST_TOKEN_ROWS if distinct[0][0].features.dtype == np.int32 else _FEWEST_EMBEDDINGS
    size = bucket(max(map(len, distinct)), fewest)
    # Spare rows repeat the real ones, which keeps the running averages over a table unbiased.
    features = batch_features([text for texts in distinct for text in (texts * (size // len(texts) + 1))[:size]])
    return features.reshape(len(tables), size, -1)
