"""A GRU between the encoder and the head, trained from a stored state with burn-in (Kapturowski et al. 2019).

B is the batch size, T the steps of a state, F the encoder's features, and U the GRU's units.
"""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Copies, Count, PositiveCount
from dopamine_lm.networks.q_network import Layer, Outputs, QNetwork
from dopamine_lm.replay.stores import States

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
    """The GRU, unrolled over the T steps of each of B states."""

    def __init__(self, memory: RecurrentMemory, num_actions: int) -> None:
        super().__init__()
        self.cell = keras.layers.GRUCell(memory.units, name="gru")
        self.length = memory.length
        self.num_actions = num_actions

    def call(self, features: tf.Tensor, hidden: tf.Tensor, previous_actions: tf.Tensor) -> tf.Tensor:
        """Maps the features [B * T, F], stored states [B, T, U] and actions [B, T] to the last state, [B, U]."""
        features = tf.reshape(features, [-1, previous_actions.shape[1], features.shape[1]])
        # ONNX would count a negative index from the end.
        actions = tf.one_hot(previous_actions, FIRST_ACTION + self.num_actions)[:, :, FIRST_ACTION:]
        inputs = tf.concat([features, actions], axis=-1)
        state = hidden[:, 0]
        steps = previous_actions.shape[1]
        for index, step in enumerate(tf.unstack(inputs, axis=1)):
            if index == steps - self.length:
                state = tf.stop_gradient(state)
            is_padding = previous_actions[:, index, None] == PADDING
            updated, _ = self.cell(step, [state])
            state = tf.where(is_padding, state, updated)
        return state


class RecurrentQNetwork(QNetwork):
    """A Q-network with a GRU. Its states are dicts of `observation`, `hidden` and `previous_action`, each [B, T, ...].

    Its `features` are the hidden state after the last step.
    """

    def __init__(
        self,
        encoder: Callable[[], Layer],
        head: Callable[[int], Layer],
        num_actions: int,
        seed: int,
        preprocess: Callable[[States], States],
        memory: RecurrentMemory,
    ) -> None:
        self._memory = memory
        super().__init__(encoder, head, num_actions, seed, preprocess)

    def _middle_layers(self) -> dict[str, Layer]:
        return {"core": RecurrentCore(self._memory, self._num_actions)}

    def _head_inputs(self, states: States, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:
        features, _ = super()._head_inputs(as_single_steps(states["observation"]), seed, training)
        hidden = self.middle["core"](features, states["hidden"], states["previous_action"])
        return hidden, {}


def as_single_steps(observations: States) -> States:
    """Maps [B, T, ...] to [B * T, 1, ...], so that an encoder reads each step as a stack of one."""
    return tf.nest.map_structure(lambda each: tf.reshape(each, [-1, 1, *each.shape[2:]]), observations)
