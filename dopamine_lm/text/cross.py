"""A cross-encoder, which reads the state and an action together as one text."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import reads_text
from dopamine_lm.text.transformer import TransformerEncoder


@configurable()
class CrossEncoder(keras.layers.Layer):
    """Encodes each state-action pair as one text. Each action costs a pass over the state, and cache hits are rare.

    Args:
        encoder: the text encoder that reads each pair.
        max_actions: the most valid actions that a state may have. More is an error.
    """

    def __init__(self, encoder: Callable[[], Any] = TransformerEncoder, max_actions: PositiveCount = 32) -> None:
        reader = None if isinstance(encoder, keras.layers.Layer) else encoder()
        if not reads_text(reader):
            raise UserError("CrossEncoder.encoder takes a text encoder's class, such as @TransformerEncoder.")
        super().__init__(dtype=getattr(reader, "dtype_policy", None), autocast=False)
        self.reader: Any = reader
        self.max_actions = max_actions

    @property
    def description(self) -> str:
        return getattr(self.reader, "description", type(self.reader).__name__)

    @property
    def prepares_in_batches(self) -> bool:
        """Whether `prepare_all` does what `prepare` does. A subclass may have replaced that alone."""
        return type(self).prepare is CrossEncoder.prepare

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        return getattr(self.reader, "backbone_variables", {})

    def read_together(self, task: str, recent_steps: list[str], actions: tuple[str, ...]) -> tuple[str, ...]:
        if len(actions) > self.max_actions:
            raise UserError(
                f"{len(actions)} actions are offered, and CrossEncoder.max_actions is {self.max_actions}. Each costs "
                "a pass of the model. Raise that limit, or set DQNAgent.encoder = @TransformerEncoder."
            )
        # A long text is truncated from the start, so the oldest steps are placed first.
        return tuple("\n".join([*recent_steps, task, action]) for action in actions)

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        return self.reader.prepare(text)

    def prepare_all(self, texts: list[str]) -> list[tuple[np.ndarray, bool]]:
        if getattr(self.reader, "prepares_in_batches", False):
            return self.reader.prepare_all(texts)
        return [self.prepare(text) for text in texts]

    def call(self, prepared: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.reader(prepared, training=training)
