"""Writes a tuned model as an ordinary Hugging Face folder, or its adapters as a PEFT folder."""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.architectures import read_architecture
from dopamine_lm.lm.causal_model import LORA_SCALE
from dopamine_lm.lm.model_files import GENERATION_CONFIG, ModelFiles
from dopamine_lm.lm.peft import Adapters, write_adapters
from dopamine_lm.lm.weight_files import INDEX, OUTPUT_LAYER, WeightFiles, pytorch_name
from dopamine_lm.utils.output_files import written_whole

_BYTES_PER_WEIGHT = 4


class Usage(NamedTuple):
    """How a run has used its model, where that may differ from what the model's own files say."""

    chat_template: str | None
    generation_config: Mapping[str, Any]


def export_adapters(files: ModelFiles, adapters: Adapters, usage: Usage, output: Path) -> None:
    with written_whole(output) as folder:
        folder.mkdir()
        _write_tokenizer_and_usage(files, usage, folder)
        write_adapters(files, adapters, folder)


def export_merged(files: ModelFiles, adapters: Adapters, usage: Usage, output: Path) -> None:
    """The weights are float32, because bfloat16 would round much of the adapters' change away."""
    tensors = read_architecture(files.name, files.config).tensors
    stored = WeightFiles(files)
    adapted = {tensors[name].name: name for name in tensors if f"{name}.a" in adapters}
    stored_names = {pytorch_name(key): name for name, (_, key) in stored.places.items()}
    if "output" not in tensors and stored.are_equal(OUTPUT_LAYER, tensors["embeddings"].name):
        _, output_key = stored.places[OUTPUT_LAYER]
        del stored_names[pytorch_name(output_key)]  # the config ties it

    def merged(key: str) -> np.ndarray:
        value = tf.cast(stored.read(stored_names[key]), tf.float32)
        if name := adapted.get(stored_names[key]):
            change = LORA_SCALE * adapters[f"{name}.a"] @ adapters[f"{name}.b"]
            value += change if tensors[name].is_transposed else change.T
        return np.asarray(value)

    with written_whole(output) as folder:
        folder.mkdir()
        _write_tokenizer_and_usage(files, usage, folder)
        config = {**files.config, "torch_dtype": "float32", "dtype": "float32"}  # transformers 4 and 5 read one each
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        shapes = {key: stored.shapes[name] for key, name in stored_names.items()}
        _write_safetensors(folder / "model.safetensors", shapes, merged)


def _write_tokenizer_and_usage(files: ModelFiles, usage: Usage, folder: Path) -> None:
    for path in files.paths():
        if path.name != "config.json" and not path.name.endswith((".safetensors", INDEX)):
            shutil.copyfile(path, folder / path.name)
    own = {name: value for name, value in files.settings(GENERATION_CONFIG).items() if name.endswith("_token_id")}
    (folder / GENERATION_CONFIG).write_text(json.dumps(own | dict(usage.generation_config), indent=2))
    if usage.chat_template:  # transformers reads the first of these, and llama.cpp's converter the second
        (folder / "chat_template.jinja").write_text(usage.chat_template, encoding="utf-8")
        settings = files.settings("tokenizer_config.json") | {"chat_template": usage.chat_template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _write_safetensors(path: Path, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray]) -> None:
    """Writes float32 tensors one at a time. The library's own writer needs them all in memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, shape in shapes.items():
        end = start + _BYTES_PER_WEIGHT * math.prod(shape)
        entries[key] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the tensors
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little"))
        file.write(header)
        for key in shapes:
            file.write(np.ascontiguousarray(read(key), "<f4").data)
