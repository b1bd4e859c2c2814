"""Replay's stores for text. They hold references to the cache's texts, and tell it of each one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.replay.stores import Stack, States, Store, index_states, join_arrays, split_arrays
from dopamine_lm.text.cache import EncodedText, TextCache, TextGroup, batch_features, export_texts, import_texts
from dopamine_lm.text.states import TextState, TextTable, batch_text_states
from dopamine_lm.utils.padding import bucket

_STATE_OVERHEAD = 400  # bytes, of its Python objects


class TextStore(Store):
    """Its observations are single texts."""

    def __init__(self, cache: TextCache) -> None:
        self._cache = cache
        self.blank = cache.blank

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        texts = [text for stack in stacks for text in stack]
        return batch_features(texts).reshape(len(stacks), len(stacks[0]), -1)

    def bytes_per_observation(self, observation: EncodedText) -> int:
        return 8  # the reference; how many distinct texts there will be is not known

    def allocate(self, capacity: int) -> None:
        self._texts = np.full(capacity + 1, self.blank, object)

    def put(self, slot: int, observation: EncodedText) -> None:
        overwritten = self._texts[slot]
        self._texts[slot] = self._cache.hold(observation)
        if overwritten is not self.blank:  # an unused slot has no reference to give back
            self._cache.release(overwritten)

    def get(self, slot: int) -> EncodedText:
        return self._texts[slot]

    def take(self, slots: np.ndarray) -> np.ndarray:
        texts = self._texts[slots.ravel()].tolist()
        return batch_features(texts).reshape(*slots.shape, -1)

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        table = TextTable()
        indices = np.array(table.rows(self._texts[slots].tolist()), np.int32)
        return {"indices": indices, **export_texts(table.numbers)}

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        texts = import_texts(exported)
        for slot, index in zip(slots.tolist(), exported["indices"].tolist(), strict=True):
            self.put(slot, texts[index])


class TextStateStore(Store):
    """Its observations are `TextState` objects."""

    stacked: Callable[[Sequence[Sequence[TextState]], int], States] = staticmethod(batch_text_states)
    fewest_actions = 16  # that an offer is padded to

    def __init__(self, cache: TextCache, blank: TextState, num_actions: int) -> None:
        self._cache = cache
        self.blank = blank
        self._num_actions = num_actions

    def batch(self, stacks: Sequence[Stack]) -> States:
        newest = [stack[-1] for stack in stacks]
        batches = self.stacked([newest], self._width_of(newest))
        return index_states(batches, 0)

    def bytes_per_observation(self, observation: TextState) -> int:
        return _STATE_OVERHEAD + 16 * len(observation.observations)

    def allocate(self, capacity: int) -> None:
        self._states = np.empty(capacity + 1, object)

    def put(self, slot: int, observation: TextState) -> None:
        cache = self._cache
        overwritten = self._states[slot]
        self._states[slot] = TextState(
            cache.hold_group(observation.task),
            tuple(map(cache.hold, observation.observations)),
            tuple(map(cache.hold, observation.past_actions)),
            cache.hold_group(observation.offer),
            observation.tried,
        )
        if overwritten is not None:
            cache.release_group(overwritten.task)
            cache.release_group(overwritten.offer)
            for text in overwritten.observations + overwritten.past_actions:
                cache.release(text)

    def get(self, slot: int) -> TextState:
        return self._states[slot]

    def take(self, slots: np.ndarray) -> States:
        """`slots` is [..., batch, 1], and each batch gets tables of its own."""
        batch_size = slots.shape[-2]
        states = self._states[slots.reshape(-1, batch_size)].tolist()
        batches = self.stacked(states, self._width_of(self._states[slots.ravel()]))
        arrays = [array.reshape(*slots.shape[:-2], *array.shape[1:]) for array in batches]
        return batches._make(arrays)

    def offered(self, slots: np.ndarray) -> np.ndarray:
        """Returns the action masks, as wide as `take` makes the offers of these slots."""
        lengths = [len(state.offer.texts) for state in self._states[slots.ravel()].tolist()]
        return np.arange(self.offer_width(lengths)) < np.reshape(lengths, (*slots.shape, 1))

    def offer_width(self, lengths: Iterable[int]) -> int:
        """Returns the number of actions that offers of these lengths are padded to."""
        return self._num_actions or bucket(max(lengths), self.fewest_actions)

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        states = self._states[slots].tolist()
        table = TextTable()
        remembered = [[table.rows(each.observations), table.rows(each.past_actions)] for each in states]
        groups = dict.fromkeys(group for each in states for group in (each.task, each.offer))
        numbers = {group: number for number, group in enumerate(groups)}
        return {
            "remembered": np.array(remembered, np.int32),
            "tasks_and_offers": np.array([[numbers[each.task], numbers[each.offer]] for each in states], np.int32),
            "tried": join_arrays([each.tried for each in states]),
            "groups": join_arrays([table.group_rows(group) for group in groups]),
            **export_texts(table.numbers),
        }

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        texts = import_texts(exported)
        groups = [TextGroup.of(texts[row] for row in rows) for rows in split_arrays(exported["groups"])]
        columns = (slots, exported["remembered"], exported["tasks_and_offers"], split_arrays(exported["tried"]))
        for slot, remembered, (task, offer), tried in zip(*columns, strict=True):
            observations = tuple(texts[row] for row in remembered[0])
            past_actions = tuple(texts[row] for row in remembered[1])
            self.put(slot, TextState(groups[task], observations, past_actions, groups[offer], tried.copy()))
            groups[offer] = self._states[slot].offer  # the cache knows its own copy at once, however long the list

    def _width_of(self, states: Iterable[TextState]) -> int:
        return self.offer_width(len(state.offer.texts) for state in states)
