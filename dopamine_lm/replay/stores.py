"""The stores in which replay keeps observations: arrays, compressed images, and structures of those.

A store has `capacity` slots, and one more that stays blank and pads an episode's first frame stacks.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import lz4.block
import numpy as np

from dopamine_lm.runs.checkpoint import State

_COMPRESS_FROM_BYTES = 2048
_BYTES_OBJECT_OVERHEAD = 56

Observation: TypeAlias = Any  # as a memory has encoded it: an array, or whatever else its task's store holds
Stack = Sequence[Observation]  # an episode's newest observations, oldest first
States: TypeAlias = Any  # a batch of stacks, as a network takes it: an array, or a dict or named tuple of arrays


class Store(abc.ABC):
    """Keeps one observation in each slot, and makes batches of stacks of them. It never calls a network."""

    blank: Observation  # what comes before an episode's first observation

    @abc.abstractmethod
    def batch(self, stacks: Sequence[Stack]) -> States:
        """Returns the [batch, stack, ...] that `take` would if the stacks were stored. The policy acts on this."""

    @abc.abstractmethod
    def bytes_per_observation(self, observation: Observation) -> int:
        """Returns about how much memory a slot takes that holds this."""

    @abc.abstractmethod
    def allocate(self, capacity: int) -> None:
        """Makes the slots. A store that only makes batches needs none."""

    @abc.abstractmethod
    def put(self, slot: int, observation: Observation) -> None:
        """Replaces a slot's observation."""

    @abc.abstractmethod
    def get(self, slot: int) -> Observation:
        """Returns what `put` was given."""

    @abc.abstractmethod
    def take(self, slots: np.ndarray) -> States:
        """Maps slots [..., batch, stack] to states with those first axes."""

    @abc.abstractmethod
    def export(self, slots: np.ndarray) -> State:
        """Returns these [N] slots in a form that a checkpoint can store."""

    @abc.abstractmethod
    def restore(self, slots: np.ndarray, exported: State) -> None:
        """Fills these [N] slots from what `export` returned."""

    def offered(self, slots: np.ndarray) -> np.ndarray:
        """Maps slots [...] to action masks [..., A]. It is asked only where each state lists its own actions."""
        raise NotImplementedError


def array_store(blank: np.ndarray) -> Store:
    """Returns a store for arrays like `blank`, which compresses them if they are large images."""
    is_large_image = blank.nbytes >= _COMPRESS_FROM_BYTES and blank.dtype == np.uint8
    return FrameStore(blank) if is_large_image else ArrayStore(blank)


def index_states(states: States, index: int) -> States:
    """Indexes the first axis of every array in a structure."""
    if isinstance(states, dict):
        return {name: index_states(entry, index) for name, entry in states.items()}
    if isinstance(states, np.ndarray):
        return states[index]
    return states._make(array[index] for array in states)


class ArrayStore(Store):
    """Keeps observations as the rows of one array, [capacity + 1, ...]."""

    def __init__(self, blank: np.ndarray) -> None:
        self.blank = blank

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        return np.array(stacks, self.blank.dtype)

    def bytes_per_observation(self, observation: np.ndarray) -> int:
        return self.blank.nbytes

    def allocate(self, capacity: int) -> None:
        self._rows = np.zeros((capacity + 1, *self.blank.shape), self.blank.dtype)

    def put(self, slot: int, observation: np.ndarray) -> None:
        self._rows[slot] = observation

    def get(self, slot: int) -> np.ndarray:
        return self._rows[slot].copy()

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self._rows.take(slots, axis=0)

    def export(self, slots: np.ndarray) -> State:
        return {"rows": self._rows[slots]}

    def restore(self, slots: np.ndarray, exported: State) -> None:
        self._rows[slots] = exported["rows"]


class FrameStore(Store):
    """Compresses images with LZ4, which shrinks an Atari frame 4 to 27 times and unpacks it in microseconds."""

    def __init__(self, blank: np.ndarray) -> None:
        self.blank = blank

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        return np.array(stacks)

    def bytes_per_observation(self, observation: np.ndarray) -> int:
        return len(_compress(observation)) + _BYTES_OBJECT_OVERHEAD

    def allocate(self, capacity: int) -> None:
        self._frames = [_compress(self.blank)] * (capacity + 1)

    def put(self, slot: int, observation: np.ndarray) -> None:
        self._frames[slot] = _compress(observation)

    def get(self, slot: int) -> np.ndarray:
        return self.take(np.array(slot))

    def take(self, slots: np.ndarray) -> np.ndarray:
        wanted = slots.ravel().tolist()
        # A state and its successor share most of their frames.
        unpacked = {slot: lz4.block.decompress(self._frames[slot]) for slot in set(wanted)}
        joined = b"".join([unpacked[slot] for slot in wanted])
        pixels = np.frombuffer(joined, np.uint8)
        return pixels.reshape(*slots.shape, *self.blank.shape)

    def export(self, slots: np.ndarray) -> State:
        return join_arrays([np.frombuffer(self._frames[slot], np.uint8) for slot in slots])

    def restore(self, slots: np.ndarray, exported: State) -> None:
        for slot, frame in zip(slots, split_arrays(exported), strict=True):
            self._frames[slot] = frame.tobytes()


class DictStore(Store):
    """Keeps each entry of a dict observation in a store of its own."""

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = stores
        self.blank = {name: store.blank for name, store in stores.items()}

    def entry(self, name: str) -> Store:
        """Returns the store of one entry."""
        return self._stores[name]

    def batch(self, stacks: Sequence[Stack]) -> dict[str, States]:
        return {
            name: store.batch([[frame[name] for frame in stack] for stack in stacks])
            for name, store in self._stores.items()
        }

    def bytes_per_observation(self, observation: dict[str, Observation]) -> int:
        return sum(store.bytes_per_observation(observation[name]) for name, store in self._stores.items())

    def allocate(self, capacity: int) -> None:
        for store in self._stores.values():
            store.allocate(capacity)

    def put(self, slot: int, observation: dict[str, Observation]) -> None:
        for name, store in self._stores.items():
            store.put(slot, observation[name])

    def get(self, slot: int) -> dict[str, Observation]:
        return {name: store.get(slot) for name, store in self._stores.items()}

    def take(self, slots: np.ndarray) -> dict[str, States]:
        return {name: store.take(slots) for name, store in self._stores.items()}

    def export(self, slots: np.ndarray) -> State:
        return {"entries": [store.export(slots) for store in self._stores.values()]}

    def restore(self, slots: np.ndarray, exported: State) -> None:
        for store, entry in zip(self._stores.values(), exported["entries"], strict=True):
            store.restore(slots, entry)


def _compress(frame: np.ndarray) -> bytes:
    return lz4.block.compress(frame.data)


def join_arrays(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Joins arrays of different lengths end to end, so that a checkpoint stores two arrays and not thousands."""
    lengths = np.array([len(array) for array in arrays], np.int64)
    return {"joined": np.concatenate(arrays), "lengths": lengths}


def split_arrays(exported: State) -> list[np.ndarray]:
    """The inverse of `join_arrays`."""
    ends = np.cumsum(exported["lengths"])
    return np.split(exported["joined"], ends[:-1])
