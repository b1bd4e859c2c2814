"""The backbone of the text families that transformers implements in TensorFlow."""

from collections.abc import Mapping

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
        if self.config.model_type == "deberta":
            _mend_deberta()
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

    def _forward(self, **inputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        model = self.model
        if self.files.family.branches_on_length and None in inputs["input_ids"].shape:
            return tf.function(lambda: {**model(**inputs, return_dict=True)})()  # with AutoGraph
        return forward(model, **inputs)


def _mend_deberta() -> None:
    """Replaces its gather by an equal one. The original branches on a tensor's rank, which XLA cannot compile."""
    from transformers.models.deberta import modeling_tf_deberta

    def gather(tensor: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
        order = [0, 1, 2, 3] if axis == -1 else [0, 1, 3, 2]
        gathered = tf.gather(tf.transpose(tensor, order), tf.transpose(indices, order), batch_dims=3)
        return tf.transpose(gathered, order)

    modeling_tf_deberta.torch_gather = gather
