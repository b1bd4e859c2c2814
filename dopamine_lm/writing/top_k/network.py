"""The Q-network over a language model's next tokens."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.pooling import Standardize, masked_mean
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.utils.padding import PADDING


class Prefix(NamedTuple):
    """The state before a token. T is the limit of new tokens, and K the count of candidates."""

    completion: Any  # [..., T] token ids so far, padded on the right
    candidates: Any  # [..., K] token ids
    log_prior: Any  # [..., K], normalized over the candidates
    context: Any  # the model's newest state and the mean of its states; or for trainable layers, the prompt's ids


@configurable("transformer")
class PrefixEncoder(keras.layers.Layer):
    """Passes on a frozen model's stored hidden states. With trainable layers, a copy of the model recomputes them."""

    def __init__(self, transformer: TransformerEncoder) -> None:
        super().__init__(autocast=False)
        self.frozen = transformer.frozen
        self.backbone = transformer.backbone if self.frozen else transformer.new_backbone()
        self.decoder = decoder_of(self.backbone)
        self.description = self.backbone.name
        self._trainable_layers = transformer.trainable_layers

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        return {} if self.frozen else self.backbone.top_variables(self._trainable_layers)

    def call(self, prefix: Prefix) -> Prefix:
        if self.frozen:
            return prefix
        completion = prefix.completion[:, :-1]  # no state follows the last token
        states = self.decoder.read(prefix.context, completion)
        steps = tf.range(states.shape[1])
        count = tf.math.count_nonzero(completion != PADDING, axis=1, keepdims=True, dtype=tf.int32)
        newest = masked_mean(states, steps == count)
        mean = masked_mean(states, steps <= count)
        return prefix._replace(context=tf.concat([newest, mean], axis=1))


@configurable("num_actions", "model")
class TokenHead(keras.layers.Layer):
    """A state's value, plus each candidate's embedding along a direction that the state chooses.

    So what is learned of one token carries over to similar ones, and a candidate costs one dot product. The Q-values
    start at 0, where the policy is the untuned model.

    Args:
        hidden_sizes: ReLU layers on the model's states and the completion so far.
    """

    def __init__(self, num_actions: int, model: LanguageModel, hidden_sizes: Sequence[PositiveCount] = (128,)) -> None:
        super().__init__(autocast=False)
        self.model = model
        self.num_actions = num_actions
        self.standardize = Standardize(adapts=True, each_feature=True, name="standardize")
        self.hidden = [keras.layers.Dense(size, "relu", name=f"hidden_{i}") for i, size in enumerate(hidden_sizes)]
        self.state_value = keras.layers.Dense(1, kernel_initializer="zeros", name="state_value")
        self.direction = keras.layers.Dense(model.backbone.width + 1, kernel_initializer="zeros", name="direction")

    @property
    def named_layers(self) -> list[keras.layers.Layer]:
        """The layers whose weights are saved by name."""
        return [self.standardize, *self.hidden, self.state_value, self.direction]

    def call(self, prefix: Prefix, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        written = tf.cast(prefix.completion != PADDING, tf.float32)
        bag = tf.einsum("bt,btw->bw", written, self._embedded(prefix.completion))
        features = tf.concat([prefix.context, bag, written], axis=1)
        features = self.standardize(features, training=training)
        for layer in self.hidden:
            features = layer(features)
        if self.num_actions == 1:  # the state's value alone
            return Values(self.state_value(features), log_prior=prefix.log_prior)
        direction = self.direction(features) / math.sqrt(features.shape[1])
        leaning = tf.einsum("bkw,bw->bk", self._embedded(prefix.candidates), direction[:, 1:])
        advantages = leaning / math.sqrt(self.model.backbone.width)
        advantages += direction[:, :1] * tf.exp(prefix.log_prior)
        advantages -= tf.reduce_sum(tf.nn.softmax(prefix.log_prior) * advantages, axis=1, keepdims=True)
        return Values(self.state_value(features) + advantages, log_prior=prefix.log_prior)

    def _embedded(self, tokens: tf.Tensor) -> tf.Tensor:
        embeddings = tf.gather(self.model.backbone.token_embeddings, tf.maximum(tokens, 0))
        return tf.cast(embeddings, tf.float32) / self._spread

    @functools.cached_property
    def _spread(self) -> float:
        embeddings = np.asarray(self.model.backbone.token_embeddings.numpy(), np.float32)
        return float(np.std(embeddings, axis=0).mean())
