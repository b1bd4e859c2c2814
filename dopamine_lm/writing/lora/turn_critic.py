"""A critic of turns, apart from the policy, as in ArCHer (Zhou et al. 2024).

It reads the frozen model's summary of a turn and nothing else, so an update costs little beside one of the adapters.
B is the batch size and W the model's width.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.q_network import Outputs, QNetwork
from dopamine_lm.networks.variables import Variable
from dopamine_lm.replay.batches import Array
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.writing.lora.network import Lora, TurnNetwork
from dopamine_lm.writing.lora.store import EncodedTurn, Turn
from dopamine_lm.writing.reading import PROMPT_PARTS, SUMMARY_PARTS

_SLOWEST_RATE = 0.002  # at which the summaries' mean and variance follow those of the batches
_MOST_DEVIATIONS = 5.0


class Summaries(NamedTuple):
    """B turns, as the critic reads them."""

    parts: Array  # [B, SUMMARY_PARTS, W]
    judge: Array  # [B] float32: the twin that gives the values, 0 or 1. With 0.5, they are the mean of both.

    @classmethod
    def for_both_twins(cls, parts: Array) -> "Summaries":
        return cls(parts, np.full(parts.shape[:1], 0.5, np.float32))

    def for_learning(self) -> "Summaries":
        """Hands each turn to the twin that does not judge it."""
        return self._replace(judge=1 - self.judge)


@configurable("num_actions")
class TurnCritic(keras.layers.Layer):
    """V is the value of the conversation so far, and Q is V plus the advantage of the reply that followed.

    Each of its twins learns from half of the episodes, and judges the other half. Few conversations come twice, so a
    critic soon knows by heart how its own episodes ended, and then finds no advantage in any of their turns.
    """

    def __init__(self, num_actions: int, hidden_size: PositiveCount = 128) -> None:
        super().__init__(autocast=False)
        self.standardize = Standardize()
        self.twins = [Twin(hidden_size), Twin(hidden_size)]

    def call(self, turns: Summaries, training: bool = False) -> Values:
        """Returns `q_values` [B, 1] and `state_values` [B]."""
        parts = self.standardize(turns.parts, training=training)
        first, second = (twin(parts) for twin in self.twins)
        judge = turns.judge[:, None]
        values, advantages = tf.unstack((1 - judge) * first + judge * second, axis=1)
        q_values = tf.stop_gradient(values) + advantages
        return Values(q_values[:, None], state_values=values)


class Twin(keras.layers.Layer):
    """Maps [B, SUMMARY_PARTS, W] to [B, 2]: the value, which reads the prompt's parts alone, and the advantage."""

    def __init__(self, units: int) -> None:
        super().__init__(autocast=False)
        self.prompt = _hidden_layer(units)
        self.reply = _hidden_layer(units)
        self.value = keras.Sequential([_hidden_layer(units), _output_layer()])
        self.advantage = keras.Sequential([_hidden_layer(units), _output_layer()])

    def call(self, parts: tf.Tensor) -> tf.Tensor:
        batch_size = parts.shape[0]
        prompt = self.prompt(tf.reshape(parts[:, :PROMPT_PARTS], [batch_size, -1]))
        reply = self.reply(tf.reshape(parts[:, PROMPT_PARTS:], [batch_size, -1]))
        # Which reply is good depends on the prompt, which a product can say and a sum cannot.
        both = tf.concat([prompt, reply, prompt * reply], axis=1)
        return tf.concat([self.value(prompt), self.advantage(both)], axis=1)


