"""Where replay keeps observations: plain arrays or compressed frames. Texts have text_stores.py.

A store has `capacity` slots, and one more that stays blank and pads an episode's first stacks.
"""

from typing import Any, Protocol

import lz4.block
import numpy as np

_COMPRESS_FROM_BYTES = 2048
_BYTES_OBJECT_OVERHEAD = 56


class Store(Protocol):
    def bytes_per_observation(self, observation: Any) -> int: ...

    def allocate(self, capacity: int) -> None: ...

    def put(self, slot: int, observation: Any) -> None: ...

    def take(self, slots: np.ndarray) -> Any:
        """Returns an array of the shape [*slots.shape, *observation.shape], or a named tuple of arrays."""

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
        return join_arrays([np.frombuffer(self._frames[slot], np.uint8) for slot in slots])

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        for slot, frame in zip(slots, split_arrays(exported), strict=True):
            self._frames[slot] = frame.tobytes()


def _compress(frame: np.ndarray) -> bytes:
    return lz4.block.compress(frame.data)


def join_arrays(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {"joined": np.concatenate(arrays), "lengths": np.array([len(array) for array in arrays], np.int64)}


def split_arrays(exported: dict[str, Any]) -> list[np.ndarray]:
    return np.split(exported["joined"], np.cumsum(exported["lengths"])[:-1])
