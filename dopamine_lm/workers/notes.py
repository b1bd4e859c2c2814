"""Notes that a worker leaves while it is busy: that it has got further, and the results so far. They outlive it.

The run reads them only when it has waited long or the worker has died, and leaving one never waits for the run.
"""

import contextlib
import io
import os
import pickle
import uuid
from typing import Any, Protocol


class Notes(Protocol):
    """One worker's notes, in the order that it left them."""

    def add(self, note: Any) -> None: ...

    def read(self) -> list[Any]: ...

    def clear(self) -> None: ...


class FileNotes:
    """In a file without a name, which the run and a worker process share, along with its position."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def add(self, note: Any) -> None:
        os.write(self._descriptor, pickle.dumps(note))

    def read(self) -> list[Any]:
        size = os.fstat(self._descriptor).st_size
        content = io.BytesIO(os.pread(self._descriptor, size, 0))
        notes = []
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the last may be half written
            while True:
                notes.append(pickle.load(content))
        return notes

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        os.lseek(self._descriptor, 0, os.SEEK_SET)


class Board:
    """A Ray actor that holds the notes of all a run's workers."""

    def __init__(self) -> None:
        self._notes: dict[str, list[Any]] = {}

    def add(self, worker: str, note: Any) -> None:
        self._notes.setdefault(worker, []).append(note)

    def read(self, worker: str) -> list[Any]:
        return self._notes.get(worker, [])

    def clear(self, worker: str) -> None:
        self._notes.pop(worker, None)


class BoardNotes:
    """One worker's notes on a `Board`."""

    def __init__(self, board: Any) -> None:
        self._board = board
        self._worker = uuid.uuid4().hex

    def add(self, note: Any) -> None:
        self._board.add.remote(self._worker, note).future().result()

    def read(self) -> list[Any]:
        return self._board.read.remote(self._worker).future().result()

    def clear(self) -> None:
        self._board.clear.remote(self._worker).future().result()
