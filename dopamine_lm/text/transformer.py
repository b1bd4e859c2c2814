"""Encodes text with a pretrained transformer. A frozen one runs before replay, and a trainable one in each update."""

import functools
import os
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config import parts
from dopamine_lm.config.values import Count, PositiveCount
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone, recorded_model, require_layers
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import KNOWN_MODELS, MULTILINGUAL_MODEL
from dopamine_lm.networks.pooling import Standardize, masked_mean
from dopamine_lm.text.hashing import hash_vector
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING

DtypePolicy = Literal["float32", "mixed_bfloat16", "mixed_float16"]

_MOST_TOKENS = 2048  # in a batch, which bounds its memory
_MOST_PADDING = 64  # tokens in a batch; more would cost more than another call does
_HASH_SHARE = 0.5  # relative to an embedding's spread; about as much as changing one word


@parts.configurable("use")
class TransformerEncoder(keras.layers.Layer):
    """The mean of a Hugging Face model's last hidden states.

    Args:
        model_name: a Hub name or a folder.
        revision: a Hub commit or tag. The run records the one that it got, and continues with it.
        trainable_layers: how many of the top blocks learn. 'all' trains the embeddings too.
        max_length: in tokens; a longer text loses its beginning. None is the model's limit, up to 512.
        dtype_policy: what the transformer computes in. Its output is float32.
        use: no setting. An agent that writes opens the model for that, and takes only the `backbone`.
    """

    def __init__(
        self,
        model_name: str | os.PathLike = KNOWN_MODELS[0],
        revision: str | None = None,
        trainable_layers: Count | Literal["all"] = 0,
        max_length: PositiveCount | None = None,
        dtype_policy: DtypePolicy = "float32",
        use: Use = Use.ENCODE,
    ) -> None:
        self.frozen = trainable_layers == 0
        # The policy tells the learner whether to scale the loss, which a frozen model does not need.
        super().__init__(dtype="float32" if self.frozen else dtype_policy, autocast=False)
        if use is not Use.ENCODE and dtype_policy == "mixed_float16":
            raise UserError("Generation overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'.")
        self.files = recorded_model("TransformerEncoder", model_name, revision, use)
        self.new_backbone = functools.partial(open_backbone, self.files, max_length, dtype_policy)
        self.backbone = self.new_backbone(frozen=self.frozen or use is not Use.ENCODE)
        self.trainable_layers = require_layers(self.backbone, trainable_layers)
        self._warn_once = WarnOnce()
        self.standardize = Standardize(adapts=self.frozen)
        self._embed_batch = tf.function(self._embed, [tf.TensorSpec([None, None], tf.int32)], autograph=False)

    @property
    def description(self) -> str:
        return self.backbone.name

    @property
    def prepares_in_batches(self) -> bool:
        """Whether `prepare_all` does what `prepare` does. A subclass may have replaced that alone."""
        return type(self).prepare is TransformerEncoder.prepare

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        return {} if self.frozen else self.backbone.top_variables(self.trainable_layers)

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        return self.prepare_all([text])[0]

    def prepare_all(self, texts: list[str]) -> list[tuple[np.ndarray, bool]]:
        tokenized = [self.backbone.tokenizer.tokenize(text) for text in texts]
        legible = [self._is_legible(text, tokens) for text, (tokens, _) in zip(texts, tokenized, strict=True)]
        if not self.frozen:
            return tokenized
        embeddings = self._embed_all([tokens for tokens, _ in tokenized])
        for text, embedding, is_legible in zip(texts, embeddings, legible, strict=True):
            if not np.isfinite(embedding).all():
                raise UserError(
                    f"The transformer gave NaN or infinity for {text[:80]!r}. "
                    "Set TransformerEncoder.dtype_policy to 'mixed_bfloat16' or 'float32'."
                )
            if not is_legible:
                embedding += _HASH_SHARE * embedding.std() * hash_vector(text, len(embedding))
        return [(embedding, truncated) for embedding, (_, truncated) in zip(embeddings, tokenized, strict=True)]

    def call(self, prepared: tf.Tensor, training: bool = False) -> tf.Tensor:
        embeddings = prepared if self.frozen else self._embed(prepared[:, : self.backbone.max_length])
        return self.standardize(embeddings, training=training)

    def _embed(self, tokens: tf.Tensor) -> tf.Tensor:
        mask = tokens != PADDING
        states = self.backbone.hidden_states(tf.maximum(tokens, 0), mask)
        return masked_mean(states, mask)

    def _embed_all(self, texts: list[np.ndarray]) -> np.ndarray:
        embeddings = np.empty((len(texts), self.backbone.width), np.float32)
        for indices in _batches_by_length([len(tokens) for tokens in texts]):
            longest = len(texts[indices[0]])
            batch = np.full((len(indices), longest), PADDING, np.int32)
            for row, index in zip(batch, indices, strict=True):
                row[: len(texts[index])] = texts[index]
            with reporting_exhaustion("Lower TransformerEncoder.max_length, or use a smaller model."):
                embeddings[indices] = self._embed_batch(batch).numpy()
        return embeddings

    def _is_legible(self, text: str, tokens: np.ndarray) -> bool:
        is_legible = not self.backbone.tokenizer.has_unknown_words(tokens)
        if not is_legible:
            fate = "are told apart by a hash, without their meaning" if self.frozen else "can look the same to it"
            advice = f"For other languages, set TransformerEncoder.model_name = '{MULTILINGUAL_MODEL}'."
            self._warn_once(f"The model's vocabulary lacks some of {text[-80:]!r}. Such texts {fate}. {advice}", "unk")
        return is_legible


def _batches_by_length(lengths: list[int]) -> list[list[int]]:
    """Groups the indices of texts of about one length. Each batch begins with its longest."""
    batches: list[list[int]] = []
    width = 0
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        if batches and padding <= _MOST_PADDING and (len(batches[-1]) + 1) * width <= _MOST_TOKENS:
            batches[-1].append(index)
        else:
            batches.append([index])
            width = lengths[index]
            padding = 0
    return batches
