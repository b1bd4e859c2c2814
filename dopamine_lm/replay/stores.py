"""Where replay keeps observations: plain arrays, compressed frames, or shared texts.

A store has `capacity` slots, and one more that stays blank and pads an episode's first stacks.
"""

from typing import Any, Protocol

import lz4.block
import numpy as np

from dopamine_lm.replay.texts import EncodedText, TextCache, batch_features

_COMPRESS_FROM_BYTES = 2048
_BYTES_OBJECT_OVERHEAD = 56


class Store(Protocol):
    def bytes_per_observation(self, observation: Any) -> int: ...

    def allocate(self, capacity: int) -> None: ...

    def put(self, slot: int, observation: Any) -> None: ...

    def take(self, slots: np.ndarray) -> np.ndarray:
        """Returns an array of the shape [*slots.shape, *observation.shape]."""

    def export(self, slots: np.ndarray) -> dict[str, Any]: ...

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None: ...


def array_store(blank: np.ndarray) -> Store:
    return FrameStore(blank) if blank.nbytes >= _COMPRESS_FROM_BYTES and blank.dtype == np.uint8 else ArrayStore(blank)


class ArrayStore:
    def __init__(self, blank: np.ndarray) -> None:
        self._blank = blank

    def bytes_per_observation(self, observation: np.ndarray) -> int:
        return self._blank.nbytes

    def allocate(self, capacity: int) -> None:
        self._rows = np.zeros((capacity + 1, *self._blank.shape), self._blank.dtype)

    def put(self, slot: int, observation: np.ndarray) -> None:
        self._rows[slot] = observation

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self._rows.take(slots, axis=0)

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        return {"rows": self._rows[slots]}

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        self._rows[slots] = exported["rows"]


class FrameStore:
    """Images under LZ4, which shrinks an Atari frame 4 to 27 times and unpacks it in microseconds."""

    def __init__(self, blank: np.ndarray) -> None:
        self._blank = blank

    def bytes_per_observation(self, observation: np.ndarray) -> int:
        return len(_compress(observation)) + _BYTES_OBJECT_OVERHEAD

    def allocate(self, capacity: int) -> None:
        self._frames = [_compress(self._blank)] * (capacity + 1)

    def put(self, slot: int, observation: np.ndarray) -> None:
        self._frames[slot] = _compress(observation)

    def take(self, slots: np.ndarray) -> np.ndarray:
        wanted = slots.ravel().tolist()
        # A state and its successor share most of their frames.
        unpacked = {slot: lz4.block.decompress(self._frames[slot]) for slot in set(wanted)}
        pixels = np.frombuffer(b"".join([unpacked[slot] for slot in wanted]), np.uint8)
        return pixels.reshape(*slots.shape, *self._blank.shape)

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        return _joined([np.frombuffer(self._frames[slot], np.uint8) for slot in slots])

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        for slot, frame in zip(slots, _split(exported), strict=True):
            self._frames[slot] = frame.tobytes()


class TextStore:
    """References to encoded texts. They keep those texts in the cache, and are saved with their features."""

    def __init__(self, cache: TextCache) -> None:
        self._cache = cache

    def bytes_per_observation(self, observation: EncodedText) -> int:
        return 8  # the reference; how many distinct texts there will be is not known

    def allocate(self, capacity: int) -> None:
        self._texts = np.empty(capacity + 1, object)

    def put(self, slot: int, observation: EncodedText) -> None:
        self._texts[slot] = observation

    def take(self, slots: np.ndarray) -> np.ndarray:
        features = batch_features(self._texts[slots.ravel()].tolist())
        return features.reshape(*slots.shape, *features.shape[1:])

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        distinct: dict[EncodedText, int] = {}
        indices = [distinct.setdefault(text, len(distinct)) for text in self._texts[slots]]
        return {
            "indices": np.array(indices, np.int32),
            "texts": [text.text for text in distinct],
            "truncated": np.array([text.truncated for text in distinct]),
            **_joined([text.features for text in distinct]),
        }

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        saved = zip(exported["texts"], _split(exported), exported["truncated"], strict=True)
        distinct = [self._cache.adopt(EncodedText(text, features.copy(), bool(cut))) for text, features, cut in saved]
        self._texts[slots] = [distinct[index] for index in exported["indices"]]


def _compress(frame: np.ndarray) -> bytes:
    return lz4.block.compress(frame.data)


def _joined(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {"joined": np.concatenate(arrays), "lengths": np.array([len(array) for array in arrays], np.int64)}


def _split(exported: dict[str, Any]) -> list[np.ndarray]:
    return np.split(exported["joined"], np.cumsum(exported["lengths"])[:-1])
