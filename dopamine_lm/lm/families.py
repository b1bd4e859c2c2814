"""Which Hugging Face model families serve which use, and the facts of those that transformers has in TensorFlow."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from dopamine_lm.config import state
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.architectures import DECODERS


class Use(enum.Enum):
    """What a model is opened for. The value completes a message."""

    ENCODE = "encode text or images"
    GENERATE = "generate text"
    CLASSIFY = "classify text"
    ADAPT = "take LoRA adapters"


@dataclasses.dataclass(frozen=True)
class Family:
    """What we need to know of a family that transformers has in TensorFlow."""

    model_classes: dict[Use, str]
    layers_key: str  # this field and the next two are keys of config.json
    width_key: str
    positions_key: str | None  # None where positions are relative
    block_prefix: str  # precedes a block's number in the names of its variables
    final_norm: str | None = None  # the name of the normalization layer after the last block
    _: dataclasses.KW_ONLY
    reserved_positions: int = 0
    # Entries of config.json that change PyTorch's arithmetic and that the TF class ignores, with the value it assumes.
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Parts of the TF class's tensor names, with what PyTorch may have saved in their place.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    branches_on_length: bool = False  # in Python, which fails where the length is a tensor
    image_processor: str | None = None  # of a family that reads images, for a model whose files name none
    has_class_token: bool = False  # if so, an image's features are that token's state, and else the pooler's output


def _like_bert(stem: str) -> dict[Use, str]:
    return {Use.ENCODE: f"TF{stem}Model", Use.CLASSIFY: f"TF{stem}ForSequenceClassification"}


def _for_images(stem: str, processor: str, *facts: Any, **more: Any) -> Family:
    return Family({Use.ENCODE: f"TF{stem}Model"}, *facts, image_processor=processor, **more)


_BERT = ("num_hidden_layers", "hidden_size", "max_position_embeddings", "layer_._")
_ABSOLUTE = {"position_embedding_type": "absolute"}
_ROBERTA = {**_ABSOLUTE, "pad_token_id": 1}  # RoBERTa's position ids are offset by the padding id
_DEBERTA_V2_NAMES = {".pos_proj.": ".pos_key_proj.", ".pos_q_proj.": ".pos_query_proj."}
_VIT = ("num_hidden_layers", "hidden_size", None, "layer_._", "layernorm")
_CLIP = ("num_hidden_layers", "hidden_size", None, "layers_._", "post_layernorm")
_STAGES = ("depths", "hidden_sizes", None, "stages.")
FAMILIES = {
    "bert": Family(_like_bert("Bert"), *_BERT, assumed=_ABSOLUTE),
    "distilbert": Family(_like_bert("DistilBert"), "n_layers", "dim", "max_position_embeddings", "layer_._"),
    "roberta": Family(_like_bert("Roberta"), *_BERT, reserved_positions=2, assumed=_ROBERTA),
    "xlm-roberta": Family(_like_bert("XLMRoberta"), *_BERT, reserved_positions=2, assumed=_ROBERTA),
    "camembert": Family(_like_bert("Camembert"), *_BERT, reserved_positions=2, assumed=_ROBERTA),
    "mpnet": Family(_like_bert("MPNet"), *_BERT, reserved_positions=2),
    # ALBERT's blocks share their weights, in groups. Most have one group.
    "albert": Family(
        _like_bert("Albert"), "num_hidden_groups", *_BERT[1:3], "albert_layer_groups_._", assumed=_ABSOLUTE
    ),
    "electra": Family(_like_bert("Electra"), *_BERT, assumed=_ABSOLUTE),
    "deberta": Family(_like_bert("Deberta"), *_BERT, assumed={"talking_head": False}, branches_on_length=True),
    "deberta-v2": Family(_like_bert("DebertaV2"), *_BERT, renamed=_DEBERTA_V2_NAMES, branches_on_length=True),
    "gpt2": Family(
        {Use.ENCODE: "TFGPT2Model", Use.GENERATE: "TFGPT2LMHeadModel"},
        "n_layer",
        "n_embd",
        "n_positions",
        "h_._",
        "ln_f",
        assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "t5": Family(
        {Use.ENCODE: "TFT5EncoderModel", Use.GENERATE: "TFT5ForConditionalGeneration"},
        "num_layers",
        "d_model",
        None,
        "block_._",
        "final_layer_norm",
        assumed={"is_decoder": False},
    ),
    "vit": _for_images("ViT", "ViT", *_VIT, assumed={"qkv_bias": True}, has_class_token=True),
    "resnet": _for_images("ResNet", "ConvNext", *_STAGES, assumed={"downsample_in_bottleneck": False}),
    "convnext": _for_images("ConvNext", "ConvNext", *_STAGES, "convnext/layernorm"),
    "clip": _for_images("CLIPVision", "CLIP", *_CLIP),
    "clip_vision_model": _for_images("CLIPVision", "CLIP", *_CLIP, renamed={"vision_model.": ""}),
}

OVERFLOW_FLOAT16 = ("t5", "gemma3_text", "bloom")

_ACTIVATION_KEYS = ("hidden_act", "activation", "activation_function", "dense_act_fn")


def has_tensorflow_class(model_type: str, use: Use) -> bool:
    return model_type in FAMILIES and use in FAMILIES[model_type].model_classes


def families_for(use: Use) -> list[str]:
    """Our own decoder serves every use, wherever transformers has no class."""
    return [kind for kind in {**FAMILIES, **DECODERS} if kind in DECODERS or has_tensorflow_class(kind, use)]


def refuse_for_new_runs(revision: str, message: str) -> None:
    """Refuses a model that we would compute otherwise than PyTorch does, unless the open run has trained with it."""
    if repr(revision) not in state.resumed.values():
        raise UserError(message)
    warn(f"{message} This run has trained with it so, and goes on as it was.")


def require_honoured(name: str, revision: str, config: Any) -> None:
    """Refuses a transformers config under which the TF class would compute something else than PyTorch does."""
    from transformers.activations_tf import ACT2FN

    assumed: dict[str, Any] = {**FAMILIES[config.model_type].assumed, "pruned_heads": {}, "quantization_config": None}
    for key, value in assumed.items():
        found = getattr(config, key, value)
        if found != value and (found or value):
            refuse_for_new_runs(
                revision, f"{name} has {key} = {found!r} in its config.json, and we can compute only {value!r}."
            )
    for key in _ACTIVATION_KEYS:
        found = getattr(config, key, "relu")
        if found not in list(ACT2FN):
            raise UserError(f"{name} has {key} = {found!r} in its config.json, and we have only {', '.join(ACT2FN)}.")
