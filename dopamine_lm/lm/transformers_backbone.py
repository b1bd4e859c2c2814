"""The backbone of the text families that transformers implements in TensorFlow."""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from dopamine_lm.lm.footprint import Footprint
from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.tokenizer import Tokenizer
from dopamine_lm.lm.transformers_model import TransformersModel, forward
from dopamine_lm.lm.truncation import length_limit


class TransformersBackbone(TransformersModel):
    """A model of transformers' own that reads text, with its tokenizer."""

    def __init__(self, files: ModelFiles, max_length: int | None, dtype_policy: str) -> None:
        super().__init__(files, dtype_policy)
        family = files.family
        self.vocabulary_size = self.config.vocab_size
        positions = None
        if family.positions_key:
            positions = getattr(self.config, family.positions_key) - family.reserved_positions
        self.footprint = Footprint(
            weight_bytes=4 * self.num_weights,
            blocks=self.num_layers,
            width=self.width,
            heads=self.config.num_attention_heads,
            key_width=self.width,
            vocabulary_size=self.vocabulary_size,
        )
        self.limit = length_limit(files, max_length, positions, self.footprint)
        self.max_length = self.limit.tokens
        self.tokenizer = Tokenizer(files, self.config, self.max_length)

    @property
    def token_embeddings(self) -> tf.Variable:
        return self.model.get_input_embeddings().embeddings

    def hidden_states(self, tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Maps [batch, length] to float32 [batch, length, width]. Padding goes on the right."""
        # Dropout stays off: its randomness is stateful, so no checkpoint could restore it.
        outputs = self._forward(input_ids=tokens, attention_mask=tf.cast(mask, tf.int32), training=False)
        return tf.cast(outputs["last_hidden_state"], tf.float32)

    def class_logits(self, tokens: tf.Tensor, types: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Maps [batch, length] to a classifier's [batch, labels]. `types` tells the two texts of a pair apart."""
        segments = {"token_type_ids": types} if getattr(self.config, "type_vocab_size", 0) > 1 else {}
        return self._forward(input_ids=tokens, attention_mask=mask, **segments)["logits"]

    @functools.cached_property
    def _forward(self) -> Callable[..., Mapping[str, tf.Tensor]]:
        model = self.model
        if self.files.family.needs_autograph:
            return tf.function(lambda **inputs: {**model(**inputs, return_dict=True)})
        return functools.partial(forward, model)
