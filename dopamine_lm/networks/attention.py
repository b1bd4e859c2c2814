"""A causal transformer between the encoder and the head, which reads the episode's last steps.

B is the batch size, T the steps of a state, F the encoder's features, W the transformer's width and H its heads.
"""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Copies, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import Layer, Outputs, QNetwork
from dopamine_lm.networks.recurrent import EPISODE_START, PADDING, as_single_steps
from dopamine_lm.replay.stores import States

_HIDDEN = -1e9  # the score of a step that may not be read


@configurable()
@dataclasses.dataclass(eq=False)
class TransformerMemory:
    """A state is the episode's last `length` observations, each with the action that led to it.

    So every loss, head and sampler works as it does on a frame stack.

    Args:
        length: the steps that it reads. It knows nothing of earlier ones.
        width: the numbers that stand for a step.
        blocks: of attention and a dense layer. The last reads from the newest step alone, and costs little.
        heads: of each attention.
    """

    length: Copies = 40
    width: PositiveCount = 32
    blocks: Copies = 1
    heads: PositiveCount = 4

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"TransformerMemory.width is {self.width}, which its {self.heads} heads do not divide.")


class Block(keras.layers.Layer):
    """Attention and a dense layer, each with its norm in front. Positions are a bias for each distance, as in T5."""

    def __init__(self, memory: TransformerMemory) -> None:
        super().__init__()
        self.heads = memory.heads
        self.attention_norm = keras.layers.LayerNormalization()
        self.query = keras.layers.Dense(memory.width)
        self.key = keras.layers.Dense(memory.width, use_bias=False)
        self.value = keras.layers.Dense(memory.width)
        self.merge = keras.layers.Dense(memory.width)
        self.dense_norm = keras.layers.LayerNormalization()
        self.expand = keras.layers.Dense(2 * memory.width, "relu")
        self.contract = keras.layers.Dense(memory.width)
        self.distance_bias = self.add_weight((memory.heads, memory.length), "zeros", name="distance_bias")

    def call(self, steps: tf.Tensor, is_real: tf.Tensor, count: int) -> tf.Tensor:
        """Maps [B, T, W] to the newest `count` steps, [B, count, W]. `is_real` [B, T] is False at padding."""
        normed = self.attention_norm(steps)
        queries = self._by_head(self.query(normed[:, -count:]))
        keys = self._by_head(self.key(normed))
        values = self._by_head(self.value(normed))
        places = np.arange(steps.shape[1])
        distances = places[-count:, None] - places
        scores = tf.einsum("bqhd,bkhd->bhqk", queries, keys) * keys.shape[-1] ** -0.5
        scores += tf.gather(self.distance_bias, np.maximum(distances, 0), axis=1)
        may_read = is_real[:, None, None] & (distances >= 0)
        weights = tf.nn.softmax(tf.where(may_read, scores, _HIDDEN))
        read = tf.einsum("bhqk,bkhd->bqhd", weights, values)
        steps = steps[:, -count:] + self.merge(tf.reshape(read, [-1, count, steps.shape[2]]))
        return steps + self.contract(self.expand(self.dense_norm(steps)))

    def _by_head(self, steps: tf.Tensor) -> tf.Tensor:
        return tf.reshape(steps, [-1, steps.shape[1], self.heads, steps.shape[2] // self.heads])


class AttentionCore(keras.layers.Layer):
    """The blocks, over the T steps of each of B states."""

    def __init__(self, memory: TransformerMemory, num_actions: int) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.embed = keras.layers.Dense(memory.width)
        self.blocks = [Block(memory) for _ in range(memory.blocks)]
        self.norm = keras.layers.LayerNormalization()

    def call(self, features: tf.Tensor, previous_actions: tf.Tensor) -> tf.Tensor:
        """Maps the features [B * T, F] and actions [B, T] to the newest step's state, [B, W]."""
        features = tf.reshape(features, [-1, previous_actions.shape[1], features.shape[1]])
        actions = tf.one_hot(previous_actions - EPISODE_START, 1 + self.num_actions)
        steps = self.embed(tf.concat([features, actions], axis=-1))
        is_real = previous_actions != PADDING
        for block in self.blocks:
            count = 1 if block is self.blocks[-1] else steps.shape[1]
            steps = block(steps, is_real, count=count)
        return self.norm(steps[:, 0])


class AttentionQNetwork(QNetwork):
    """A Q-network with a transformer. Its states are dicts of `observation` and `previous_action`, each [B, T, ...]."""

    def __init__(
        self,
        encoder: Callable[[], Layer],
        head: Callable[[int], Layer],
        num_actions: int,
        seed: int,
        preprocess: Callable[[States], States],
        memory: TransformerMemory,
    ) -> None:
        self._memory = memory
        super().__init__(encoder, head, num_actions, seed, preprocess)

    def _middle_layers(self) -> dict[str, Layer]:
        return {"core": AttentionCore(self._memory, self._num_actions)}

    def _head_inputs(self, states: States, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:
        features, _ = super()._head_inputs(as_single_steps(states["observation"]), seed, training)
        return self.middle["core"](features, states["previous_action"]), {}
