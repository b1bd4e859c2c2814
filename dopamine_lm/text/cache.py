"""Encodes each distinct text once.

A text's last bits depend on the batch that it is encoded in, and so on which other texts were cached. For a run to
repeat, the cache's contents must follow from training alone. So replay's references are counted, and not left to the
garbage collector; checkpoints save the rest; and whatever does not train works in an `Overlay`.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.stores import Observation, join_arrays, split_arrays
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.padding import PADDING, bucket
from dopamine_lm.utils.tally import Tally

RECENT_TEXTS = 4096  # the newest texts stay cached even outside replay, which may be small
_RECENT_GROUPS = 64  # for lanes that play without a replay, and are offered the same lists again
_SHORTEST_BUCKET = 16

Prepared = tuple[np.ndarray, bool]  # a text's features, and whether it was cut


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedText:
    """A text with what its encoder made of it in front of replay."""

    text: str
    features: np.ndarray  # a float32 embedding, or int32 token ids
    truncated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class TextGroup:
    """A list that many steps share, such as the actions on offer."""

    texts: tuple[EncodedText, ...]
    truncated: int  # how many of them were too long for the encoder

    @classmethod
    def of(cls, texts: Iterable[EncodedText]) -> "TextGroup":
        listed = tuple(texts)
        return cls(listed, sum(text.truncated for text in listed))

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(text.text for text in self.texts)


def export_texts(texts: Collection[EncodedText]) -> dict[str, Any]:
    return {
        "texts": [text.text for text in texts],
        "truncated": np.array([text.truncated for text in texts]),
        **join_arrays([text.features for text in texts]),
    }


def import_texts(exported: dict[str, Any]) -> list[EncodedText]:
    saved = zip(exported["texts"], split_arrays(exported), exported["truncated"], strict=True)
    return [EncodedText(text, features.copy(), bool(cut)) for text, features, cut in saved]


class _Contents:
    """What a cache has in it. It starts with the blank text, which it never drops."""

    def __init__(self, blank: EncodedText) -> None:
        self.held = {blank.text: blank}  # what replay's rows refer to
        self.held_groups: dict[tuple[str, ...], TextGroup] = {}
        self.references: dict[EncodedText | TextGroup, int] = {blank: 1}
        self.recent: collections.OrderedDict[str, EncodedText] = collections.OrderedDict()  # oldest first
        self.recent_groups: collections.OrderedDict[tuple[str, ...], TextGroup] = collections.OrderedDict()
        self.room = RECENT_TEXTS

    def text(self, text: str) -> EncodedText | None:
        return self.held.get(text) or self.recent.get(text)

    def group(self, texts: tuple[str, ...]) -> TextGroup | None:
        return self.held_groups.get(texts) or self.recent_groups.get(texts)


class TextCache:
    """Keeps the texts that replay holds, and the most recently encoded ones.

    Args:
        encode: encodes one text.
        encode_all: encodes a batch of texts at once, if the encoder can.
    """

    def __init__(
        self, encode: Callable[[str], Prepared], encode_all: Callable[[list[str]], list[Prepared]] | None = None
    ) -> None:
        self._is_batched = encode_all is not None
        self._encode_all = encode_all or (lambda texts: list(map(encode, texts)))
        self._hits = 0
        self._misses = 0
        self._expected: set[str] = set()
        self.blank = self._encode([""])[0]
        self._training = _Contents(self.blank)
        self._layers = [self._training]  # all are read, and the first is written

    def __getitem__(self, text: str) -> EncodedText:
        encoded = self._find(text)
        if encoded is None:
            return self._add([text])[0]
        self._count_hit(text)
        return encoded

    def expect(self, texts: Iterable[str]) -> None:
        """Encodes the new ones among texts that are about to be looked up, in one batch."""
        distinct = dict.fromkeys(texts)
        contents = self._layers[0]
        contents.room = max(contents.room, 2 * len(distinct))  # for this step's texts and the last one's
        for text in distinct:
            if text in contents.recent:
                contents.recent.move_to_end(text)  # or the new ones might push it out
        new = [text for text in distinct if self._find(text) is None]
        if new:
            self._expected.update(new)
            self._add(new)

    def group(self, texts: tuple[str, ...]) -> TextGroup:
        for contents in self._layers:
            if group := contents.group(texts):
                self._hits += len(texts)
                return group
        self.expect(texts)
        group = TextGroup.of(self[text] for text in texts)
        contents = self._layers[0]
        contents.recent_groups[texts] = group
        if len(contents.recent_groups) > _RECENT_GROUPS:
            contents.recent_groups.popitem(last=False)
        return group

    def hold(self, encoded: EncodedText) -> EncodedText:
        """Counts a reference from replay, and returns the copy to store. Replay has one copy of each text."""
        contents = self._layers[0]
        encoded = contents.held.setdefault(encoded.text, encoded)
        contents.references[encoded] = contents.references.get(encoded, 0) + 1
        if encoded.text in contents.recent:
            contents.recent[encoded.text] = encoded
        return encoded

    def release(self, encoded: EncodedText) -> None:
        if self._is_last_reference(encoded):
            del self._layers[0].held[encoded.text]

    def hold_group(self, group: TextGroup) -> TextGroup:
        """Like `hold`. A group refers to each of its texts once, however many rows share it."""
        contents = self._layers[0]
        contents.recent_groups.clear()  # replay is taking them in, and checkpoints do not save them
        if group not in contents.references:
            key = group.key
            if key not in contents.held_groups:
                texts = tuple(map(self.hold, group.texts))
                contents.held_groups[key] = group if texts == group.texts else TextGroup.of(texts)
            group = contents.held_groups[key]
        contents.references[group] = contents.references.get(group, 0) + 1
        return group

    def release_group(self, group: TextGroup) -> None:
        if self._is_last_reference(group):
            del self._layers[0].held_groups[group.key]
            for text in group.texts:
                self.release(text)

    def pop_counts(self) -> tuple[int, int]:
        """Returns the hits and the misses since the last call."""
        counts = (self._hits, self._misses)
        self._hits = 0
        self._misses = 0
        self._expected.clear()
        return counts

    def state(self) -> dict[str, Any] | None:
        """Returns what replay's rows lack. A text that is always encoded alone can as well be encoded again."""
        if not self._is_batched:
            return None
        contents = self._training
        unheld = [encoded for text, encoded in contents.recent.items() if text not in contents.held]
        return {
            "room": contents.room,
            "recent": list(contents.recent),
            "unheld": export_texts(unheld) if unheld else None,
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """Call once replay is restored."""
        if state is None:
            return
        contents = self._training
        texts = import_texts(state["unheld"]) if state["unheld"] else []
        unheld = {encoded.text: encoded for encoded in texts}
        contents.room = state["room"]
        contents.recent.clear()
        for text in state["recent"]:
            contents.recent[text] = contents.held.get(text) or unheld[text]

    def _find(self, text: str) -> EncodedText | None:
        for contents in self._layers:
            if encoded := contents.text(text):
                return encoded
        return None

    def _count_hit(self, text: str) -> None:
        if text in self._expected:  # it has been counted as a miss
            self._expected.remove(text)
        else:
            self._hits += 1

    def _add(self, texts: list[str]) -> list[EncodedText]:
        added = self._encode(texts)
        contents = self._layers[0]
        contents.recent.update(zip(texts, added, strict=True))
        while len(contents.recent) > contents.room:
            contents.recent.popitem(last=False)
        return added

    def _encode(self, texts: list[str]) -> list[EncodedText]:
        self._misses += len(texts)
        encoded = []
        for text, (features, truncated) in zip(texts, self._encode_all(texts), strict=True):
            are_tokens = np.issubdtype(np.asarray(features).dtype, np.integer)
            dtype = np.int32 if are_tokens else np.float32
            encoded.append(EncodedText(text, np.array(features, dtype), bool(truncated)))
        return encoded

    def _is_last_reference(self, held: EncodedText | TextGroup) -> bool:
        """Takes one reference away."""
        references = self._layers[0].references
        references[held] -= 1
        if references[held]:
            return False
        del references[held]
        return True


class Overlay:
    """A context in which a cache writes to contents of its own, and leaves no trace on training. It can be reentered.

    Args:
        reads_through: whether the texts of training are found too.
    """

    def __init__(self, cache: TextCache, reads_through: bool) -> None:
        self._cache = cache
        self._layers = [_Contents(cache.blank)]
        if reads_through:
            self._layers.append(cache._training)

    def __enter__(self) -> None:
        self._cache._layers = self._layers

    def __exit__(self, *error: object) -> None:
        self._cache._layers = [self._cache._training]


class StepCache:
    """A TextCache as the core sees it: by steps, and not by texts.

    Args:
        texts_of: gives the texts that a memory will look up when it sees a step.
        entry: the name of the Dict observation's entry that the cache serves, if it serves one.
    """

    def __init__(
        self, texts: TextCache, texts_of: Callable[[TimeStep], Iterable[str]], entry: str | None = None
    ) -> None:
        self.texts = texts
        self._texts_of = texts_of
        self._entry = entry

    def expect(self, steps: Collection[TimeStep]) -> None:
        self.texts.expect(text for step in steps for text in self._texts_of(step))

    def overlay(self, reads_through: bool) -> Overlay:
        return Overlay(self.texts, reads_through)

    def count(self, observation: Observation, tally: Tally) -> None:
        """Counts the texts that were too long for their encoder."""
        while isinstance(observation, dict):  # a recurrent memory's row holds the observation as an entry
            key = self._entry if self._entry in observation else "observation"
            observation = observation[key]
        if observation.truncated:
            tally.add("truncated_texts", observation.truncated)

    def pop_counts(self, tally: Tally) -> dict[str, int]:
        hits, misses = self.texts.pop_counts()
        return {"truncated_texts": int(tally.pop_total("truncated_texts")), "cache_hits": hits, "cache_misses": misses}

    def state(self) -> State | None:
        return self.texts.state()

    def restore(self, state: State | None) -> None:
        self.texts.restore(state)


def batch_features(texts: Sequence[EncodedText]) -> np.ndarray:
    """Stacks embeddings, or pads token ids."""
    if texts[0].features.dtype != np.int32:
        return np.array([text.features for text in texts])
    length = bucket(max(len(text.features) for text in texts), _SHORTEST_BUCKET)
    tokens = np.full((len(texts), length), PADDING, np.int32)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text.features)] = text.features
    return tokens
