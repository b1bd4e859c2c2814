"""A text game's state, and batches of them: the task, the recent steps and the offered actions, each encoded apart."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.text.cache import EncodedText, TextGroup, batch_features
from dopamine_lm.utils.padding import PADDING, bucket

_FEWEST_TASK_PIECES = 4
_SHARED_FROM_ACTIONS = 256  # below this, sharing an offer saves less than the compilation that it costs
# Padding a table saves compilations. A spare embedding is cheap, but a spare row of tokens costs a forward pass.
_FEWEST_EMBEDDINGS = 64
_FEWEST_TOKEN_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class TextState:
    """One step of a text game, as references to the cache's texts."""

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


def batch_text_states(batches: Sequence[Sequence[TextState]], width: int) -> TextStates:
    """Stacks batches of one size on a first axis, with their offers padded to `width` actions."""
    every = [state for batch in batches for state in batch]
    shape = (len(batches), len(batches[0]))
    pieces = bucket(max(len(state.task.texts) for state in every), _FEWEST_TASK_PIECES)
    offers = {state.offer for state in every if state.offer.texts}
    is_shared = len(offers) == 1 and width >= _SHARED_FROM_ACTIONS
    task = np.full((*shape, pieces), PADDING, np.int32)
    offer_rows = 1 if is_shared else shape[1]
    offer = np.full((len(batches), offer_rows, width), PADDING, np.int32)
    text_tables = [TextTable() for _ in batches]
    action_tables = [TextTable() for _ in batches]
    observations = []
    past_actions = []
    for index, batch in enumerate(batches):
        texts = text_tables[index]
        action_texts = action_tables[index]
        observations.append([texts.rows(state.observations) for state in batch])
        past_actions.append([action_texts.rows(state.past_actions) for state in batch])
        for row, state in enumerate(batch):
            task[index, row, : len(state.task.texts)] = texts.group_rows(state.task)
            offer_row = 0 if is_shared else row
            offer[index, offer_row, : len(state.offer.texts)] = action_texts.group_rows(state.offer)
    return TextStates(
        texts=_stacked(text_tables),
        action_texts=_stacked(action_tables),
        task=task,
        observations=np.array(observations, np.int32),
        past_actions=np.array(past_actions, np.int32),
        offer=offer,
        tried=np.array([tried_counts(batch, width) for batch in batches]),
    )


def tried_counts(batch: Sequence[TextState], width: int) -> np.ndarray:
    """Returns [B, `width`, 2]: each offered action's uses in the episode, and at this observation."""
    tried = np.zeros((len(batch), width, 2), np.float32)
    for row, state in zip(tried, batch, strict=True):
        row[state.tried[:, 0]] = state.tried[:, 1:]
    return tried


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
    are_tokens = distinct[0][0].features.dtype == np.int32
    fewest = _FEWEST_TOKEN_ROWS if are_tokens else _FEWEST_EMBEDDINGS
    size = bucket(max(map(len, distinct)), fewest)
    # Spare rows repeat the real ones, which keeps the running averages over a table unbiased.
    rows: list[EncodedText] = []
    for texts in distinct:
        rows += itertools.islice(itertools.cycle(texts), size)
    return batch_features(rows).reshape(len(tables), size, -1)
