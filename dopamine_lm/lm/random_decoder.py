"""A small Qwen3 with random weights and a token for each byte, for tasks that need no pretraining and no download."""

import atexit
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from dopamine_lm.errors import UserError
from dopamine_lm.lm.architectures import read_architecture

PREFIX = "random:"
_HEAD_WIDTH = 16
_WIDEST = 1024
_DEEPEST = 24
_END = "<|end|>"
# What adds to the hidden state starts small, so that the adapters soon outweigh it. The output layer never learns, and
# must be large enough to make a token near certain.
_SCALES = {"embeddings": 0.5, "o": 0.1, "down": 0.1, "output": 2.0}
_QUERY_GAIN = 1.5  # attention scores then reach 6 either way, enough to pick out one token


@functools.cache
def random_decoder(name: str) -> Path:
    """Writes the model 'random:WIDTHxBLOCKS' to a temporary folder. Stored runs rely on its weights never changing."""
    sizes = re.fullmatch(r"(\d{1,9})x(\d{1,9})", name.removeprefix(PREFIX).lower())
    width = int(sizes[1]) if sizes else 0
    blocks = int(sizes[2]) if sizes else 0
    if width % _HEAD_WIDTH or not (0 < width <= _WIDEST and 0 < blocks <= _DEEPEST):
        raise UserError(
            f"{name!r} should be like 'random:64x2': a width that is a multiple of {_HEAD_WIDTH} up to {_WIDEST}, "
            f"and up to {_DEEPEST} blocks."
        )
    config = {
        "model_type": "qwen3",  # it norms queries and keys, without which attention saturates and stops learning
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": blocks,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": width // _HEAD_WIDTH,
        "head_dim": _HEAD_WIDTH,
        "max_position_embeddings": 4096,
        "vocab_size": 257,
        "bos_token_id": None,
        "eos_token_id": 256,
        "tie_word_embeddings": False,
    }
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(_weights(name, config), folder / "model.safetensors", {"format": "pt"})
    _save_tokenizer(folder)
    return folder


def _weights(name: str, config: dict) -> dict[str, np.ndarray]:
    rng = np.random.RandomState(0)  # NumPy promises never to change this generator
    weights = {}
    for ours, tensor in sorted(read_architecture(name, config).tensors.items()):
        if ours.endswith("norm"):
            gain = _QUERY_GAIN if ours.endswith("q_norm") else 1.0
            value = np.full(tensor.shape, gain)
        else:
            layer = ours.rpartition("/")[2]
            scale = _SCALES.get(layer, 1.0) / np.sqrt(tensor.shape[-1])
            value = scale * rng.standard_normal(tensor.shape)
        key = tensor.name if ours == "output" else f"model.{tensor.name}"
        weights[key] = value.astype(np.float32)
    return weights


def _save_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
