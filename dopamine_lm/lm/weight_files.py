"""Reads a model's safetensors files, one tensor at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.model_files import ModelFiles

INDEX = "model.safetensors.index.json"
OUTPUT_LAYER = "lm_head.weight"
_AS_PYTORCH = {"_._": ".", "/gamma:0": ".weight", "/embeddings:0": ".weight", "/beta:0": ".bias", ":0": "", "/": "."}


class WeightFiles:
    """Knows each tensor by PyTorch's name for it, without the leading 'model.' or 'transformer.'."""

    def __init__(self, files: ModelFiles) -> None:
        self._model_name = files.name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.places: dict[str, tuple[Path, str]] = {}  # the file, and the name there
        for path in _paths(files):
            with self._opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    name = re.sub(r"^(model|transformer)\.", "", pytorch_name(key))
                    shape = tuple(file.get_slice(key).get_shape())
                    # TensorFlow's GPT-2 saves a bias as a row.
                    self.shapes[name] = shape[-1:] if key.endswith("bias:0") else shape
                    self.places[name] = (path, key)

    def read(self, name: str) -> tf.Tensor:
        path, key = self.places[name]
        with self._opened(path) as file:
            return tf.reshape(file.get_tensor(key), self.shapes[name])

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether the files have both tensors, with the same values."""
        if first not in self.shapes or second not in self.shapes:
            return False
        return np.array_equal(self.read(first), self.read(second))

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with safetensors.safe_open(path, "tf") as file:
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"The weights of {self._model_name} cannot be loaded: {path.name}: {error}") from None


def pytorch_name(key: str) -> str:
    """Translates the names in a file that transformers saved from TensorFlow."""
    for theirs, ours in _AS_PYTORCH.items():
        key = key.replace(theirs, ours)
    return key


def _paths(files: ModelFiles) -> list[Path]:
    """Chooses as transformers does, because a folder that was saved twice can hold stale shards."""
    single = files.folder / "model.safetensors"
    if single.exists() or not (files.folder / INDEX).exists():
        return [single]
    listed = files.settings(INDEX).get("weight_map")
    shards = set(map(str, listed.values())) if isinstance(listed, dict) else ()
    return [files.folder / Path(shard).name for shard in sorted(shards)]
