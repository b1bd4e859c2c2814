"""Finds a Hugging Face model's files, and vets them before transformers reads any."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dopamine_lm.errors import UserError, did_you_mean
from dopamine_lm.lm import hub
from dopamine_lm.lm.architectures import read_architecture
from dopamine_lm.lm.families import FAMILIES, Family, Use, families_for, has_tensorflow_class
from dopamine_lm.lm.random_decoder import PREFIX, random_decoder
from dopamine_lm.utils.devices import require_device_memory

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KNOWN_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    MULTILINGUAL_MODEL,
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    SENTIMENT_MODEL,
    CHAT_MODEL,
)
_EXAMPLES = {
    Use.ENCODE: KNOWN_MODELS[0],
    Use.GENERATE: "distilbert/distilgpt2 or google/flan-t5-small",
    Use.CLASSIFY: SENTIMENT_MODEL,
    Use.ADAPT: CHAT_MODEL,
}
_WRAP_IT = (
    " To use another, load it in a Keras layer of your own, and bind that to DQNAgent.encoder. "
    "docs/reference/pretrained.md has an example for text and one for images."
)

GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
MODULES = "modules.json"  # sentence-transformers' list of what follows the transformer
# A model folder's digest covers these files. Saved runs store the digest, so this list must not change.
_FILES = (
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
_CHAT_FILES = (GENERATION_CONFIG, "chat_template.jinja")  # in the digest only for our own decoder
_POOLING_FILES = (MODULES, "*_Pooling/config.json", "*_Dense/config.json", "*_Dense/model.safetensors")
_FETCHED = (*_FILES, *_CHAT_FILES, *_POOLING_FILES, PREPROCESSOR_CONFIG)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    name: str  # a Hub name, an absolute path, or 'random:WIDTHxBLOCKS'
    revision: str  # a Hub commit, or a digest of the folder's files
    folder: Path
    config: dict[str, Any]
    use: Use

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    @property
    def runs_on_own_decoder(self) -> bool:
        return not has_tensorflow_class(self.config["model_type"], self.use)

    @property
    def reads_images(self) -> bool:
        return not self.runs_on_own_decoder and self.family.image_processor is not None

    def paths(self) -> list[Path]:
        return _matching(self.folder, (*_FILES, *_CHAT_FILES))

    def settings(self, file: str) -> dict[str, Any]:
        """Returns one of the folder's optional JSON files."""
        return _read_object(self.name, self.folder / file) if (self.folder / file).exists() else {}

    def listed(self, file: str) -> list[dict[str, Any]]:
        """Like `settings`, for a file that holds a list."""
        path = self.folder / file
        return _read_json(self.name, path, lambda items: [{**item} for item in items]) if path.exists() else []

    def has_own_output_layer(self) -> bool:
        """Whether the output layer is untied from the token embeddings. Compares tensors, as transformers 5 does."""
        if self.config.get("tie_word_embeddings") is False:
            return True
        output = self._tensor("lm_head.weight")
        embeddings = ("shared.weight", "transformer.wte.weight", "wte.weight")
        return output is not None and not np.array_equal(output, self._tensor(*embeddings))

    def _tensor(self, *names: str) -> Any:
        for path in sorted(self.folder.glob("model*.safetensors")):
            # A damaged file is reported later, when the model is loaded.
            with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "tf") as file:
                if found := set(names).intersection(file.keys()):
                    return file.get_tensor(next(iter(found)))
        return None


def find_model(name: str, revision: str | None, use: Use, with_pooling: bool = False) -> ModelFiles:
    """`with_pooling`, sentence-transformers' files count as part of the model."""
    folder = Path(name).expanduser()
    if name.startswith(PREFIX):
        folder = random_decoder(name)
        config = _vetted_config(name, folder, use)
        revision = name.lower()
    elif folder.is_dir():
        config = _vetted_config(name, folder, use)
        name = str(folder.resolve())
        pooling_files = _POOLING_FILES if with_pooling and (folder / MODULES).exists() else ()
        digest = _digest(folder, _digested(config["model_type"], use) + pooling_files)
        if revision not in (None, digest):
            raise UserError(
                f"The model in {name} is not the one that TransformerEncoder.revision names: its files have the "
                f"digest {digest}, not {revision}. Put that model back, or name the folder that holds it."
            )
        revision = digest
    else:
        hint = "" if name in KNOWN_MODELS else did_you_mean(name, KNOWN_MODELS)
        vet = functools.partial(_vetted_config, name, use=use)
        folder = hub.fetch(name, revision, _FETCHED, vet, hint, asks_for=[MODULES] if with_pooling else [])
        config = _vetted_config(name, folder, use)
        revision = folder.name
    if not any(folder.glob("model*.safetensors")):
        raise UserError(
            f"{name} has no model.safetensors, and other weight formats can run code as they load. "
            "Save it with save_pretrained(folder, safe_serialization=True)."
        )
    return ModelFiles(name, revision, folder, config, use)


def _vetted_config(name: str, folder: Path, use: Use) -> dict[str, Any]:
    if (folder / ADAPTER_CONFIG).exists() and not any(folder.glob("model*.safetensors")):
        base = _read_object(name, folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        raise UserError(
            f"{name} is a PEFT folder, which holds adapters and no model. Name its base, {base!r}, as the model, and "
            "this folder in Runner.init_from."
        )
    # Read as plain JSON, because transformers' Auto classes can run code for some model types (CVE-2026-5241).
    config = _read_object(name, folder / "config.json")
    model_type = config.get("model_type")
    fitting = families_for(use)
    if model_type not in fitting:
        fault = f"cannot {use.value}" if model_type in list(FAMILIES) else "is not supported"
        raise UserError(
            f"{name} is of the family {model_type!r}, which {fault} here. The families that can {use.value} are "
            f"{', '.join(fitting)}: for example {_EXAMPLES[use]}.{_WRAP_IT if use is Use.ENCODE else ''}"
        )
    if not has_tensorflow_class(model_type, use):  # before the weights are downloaded
        require_room(name, read_architecture(name, config).num_weights, bytes_per_weight=2)
    return config


def require_room(name: str, weights: int, bytes_per_weight: int) -> None:
    dtype = {2: "even in bfloat16", 4: "in float32"}[bytes_per_weight]
    advice = "Use a smaller model."
    if bytes_per_weight > 2:
        advice += " A frozen Llama, Qwen, Gemma or BLOOM takes half under dtype_policy = 'mixed_bfloat16'."
    require_device_memory(weights * bytes_per_weight, f"{name} has {weights:,} weights, which {dtype} take", advice)


def _read_object(name: str, path: Path) -> dict[str, Any]:
    return _read_json(name, path, lambda entries: {**entries})


def _read_json(name: str, path: Path, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{name} has no readable {path.name}: {error}") from None


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _digested(model_type: str, use: Use) -> tuple[str, ...]:
    if not has_tensorflow_class(model_type, use):
        return _FILES + _CHAT_FILES
    return (*_FILES, PREPROCESSOR_CONFIG) if FAMILIES[model_type].image_processor else _FILES


def _digest(folder: Path, patterns: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in _matching(folder, patterns):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:32]}"
