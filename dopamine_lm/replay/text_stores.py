"""Replay's stores for text. They hold references, which keep the encoded texts in the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.replay.stores import Stack, index_states, join_arrays, split_arrays
from dopamine_lm.replay.text_states import TextState, TextStates, TextTable, batch_text_states, offer_width
from dopamine_lm.replay.texts import EncodedText, TextCache, batch_features

_STATE_OVERHEAD = 400  # bytes, of its Python objects


class TextStore:
    def __init__(self, cache: TextCache) -> None:
        self._cache, self.blank = cache, cache.blank

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        return batch_features([text for stack in stacks for text in stack]).reshape(len(stacks), len(stacks[0]), -1)

    def bytes_per_observation(self, observation: EncodedText) -> int:
        return 8  # the reference; how many distinct texts there will be is not known

    def allocate(self, capacity: int) -> None:
        self._texts = np.full(capacity + 1, self.blank, object)

    def put(self, slot: int, observation: EncodedText) -> None:
        self._texts[slot] = observation

    def get(self, slot: int) -> EncodedText:
        return self._texts[slot]

    def take(self, slots: np.ndarray) -> np.ndarray:
        return batch_features(self._texts[slots.ravel()].tolist()).reshape(*slots.shape, -1)

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        table = TextTable()
        return {"indices": np.array(table.rows(self._texts[slots].tolist()), np.int32), **_exported(table)}

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        texts = _adopted(exported, self._cache)
        self._texts[slots] = [texts[index] for index in exported["indices"]]


class TextStateStore:
    def __init__(self, cache: TextCache, blank: TextState, num_actions: int) -> None:
        self._cache, self.blank, self._num_actions = cache, blank, num_actions

    def batch(self, stacks: Sequence[Stack]) -> TextStates:
        return index_states(batch_text_states([[stack[-1] for stack in stacks]], self._num_actions), 0)

    def bytes_per_observation(self, observation: TextState) -> int:
        return _STATE_OVERHEAD + 16 * len(observation.observations)

    def allocate(self, capacity: int) -> None:
        self._states = np.empty(capacity + 1, object)

    def put(self, slot: int, observation: TextState) -> None:
        self._states[slot] = observation

    def get(self, slot: int) -> TextState:
        return self._states[slot]

    def take(self, slots: np.ndarray) -> TextStates:
        """`slots` is [..., batch, 1], and each batch gets tables of its own."""
        batches = batch_text_states(self._states[slots.reshape(-1, slots.shape[-2])].tolist(), self._num_actions)
        return TextStates(*(array.reshape(*slots.shape[:-2], *array.shape[1:]) for array in batches))

    def offered(self, slots: np.ndarray) -> np.ndarray:
        """Returns the action masks, as wide as `take` makes the offers of these slots."""
        lengths = [len(state.offer.texts) for state in self._states[slots.ravel()].tolist()]
        return np.arange(offer_width(lengths)) < np.reshape(lengths, (*slots.shape, 1))

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        states, table = self._states[slots].tolist(), TextTable()
        remembered = [[table.rows(each.observations), table.rows(each.past_actions)] for each in states]
        groups = dict.fromkeys(group for each in states for group in (each.task, each.offer))
        numbers = {group: number for number, group in enumerate(groups)}
        return {
            "remembered": np.array(remembered, np.int32),
            "tasks_and_offers": np.array([[numbers[each.task], numbers[each.offer]] for each in states], np.int32),
            "tried": join_arrays([each.tried for each in states]),
            "groups": join_arrays([table.group_rows(group) for group in groups]),
            **_exported(table),
        }

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        texts = _adopted(exported, self._cache)
        groups = [
            self._cache.group(tuple(texts[row].text for row in rows)) for rows in split_arrays(exported["groups"])
        ]
        columns = (slots, exported["remembered"], exported["tasks_and_offers"], split_arrays(exported["tried"]))
        for slot, remembered, (task, offer), tried in zip(*columns, strict=True):
            observations, past_actions = (tuple(texts[row] for row in rows) for rows in remembered)
            self._states[slot] = TextState(groups[task], observations, past_actions, groups[offer], tried.copy())


def _exported(table: TextTable) -> dict[str, Any]:
    return {
        "texts": [text.text for text in table.numbers],
        "truncated": np.array([text.truncated for text in table.numbers]),
        **join_arrays([text.features for text in table.numbers]),
    }


def _adopted(exported: dict[str, Any], cache: TextCache) -> list[EncodedText]:
    saved = zip(exported["texts"], split_arrays(exported), exported["truncated"], strict=True)
    return [cache.adopt(EncodedText(text, features.copy(), bool(cut))) for text, features, cut in saved]
