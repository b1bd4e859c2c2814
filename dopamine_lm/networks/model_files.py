"""Finds a Hugging Face model's files, and vets them before transformers reads any."""

import dataclasses
import enum
import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils

from dopamine_lm.errors import UserError, did_you_mean


class Use(enum.Enum):
    ENCODE = "encode text"
    GENERATE = "generate text"
    CLASSIFY = "classify text"


@dataclasses.dataclass(frozen=True)
class Family:
    model_classes: dict[Use, str]
    layers_key: str  # these three name entries of config.json
    width_key: str
    positions_key: str | None  # None where positions are relative
    block_prefix: str  # before a block's number in a variable's name
    final_norm: str | None = None  # a layer after the last block
    reserved_positions: int = 0
    bears_float16: bool = True


def _like_bert(stem: str) -> dict[Use, str]:
    return {Use.ENCODE: f"TF{stem}Model", Use.CLASSIFY: f"TF{stem}ForSequenceClassification"}


_BERT = ("num_hidden_layers", "hidden_size", "max_position_embeddings", "layer_._")
FAMILIES = {
    "bert": Family(_like_bert("Bert"), *_BERT),
    "distilbert": Family(_like_bert("DistilBert"), "n_layers", "dim", "max_position_embeddings", "layer_._"),
    "roberta": Family(_like_bert("Roberta"), *_BERT, reserved_positions=2),
    "xlm-roberta": Family(_like_bert("XLMRoberta"), *_BERT, reserved_positions=2),
    "gpt2": Family(
        {Use.ENCODE: "TFGPT2Model", Use.GENERATE: "TFGPT2LMHeadModel"},
        "n_layer",
        "n_embd",
        "n_positions",
        "h_._",
        "ln_f",
    ),
    "t5": Family(
        {Use.ENCODE: "TFT5EncoderModel", Use.GENERATE: "TFT5ForConditionalGeneration"},
        "num_layers",
        "d_model",
        None,
        "block_._",
        "final_layer_norm",
        bears_float16=False,
    ),
}

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KNOWN_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    MULTILINGUAL_MODEL,
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    SENTIMENT_MODEL,
)
_EXAMPLES = {
    Use.ENCODE: KNOWN_MODELS[0],
    Use.GENERATE: "distilbert/distilgpt2 or google/flan-t5-small",
    Use.CLASSIFY: SENTIMENT_MODEL,
}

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


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    name: str  # a Hub name or an absolute path
    revision: str  # a Hub commit, or a digest of the folder's files
    folder: Path
    config: dict[str, Any]
    use: Use

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]


class _NoBar(huggingface_hub.utils.tqdm):
    """Hides the count of files, which shows even when all are cached. A real download has its own bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def find_model(name: str, revision: str | None, use: Use) -> ModelFiles:
    folder = Path(name).expanduser()
    if folder.is_dir():
        name, config, digest = str(folder.resolve()), _vetted_config(name, folder, use), _digest(folder)
        if revision not in (None, digest):
            raise UserError(
                f"The model in {name} is not the one that TransformerEncoder.revision names: its files have the "
                f"digest {digest}, not {revision}. Put that model back, or name the folder that holds it."
            )
        revision = digest
    else:
        # The configuration alone comes first, so that an unsupported model costs no download.
        folder = _download(name, revision, ["config.json"])
        config, revision = _vetted_config(name, folder, use), folder.name
        _download(name, revision, list(_FILES))
    if not any(folder.glob("model*.safetensors")):
        raise UserError(
            f"{name} has no model.safetensors, and other weight formats can run code as they load. "
            "Save it with save_pretrained(folder, safe_serialization=True)."
        )
    return ModelFiles(name, revision, folder, config, use)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_NoBar)
        )
    except (OSError, ValueError) as error:
        suggestion = "" if name in KNOWN_MODELS else did_you_mean(name, KNOWN_MODELS)
        at = f" at revision {revision}" if revision else ""
        raise UserError(
            f"The model {name!r}{at} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({type(error).__name__}).{suggestion} Check the name and the connection."
        ) from None


def _vetted_config(name: str, folder: Path, use: Use) -> dict[str, Any]:
    # As plain JSON: a model_type that transformers' Auto classes act on can run code (CVE-2026-5241).
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{name} has no readable config.json: {error}") from None
    model_type = config.get("model_type") if isinstance(config, dict) else None
    fitting = [kind for kind, family in FAMILIES.items() if use in family.model_classes]
    if model_type not in fitting:
        fault = f"cannot {use.value}" if model_type in list(FAMILIES) else "is not supported"
        raise UserError(
            f"{name} is of the family {model_type!r}, which {fault} here. The families that can {use.value} are "
            f"{', '.join(fitting)}: for example {_EXAMPLES[use]}."
        )
    return dict(config)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:32]}"
