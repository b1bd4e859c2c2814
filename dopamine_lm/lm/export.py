"""Writes a model, with LoRA adapters merged into its weights, as an ordinary Hugging Face folder."""

import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

from dopamine_lm.lm.architectures import read_architecture
from dopamine_lm.lm.causal_model import LORA_SCALE
from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.weight_files import INDEX, WeightFiles, pytorch_name
from dopamine_lm.utils.output_files import written_whole


def export_merged(files: ModelFiles, adapters: Mapping[str, np.ndarray], output: Path) -> None:
    """The weights are float32, because bfloat16 would round much of the adapters' change away."""
    tensors, stored = read_architecture(files.name, files.config).tensors, WeightFiles(files)
    adapted = {tensors[name].name: name for name in tensors if f"{name}.a" in adapters}

    def merged(stored_name: str) -> np.ndarray:
        value = stored.read(stored_name)
        value = (tf.cast(value, tf.float32) if value.dtype.is_floating else value).numpy()
        if name := adapted.get(stored_name):
            change = LORA_SCALE * adapters[f"{name}.a"] @ adapters[f"{name}.b"]
            value = value + (change.T if tensors[name].is_transposed else change)
        return np.asarray(value, order="C")

    with written_whole(output) as folder:
        folder.mkdir()
        for path in files.paths():
            if not path.name.endswith((".safetensors", INDEX)):
                shutil.copyfile(path, folder / path.name)
        config = {**files.config, "torch_dtype": "float32", "dtype": "float32"}  # transformers 4 and 5 read one each
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        weight_map, size = dict[str, str](), 0
        for path, shard in itertools.groupby(stored.places.items(), lambda item: item[1][0]):
            weights = {pytorch_name(key): merged(name) for name, (_, key) in shard}
            (folder / path.name).write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
            weight_map |= dict.fromkeys(weights, path.name)
            size += sum(array.nbytes for array in weights.values())
        if not (folder / "model.safetensors").exists():
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
