"""A GRU between the encoder and the head, trained from a stored state with burn-in (Kapturowski et al. 2019)."""

import dataclasses

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Copies, Count, PositiveCount

# A step's `previous_action` is one of these two, or FIRST_ACTION plus the action.
PADDING, EPISODE_START, FIRST_ACTION = range(3)


@configurable()
@dataclasses.dataclass(eq=False)
class RecurrentMemory:
    """A state in replay is the episode's last `burn_in + length` steps, each with the hidden state that acting had.

    So every loss, head and sampler works as it does on a frame stack.

    Args:
        units: the size of the hidden state.
        burn_in: steps that only refresh the stored hidden state, which older weights made.
        length: steps that the gradient flows back through.
    """

    units: PositiveCount = 64
    burn_in: Count = 4
    length: Copies = 8


class RecurrentCore(keras.layers.Layer):
    def __init__(self, memory: RecurrentMemory, num_actions: int) -> None:
        super().__init__()
        self.cell = keras.layers.GRUCell(memory.units, name="gru")
        self.length, self.num_actions = memory.length, num_actions

    def call(self, features: tf.Tensor, hidden: tf.Tensor, previous_actions: tf.Tensor) -> tf.Tensor:
        """Maps the features [B * T, F], stored states [B, T, U] and actions [B, T] to the last state, [B, U]."""
        features = tf.reshape(features, [*previous_actions.shape, -1])
        inputs = tf.concat([features, tf.one_hot(previous_actions - FIRST_ACTION, self.num_actions)], axis=-1)
        state, steps = hidden[:, 0], previous_actions.shape[1]
        for index, step in enumerate(tf.unstack(inputs, axis=1)):
            if index == steps - self.length:
                state = tf.stop_gradient(state)
            state = tf.where(previous_actions[:, index, None] == PADDING, state, self.cell(step, [state])[0])
        return state
