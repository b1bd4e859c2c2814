"""A pretrained Hugging Face model behind a small interface: tokens in, hidden states and variables out."""

import os

from dopamine_lm.config import parts
from dopamine_lm.errors import UserError
from dopamine_lm.lm.causal_backbone import CausalBackbone
from dopamine_lm.lm.families import OVERFLOW_FLOAT16, Use
from dopamine_lm.lm.model_files import ModelFiles, find_model
from dopamine_lm.lm.transformers_backbone import TransformersBackbone

# Both have the same attributes and methods. Their weights load on first use, so the target network of a frozen
# encoder never holds a copy.
Backbone = CausalBackbone | TransformersBackbone


def open_backbone(files: ModelFiles, max_length: int | None, dtype_policy: str, frozen: bool = False) -> Backbone:
    """A model that is `frozen` may keep its weights in the policy's smaller dtype."""
    if dtype_policy == "mixed_float16" and files.config["model_type"] in OVERFLOW_FLOAT16:
        raise UserError(f"{files.name} overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'.")
    if files.runs_on_own_decoder:
        return CausalBackbone(files, max_length, dtype_policy, frozen)
    return TransformersBackbone(files, max_length, dtype_policy)


def require_layers(backbone: Backbone, trainable_layers: int | str) -> int | None:
    """Returns how many top blocks learn, or None for the whole model."""
    if isinstance(trainable_layers, str):
        return None
    if trainable_layers > backbone.num_layers:
        raise UserError(
            f"TransformerEncoder.trainable_layers is {trainable_layers}, and {backbone.name} has {backbone.num_layers}."
        )
    return trainable_layers


def recorded_model(
    part: str, model_name: str | os.PathLike[str], revision: str | None, use: Use, with_pooling: bool = False
) -> ModelFiles:
    """Finds the model that a part names, at the revision that a continued run had, and records what it got."""
    name = os.fspath(model_name)
    if name == parts.resumed_value(part, "model_name"):
        revision = revision or parts.resumed_value(part, "revision")
    files = find_model(name, revision, use, with_pooling)
    parts.record(part, "model_name", files.name)
    parts.record(part, "revision", files.revision)
    return files
