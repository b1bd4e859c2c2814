"""The values that ILQL and Monte Carlo learn beside a cloned language model, and by which they steer it.

B is the batch size, T the count of a turn's tokens, W the model's width and V the vocabulary's size.
"""

import math

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Decay, PositiveCount
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.distributions import Values
from dopamine_lm.writing.lora.network import TurnScores


@configurable("num_actions", "model")
class TokenCritic(keras.layers.Layer):
    """Twin Q-values for every token, and a state value. It reads the model through adapters of its own.

    Args:
        min_probability: a token is never written if the clone finds it less likely than this times its likeliest
            (Fujimoto et al. 2019). The Q-values of tokens that the data lacks are arbitrary.
    """

    automatic_beta = 16.0

    def __init__(
        self, num_actions: int, model: LanguageModel, hidden_size: PositiveCount = 256, min_probability: Decay = 0.01
    ) -> None:
        super().__init__(autocast=False)
        self._logits = model.backbone.model.logits
        self._min_probability = min_probability
        widths = {"q1": model.backbone.width + 1, "q2": model.backbone.width + 1, "value": 1}
        self.hidden = [keras.layers.Dense(hidden_size, "relu", name=f"{name}_hidden") for name in widths]
        self.outputs = [keras.layers.Dense(widths[name], kernel_initializer="zeros", name=name) for name in widths]

    @property
    def named_layers(self) -> list[keras.layers.Layer]:
        """The layers whose weights are saved by name."""
        return [*self.hidden, *self.outputs]

    def call(self, scores: TurnScores) -> Values:
        """Returns `twins` [B, T, V] and `state_values` [B, T]. The turn's own Q-value is that of its last token."""
        shape = scores.tokens.shape
        states = tf.reshape(scores.critic_states, [-1, scores.critic_states.shape[-1]])
        twins, values = self._values(states)
        twins = [tf.reshape(twin, [*shape, -1]) for twin in twins]
        taken = tf.gather(tf.minimum(*twins), tf.maximum(scores.tokens, 0), batch_dims=2)
        last_places = tf.maximum(tf.cast(scores.lengths, tf.int32) - 1, 0)
        last = tf.gather(taken, last_places, batch_dims=1)
        return Values(last[:, None], twins=twins, state_values=tf.reshape(values, shape))

    def steered(self, logits: tf.Tensor, critic_states: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        """Adds beta * (Q - V) to the clone's [B, V] logits. At beta 0, that is the clone as it is."""
        twins, values = self._values(critic_states)
        scores = logits + beta * (tf.minimum(*twins) - values[:, None])
        if not self._min_probability:
            return scores
        threshold = tf.reduce_max(logits, axis=1, keepdims=True) + math.log(self._min_probability)
        is_rare = logits < threshold
        return tf.where(is_rare & (beta != 0), -1e30, scores)

    def _values(self, states: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        results = [output(hidden(states)) for hidden, output in zip(self.hidden, self.outputs, strict=True)]
        *twins, value = results
        # The model's output layer spreads W numbers over the vocabulary, so a twin needs no V x W weights of its own.
        q_values = [self._logits(twin[:, :-1]) + twin[:, -1:] for twin in twins]
        return q_values, value[:, 0]
