"""Reads one checkpoint, and checks every file against its manifest."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import numpy as np
import safetensors.numpy

from dopamine_lm.runs import files

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
POLICY = "policy.safetensors"
TRAINING = "training.safetensors"
State = dict[str, Any]  # what a checkpoint stores: JSON's values and NumPy arrays, nested in any way
Chunks = Mapping[str, Callable[[], State]]  # maps a replay chunk's name to a function that returns its rows


class Snapshot(NamedTuple):
    """What an agent gives to be saved."""

    policy: dict[str, np.ndarray]
    state: State
    chunks: Chunks


class Damaged(Exception):
    """A checkpoint's file is missing, unreadable or not what was written."""


def oldest_first(chunks: Chunks) -> list[tuple[str, range, Callable[[], dict[str, Any]]]]:
    """The order to restore them in: where a chunk is partly evicted, the later ones overwrite those slots."""
    listed = []
    for name, read in chunks.items():
        ring, rows = span_of(name)
        listed.append((ring, rows, read))
    return sorted(listed, key=lambda chunk: chunk[1].start)


def span_of(chunk: str) -> tuple[str, range]:
    """Returns the ring of replay that a chunk is from, and its rows."""
    ring, start, stop = chunk.split("-")
    return ring, range(int(start), int(stop))


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sealed(manifest: dict[str, Any]) -> bytes:
    """Serializes the manifest together with its own checksum."""
    seal = checksum(json.dumps(manifest).encode())
    return json.dumps({"sha256": seal, **manifest}, indent=1).encode()


class Checkpoint:
    """One saved checkpoint.

    docs/reference/run_folder.md describes its manifest, whose paths are relative to checkpoints/.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self._root = folder.parent
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            seal = self.manifest.pop("sha256")
            intact = seal == checksum(json.dumps(self.manifest).encode())
        except OSError as error:
            raise Damaged(f"{folder / MANIFEST}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise Damaged(f"{folder / MANIFEST} does not match its checksum")

    def verified(self) -> "Checkpoint":
        """Checks every file needed to resume from this checkpoint, and raises Damaged if one is bad."""
        for path in self.manifest["checksums"]:
            self._read(path)
        return self

    def policy(self) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self._read(f"{self.name}/{POLICY}"))

    def training(self) -> dict[str, Any]:
        return dict(files.unpack(self._read(f"{self.name}/{TRAINING}")))

    def replay_chunks(self) -> Chunks:
        return {name: functools.partial(self._chunk, path) for name, path in self.manifest["chunks"].items()}

    def _chunk(self, path: str) -> dict[str, Any]:
        packed = lz4.frame.decompress(self._read(path))
        return dict(files.unpack(packed))

    def _read(self, path: str) -> bytes:
        try:
            content = (self._root / path).read_bytes()
        except OSError as error:
            raise Damaged(f"{self._root / path}: {error.strerror}") from None
        if checksum(content) != self.manifest["checksums"].get(path):
            raise Damaged(f"{self._root / path} does not match its checksum")
        return content
