"""Encodes text or images with a pretrained model. A frozen one runs before replay, a trainable one in each update."""

import functools
import os
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config import parts
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Count, PositiveCount
from dopamine_lm.core.inputs import Input
from dopamine_lm.envs.observations import Layout
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone, recorded_model, require_layers
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import KNOWN_MODELS, MODULES, MULTILINGUAL_MODEL
from dopamine_lm.lm.pooling import Pooling
from dopamine_lm.networks.pooling import Standardize
from dopamine_lm.text.batching import InBatches
from dopamine_lm.text.hashing import hash_vector
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.vision.backbone import ImageBackbone
from dopamine_lm.vision.inputs import FrameInput, FrozenFrameInput

DtypePolicy = Literal["float32", "mixed_bfloat16", "mixed_float16"]

_HASH_SHARE = 0.5  # relative to an embedding's spread; about as much as changing one word


@parts.configurable("use")
class TransformerEncoder(keras.layers.Layer):
    """A Hugging Face model's features of a text, or of each frame of a stack of images.

    Args:
        model_name: a Hub name or a folder.
        revision: a Hub commit or tag. The run records the one that it got, and continues with it.
        trainable_layers: how many of the top blocks learn. 'all' trains the embeddings too.
        max_length: in tokens; a longer text loses its beginning. None is the model's limit, up to 512.
        dtype_policy: what the transformer computes in. Its output is float32.
        pooling: of a text's hidden states. 'own' is what sentence-transformers does, and None is that if it can be.
        use: no setting. An agent that writes opens the model for that, and takes only the `backbone`.
    """

    def __init__(
        self,
        model_name: str | os.PathLike = KNOWN_MODELS[0],
        revision: str | None = None,
        trainable_layers: Count | Literal["all"] = 0,
        max_length: PositiveCount | None = None,
        dtype_policy: DtypePolicy = "float32",
        pooling: Literal["own", "mean"] | None = None,
        use: Use = Use.ENCODE,
    ) -> None:
        self.frozen = trainable_layers == 0
        # The policy tells the learner whether to scale the loss, which a frozen model does not need.
        super().__init__(dtype="float32" if self.frozen else dtype_policy, autocast=False)
        if use is not Use.ENCODE and dtype_policy == "mixed_float16":
            raise UserError("Generation overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'.")
        if use is not Use.ENCODE:
            report_ignored("TransformerEncoder", ["pooling"], "a model that writes pools nothing")
            pooling = "mean"
        pooling = pooling or parts.resumed_value("TransformerEncoder", "pooling")
        self.files = recorded_model("TransformerEncoder", model_name, revision, use, with_pooling=pooling != "mean")
        pooling = pooling or ("own" if self.files.listed(MODULES) else "mean")
        parts.record("TransformerEncoder", "pooling", pooling)
        self._pool = Pooling(self.files, is_own=pooling == "own")
        self.reads_images = self.files.reads_images
        self.new_backbone = functools.partial(open_backbone, self.files, max_length, dtype_policy)
        self.backbone: Any
        if self.reads_images:
            report_ignored("TransformerEncoder", ["max_length", "pooling"], f"{self.files.name} reads images")
            self.backbone = ImageBackbone(self.files, dtype_policy)
        else:
            self.backbone = self.new_backbone(frozen=self.frozen or use is not Use.ENCODE)
        self.trainable_layers = require_layers(self.backbone, trainable_layers)
        self._warn_once = WarnOnce()
        self.standardize = Standardize(adapts=self.frozen)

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

    @functools.cached_property
    def _embed_all(self) -> InBatches:
        return InBatches(self._embed, self.backbone)

    def input_for(self, layout: Layout, image_format: str | None) -> Input:
        """Returns the way that images take to a vision model."""
        return FrozenFrameInput(layout, image_format) if self.frozen else FrameInput(layout, image_format)

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        return self.prepare_all([text])[0]

    def prepare_all(self, texts: list[str]) -> list[tuple[np.ndarray, bool]]:
        tokenized = [self.backbone.tokenizer.tokenize(text) for text in texts]
        legible = [self._is_legible(text, tokens) for text, (tokens, _) in zip(texts, tokenized, strict=True)]
        if not self.frozen:
            return tokenized
        embeddings = self._embed_all(texts, [tokens for tokens, _ in tokenized])
        for text, embedding, is_legible in zip(texts, embeddings, legible, strict=True):
            if not is_legible:
                embedding += _HASH_SHARE * embedding.std() * hash_vector(text, len(embedding))
        return [(embedding, truncated) for embedding, (_, truncated) in zip(embeddings, tokenized, strict=True)]

    def call(self, prepared: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.reads_images:
            frames = tf.reshape(prepared, [-1, *prepared.shape[2:]])
            features = frames if self.frozen else self.backbone.features(frames)
            standardized = self.standardize(features, training=training)
            return tf.reshape(standardized, [-1, prepared.shape[1] * features.shape[1]])
        embeddings = prepared if self.frozen else self._embed(prepared[:, : self.backbone.max_length])
        return self.standardize(embeddings, training=training)

    def _embed(self, tokens: tf.Tensor) -> tf.Tensor:
        mask = tokens != PADDING
        states = self.backbone.hidden_states(tf.maximum(tokens, 0), mask)
        return self._pool(states, mask)

    def _is_legible(self, text: str, tokens: np.ndarray) -> bool:
        is_legible = not self.backbone.tokenizer.has_unknown_words(tokens)
        if not is_legible:
            fate = "are told apart by a hash, without their meaning" if self.frozen else "can look the same to it"
            advice = f"For other languages, set TransformerEncoder.model_name = '{MULTILINGUAL_MODEL}'."
            self._warn_once(f"The model's vocabulary lacks some of {text[-80:]!r}. Such texts {fate}. {advice}", "unk")
        return is_legible
