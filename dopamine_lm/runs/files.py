"""Durable file writes, and the format of checkpoint files: arrays and JSON together in safetensors."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

PARTIAL = ".partial"  # marks a file or folder that is still being written


def write_durably(path: Path, content: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes a folder's entries survive a power cut. Windows has no call for that."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(PARTIAL)  # TensorBoard would pick up a name that contains the event file's
    write_durably(partial, content)
    partial.replace(path)
    sync_folder(path.parent)


def pack(tree: Any) -> bytes:
    """Serializes JSON values with NumPy arrays among them."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        key = str(len(arrays))
        arrays[key] = np.require(array, requirements="C")
        return {"$array": key}

    text = json.dumps(tree, default=set_aside)
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    return safetensors.numpy.save(arrays)


def unpack(content: bytes) -> Any:
    arrays = safetensors.numpy.load(content)

    def put_back(item: dict[str, Any]) -> Any:
        return arrays[item["$array"]] if "$array" in item else item

    return json.loads(arrays["json"].tobytes(), object_hook=put_back)