class Standardize(keras.layers.Layer):
    """Follows the summaries' mean and variance, because the texts of one game differ by a tiny share of them."""

    def build(self, shape: Sequence[int]) -> None:
        self.mean = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)
        self.variance = self.add_weight(shape=shape[1:], initializer="ones", trainable=False)
        self.batches = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, summaries: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training:
            self._follow(summaries)
        # With its part's mean variance added, a feature that hardly varies stays small.
        variance = self.variance + tf.reduce_mean(self.variance, axis=1, keepdims=True)
        deviations = (summaries - self.mean) * tf.math.rsqrt(variance + 1e-8)
        return tf.clip_by_value(deviations, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _follow(self, summaries: tf.Tensor) -> None:
        self.batches.assign_add(1.0)
        rate = tf.maximum(1 / self.batches, _SLOWEST_RATE)
        self.mean.assign_add(rate * (tf.reduce_mean(summaries, axis=0) - self.mean))
        variance = tf.reduce_mean(tf.square(summaries - self.mean), axis=0)
        self.variance.assign_add(rate * (variance - self.variance))


class CriticNetwork(QNetwork):
    """The critic alone. Its states are the summaries of replay's turns."""

    def __init__(self, seed: int) -> None:
        super().__init__(keras.layers.Identity, TurnCritic, num_actions=1, seed=seed)

    def _head_inputs(self, states: Summaries, seed: tf.Tensor | None, training: bool) -> tuple[Summaries, Outputs]:
        return states, {}

    def _may_read_strays(self) -> bool:
        return False


class ActorCritic(TurnNetwork):
    """The adapters, with a TurnCritic as their head. That trains as `critic`, with a learner of its own."""

    def __init__(self, encoder: Callable[[], Lora], seed: int, jit_compile: bool) -> None:
        self.critic = CriticNetwork(seed)
        super().__init__(encoder, lambda _: self.critic.head, seed)
        self.summaries = Summarizer(self.encoder)
        self.critic.frozen_stage = self.summaries
        self.critic.scaling = self.scaling
        # Maps Summaries to [B] values and [B] advantages, in the rewards' own units.
        self.estimate = Compiled(self._estimate, jit_compile)

    def build(self, example_states: EncodedTurn) -> None:
        self.critic.build(Summaries.for_both_twins(example_states.summary))
        super().build(example_states)

    @property
    def trainable_variables(self) -> list[Variable]:
        return list(self.encoder.adapters.values())

    def _outputs(self, states: EncodedTurn, seed: tf.Tensor | None, training: bool) -> Outputs:
        scores, _ = self._head_inputs(states, seed, training)
        values = self.head(Summaries.for_both_twins(scores.summary), training=False)
        return values._asdict() | {"features": scores}

    def _estimate(self, turns: Summaries) -> list[tf.Tensor]:
        values = self.critic(turns)
        return [values.state_values, values.q_values[:, 0] - values.state_values]


class Summarizer:
    """Maps replay's [..., 1] turns to Summaries with those first axes. The twin that has not seen a turn judges it."""

    def __init__(self, lora: Lora) -> None:
        self._lora = lora
        self._blank = np.zeros((SUMMARY_PARTS, lora.backbone.width), np.float32)
        self._known = weakref.WeakKeyDictionary[Turn, np.ndarray]()  # so that a logged turn is read only once

    def __call__(self, stacks: np.ndarray) -> Summaries:
        turns = stacks.ravel()
        parts = np.array([self._summary(turn) for turn in turns])
        judges = np.array([1 - turn.fold for turn in turns], np.float32)
        axes = stacks.shape[:-1]
        return Summaries(parts.reshape(*axes, *self._blank.shape), judges.reshape(axes))

    def _summary(self, turn: Turn) -> np.ndarray:
        if turn not in self._known:
            self._known[turn] = self._lora.reading(turn).summary if len(turn.tokens) else self._blank
        return self._known[turn]


def _hidden_layer(units: int) -> keras.layers.Layer:
    return keras.Sequential([keras.layers.Dense(units), keras.layers.LayerNormalization(), keras.layers.ReLU()])


def _output_layer() -> keras.layers.Layer:
    """It starts at 0, so that no reply is preferred until the rewards differ."""
    return keras.layers.Dense(1, kernel_initializer="zeros")
