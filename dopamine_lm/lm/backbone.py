"""A pretrained Hugging Face model behind a small interface: tokens in, hidden states and variables out."""

from typing import Any, Protocol

import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.causal_backbone import CausalBackbone
from dopamine_lm.lm.families import OVERFLOW_FLOAT16
from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.tokenizer import Tokenizer
from dopamine_lm.lm.transformers_backbone import TransformersBackbone


class Backbone(Protocol):
    """The weights load on first use, so the target network of a frozen encoder never holds a copy."""

    name: str
    config: Any  # transformers' config object
    width: int
    vocabulary_size: int
    num_layers: int  # when an encoder-decoder generates, the decoder's
    max_length: int
    has_encoder: bool
    tokenizer: Tokenizer

    @property
    def model(self) -> Any: ...

    @property
    def token_embeddings(self) -> tf.Variable: ...

    def hidden_states(self, tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Maps [batch, length] to float32 [batch, length, width]. Padding goes on the right."""

    def class_logits(self, tokens: tf.Tensor, types: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Maps [batch, length] to a classifier's [batch, labels]. `types` tells the two texts of a pair apart."""

    def top_variables(self, layers: int | None) -> dict[str, tf.Variable]:
        """Returns the variables of the last `layers` blocks, or with None all the model's variables."""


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
