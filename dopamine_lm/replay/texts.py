"""Encodes each distinct text once."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.utils.padding import PADDING, bucket

RECENT_TEXTS = 4096  # the newest texts stay cached even outside replay, because evaluation stores none
_SHORTEST_BUCKET = 16

Prepared = tuple[np.ndarray, bool]  # a text's features, and whether it was cut


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedText:
    text: str
    features: np.ndarray  # a float32 embedding, or int32 token ids
    truncated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class TextGroup:
    """A list that many steps share, such as the actions on offer."""

    texts: tuple[EncodedText, ...]
    truncated: int  # how many of them were too long for the encoder


class TextCache:
    """Holds weak references, so a text stays encoded for exactly as long as replay or an episode refers to it."""

    def __init__(self, encode: Callable[[str], Prepared], encode_all: Callable[..., Any] | None = None) -> None:
        self._encode_all = encode_all or (lambda texts: list(map(encode, texts)))
        self._alive: weakref.WeakValueDictionary[str, EncodedText] = weakref.WeakValueDictionary()
        self._recent: collections.deque[EncodedText] = collections.deque(maxlen=RECENT_TEXTS)
        self._groups: weakref.WeakValueDictionary[tuple[str, ...], TextGroup] = weakref.WeakValueDictionary()
        self._hits = self._misses = 0
        self._expected: set[str] = set()
        self.blank = self[""]

    def __getitem__(self, text: str) -> EncodedText:
        encoded = self._alive.get(text)
        if encoded is not None:
            self._hits += text not in self._expected  # it has been counted as a miss
            self._expected.discard(text)
            return encoded
        return self._add([text])[0]

    def expect(self, texts: Iterable[str]) -> list[EncodedText]:
        """Encodes the new ones among texts that are about to be looked up, in one batch. Returns those."""
        new = [text for text in dict.fromkeys(texts) if text not in self._alive]
        self._expected.update(new)
        return self._add(new) if new else []

    def group(self, texts: tuple[str, ...]) -> TextGroup:
        group = self._groups.get(texts)
        if group is not None:
            self._hits += len(texts)
            return group
        held = self.expect(texts)  # there may be more than the cache keeps of recent ones
        encoded = tuple(self[text] for text in texts)
        del held
        group = TextGroup(encoded, sum(text.truncated for text in encoded))
        self._groups[tuple(text.text for text in encoded)] = group  # keyed by the cache's own strings, to save memory
        return group

    def pop_counts(self) -> tuple[int, int]:
        """Returns the hits and the misses since the last call."""
        counts, self._hits, self._misses = (self._hits, self._misses), 0, 0
        self._expected.clear()
        return counts

    def adopt(self, encoded: EncodedText) -> EncodedText:
        """Takes in a text from a checkpoint, and returns the cache's single copy of it."""
        return self._alive.setdefault(encoded.text, encoded)

    def _add(self, texts: list[str]) -> list[EncodedText]:
        self._misses += len(texts)
        added = []
        for text, (features, truncated) in zip(texts, self._encode_all(texts), strict=True):
            dtype = np.int32 if np.issubdtype(np.asarray(features).dtype, np.integer) else np.float32
            added.append(EncodedText(text, np.array(features, dtype), bool(truncated)))
            self._alive[text] = added[-1]
        self._recent.extend(added)
        return added


def batch_features(texts: Sequence[EncodedText]) -> np.ndarray:
    """Stacks embeddings, or pads token ids."""
    if texts[0].features.dtype != np.int32:
        return np.array([text.features for text in texts])
    length = bucket(max(len(text.features) for text in texts), _SHORTEST_BUCKET)
    tokens = np.full((len(texts), length), PADDING, np.int32)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text.features)] = text.features
    return tokens
