"""Reads and writes LoRA adapters as a folder of Hugging Face's PEFT."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.architectures import DECODERS, LINEAR_LAYERS
from dopamine_lm.lm.causal_model import LORA_SCALE
from dopamine_lm.lm.model_files import ADAPTER_CONFIG, ModelFiles

Adapters = Mapping[str, np.ndarray]  # such as '3/q.a', [inputs, rank], and '3/q.b', [rank, outputs]

_WEIGHTS = "adapter_model.safetensors"
_OUR_LAYERS = {names[layer]: layer for names in DECODERS.values() for layer in LINEAR_LAYERS if layer in names}
_KEY = re.compile(r".*?\.(?:layers|h)\.(?P<block>\d+)\.(?P<module>.+)\.lora_(?P<matrix>[AB])\.weight")
# Each of these computes something other than W + scale * B A.
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # as values of init_lora_weights


class PeftFolder(NamedTuple):
    base_model: str
    adapters: Adapters  # scaled as ours are


def write_adapters(files: ModelFiles, adapters: Adapters, folder: Path) -> None:
    family = files.config["model_type"]
    names = DECODERS[family]
    body = "transformer" if family in ("bloom", "gpt2") else "model"
    tensors = {}
    blocks = set()
    modules = set()
    for name, value in adapters.items():
        block, layer, matrix = re.split("[/.]", name)
        path = f"base_model.model.{body}.{names['blocks']}.{block}.{names[layer]}"
        tensors[f"{path}.lora_{matrix.upper()}.weight"] = np.ascontiguousarray(value.T)
        blocks.add(int(block))
        modules.add(names[layer].rpartition(".")[2])
    rank = next(len(value) for name, value in adapters.items() if name.endswith(".b"))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": files.name,
        "revision": files.revision if re.fullmatch("[0-9a-f]{40}", files.revision) else None,
        "r": rank,
        "lora_alpha": round(LORA_SCALE * rank),
        "target_modules": sorted(modules),
        "layers_to_transform": sorted(blocks),
        "layers_pattern": names["blocks"],
        "fan_in_fan_out": family == "gpt2",
        "bias": "none",
        "inference_mode": True,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    safetensors.numpy.save_file(tensors, folder / _WEIGHTS, {"format": "pt"})


def read_adapters(folder: Path) -> PeftFolder:
    config = _read_config(folder)
    if not (folder / _WEIGHTS).exists():
        raise UserError(f"it has no {_WEIGHTS}, and other formats can run code. Save it with safe_serialization=True")
    try:
        with safetensors.safe_open(folder / _WEIGHTS, "tf") as file:
            tensors = {key: tf.cast(file.get_tensor(key), tf.float32).numpy() for key in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{_WEIGHTS} cannot be read: {error}") from None
    adapters = {}
    for key, value in tensors.items():
        found = _KEY.fullmatch(key)
        if not (found and found["module"] in _OUR_LAYERS and value.ndim == 2):
            raise UserError(
                f"it has {key}, and we adapt only the blocks' linear layers. Merge it with PEFT's merge_and_unload, "
                "and name the result as the model"
            )
        ours = value.T
        if found["matrix"] == "B":
            rank = len(ours)
            scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
            ours = ours * (scale / LORA_SCALE)
        adapters[f"{found['block']}/{_OUR_LAYERS[found['module']]}.{found['matrix'].lower()}"] = ours
    if not adapters:
        raise UserError(f"{_WEIGHTS} is empty")
    return PeftFolder(str(config.get("base_model_name_or_path")), adapters)


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        config = {**json.loads((folder / ADAPTER_CONFIG).read_bytes())}
        config["lora_alpha"] = float(config.get("lora_alpha", 8))  # PEFT's default
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"its {ADAPTER_CONFIG} cannot be read: {error}") from None
    unfit = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type") != "LORA":
        unfit.append("peft_type")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        unfit.append("init_lora_weights")
    if unfit:
        raise UserError(
            f"it has {unfit[0]} = {config.get(unfit[0])!r}, and we read plain LoRA. Merge it with PEFT's "
            "merge_and_unload, and name the result as the model"
        )
    return config
