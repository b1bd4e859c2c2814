"""Reads a state's tokens, and scores each action by what stands around its words.

N counts the tokens of B states, and M those of their A actions each. W is the reader's width.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.pooling import segment_max
from dopamine_lm.networks.q_network import Layer, Outputs, reads_text
from dopamine_lm.text.cache import Prepared
from dopamine_lm.text.network import TextQNetwork
from dopamine_lm.text.reader.states import ACTION_REACH, STATE_REACH, TokenStates
from dopamine_lm.text.reader.tokens import TokenEncoder
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.utils.padding import PADDING


class Neighbours(keras.layers.Layer):
    """A convolution that ends with each text, because a gap of `reach` tokens follows it."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.convolution = keras.layers.Conv1D(width, 2 * reach + 1, padding="same", activation="relu")

    def call(self, tokens: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        """Maps [N, W] to [N, width]. `owners` [N] is PADDING in the gaps."""
        tokens = tf.where(owners[:, None] != PADDING, tokens, 0.0)
        return self.convolution(tokens[None])[0]


class Hop(keras.layers.Layer):
    """Each token hears from the other mentions of its word, and then from its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_mentions = keras.layers.Dense(width)
        self.norm = keras.layers.LayerNormalization()
        self.from_neighbours = Neighbours(width, STATE_REACH)

    def call(self, tokens: tf.Tensor, states: TokenStates) -> tf.Tensor:
        """Maps [N, W] to the same."""
        sums, counts = _mentions(tokens, states.words, states.words)
        others = (sums - tokens) / tf.maximum(counts - 1, 1)
        tokens += self.from_mentions(tf.concat([others, *_count_features(counts - 1)], axis=1))
        return tokens + self.from_neighbours(self.norm(tokens), states.owners)


@configurable()
class Reader(keras.layers.Layer):
    """A small network on a frozen model's tokens. It ties equal words together, so it can follow unseen ones.

    Args:
        width: the number of units in each layer.
        hops: how often a token hears from its word's other mentions and from its neighbours.
    """

    prepares_in_batches = True

    def __init__(self, width: PositiveCount = 32, hops: PositiveCount = 2) -> None:
        super().__init__()
        report_ignored("TransformerEncoder", ["pooling"], "Reader takes each token's state")
        model = TransformerEncoder(pooling="mean")
        if not (model.frozen and reads_text(model)):
            raise UserError("Reader needs a model that reads text, and TransformerEncoder.trainable_layers = 0.")
        self.description = f"Reader on {model.description}"
        self.backbone_variables: dict[str, tf.Variable] = {}
        self.prepare_all: Callable[[list[str]], list[Prepared]] = TokenEncoder(model.backbone)
        self.read_token = keras.layers.Dense(width)
        self.read_roles = keras.layers.Dense(width, use_bias=False)
        self.hops = [Hop(width) for _ in range(hops)]
        self.token_norm = keras.layers.LayerNormalization()
        self.read_mentions = keras.layers.Dense(width)
        self.read_action = Neighbours(2 * width, ACTION_REACH)
        self.read_tried = keras.layers.Dense(2 * width, use_bias=False)
        self.read_state = keras.layers.Dense(2 * width)
        self.state_norm = keras.layers.LayerNormalization()
        self.state_terms = keras.layers.Dense(4 * width)
        self.action_terms = keras.layers.Dense(4 * width)

    def prepare(self, text: str) -> Prepared:
        return self.prepare_all([text])[0]

    def call(self, states: TokenStates) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns features of the states, [B, 2 W], and of each with each action, [B, A, 2 W]."""
        batch_size = states.offered.shape[0]
        tokens = self.read_token(states.tokens) + self.read_roles(states.roles)
        for hop in self.hops:
            tokens = hop(tokens, states)
        tokens = self.token_norm(tokens)
        actions = self._actions(tokens, states)

        offerers = tf.where(states.offered, tf.range(batch_size)[:, None], PADDING)
        rivals = segment_max(actions, offerers, batch_size, floor=0.0)
        summary = tf.concat([segment_max(tokens, states.owners, batch_size, floor=0.0), rivals], axis=1)
        state = tf.nn.relu(self.state_norm(self.read_state(summary)))
        state_sum, state_factor = tf.split(self.state_terms(state)[:, None], 2, axis=-1)
        action_sum, action_factor = tf.split(self.action_terms(actions), 2, axis=-1)
        return state, tf.nn.relu(state_sum + action_sum + state_factor * action_factor)

    def _actions(self, tokens: tf.Tensor, states: TokenStates) -> tf.Tensor:
        """Returns [B, A, 2 W]: each action's own tokens, with what their mentions among the [N, W] have heard."""
        sums, counts = _mentions(tokens, states.words, states.action_words)
        mentions = tf.concat([sums / tf.maximum(counts, 1), *_count_features(counts)], axis=1)
        action_tokens = self.read_token(states.action_tokens) + self.read_mentions(mentions)
        action_tokens = self.read_action(action_tokens, states.action_owners)
        shape = states.offered.shape
        actions = segment_max(action_tokens, states.action_owners, shape.num_elements(), floor=0.0)
        tried = tf.concat(_count_features(states.tried), axis=-1)
        return tf.reshape(actions, [*shape, -1]) + self.read_tried(tried)


class ReaderQNetwork(TextQNetwork):
    """Its states are `TokenStates`, and its encoder makes all that the head reads."""

    def _middle_layers(self) -> dict[str, Layer]:
        return {}

    def _head_inputs(self, states: TokenStates, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:  # type: ignore[override]
        features, pairs = self.encoder(states)
        return features, {"pairs": pairs, "offered": states.offered}


def _mentions(tokens: tf.Tensor, words: tf.Tensor, wanted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the sum [M, W] and the count [M, 1] of the [N, W] tokens that have each of M wanted words."""
    counted = tf.pad(tokens, [(0, 0), (0, 1)], constant_values=1.0)
    totals = tf.math.unsorted_segment_sum(counted, words, tokens.shape[0])
    found = tf.where(wanted[:, None] >= 0, tf.gather(totals, tf.maximum(wanted, 0)), 0.0)
    return found[:, :-1], tf.stop_gradient(found[:, -1:])


def _count_features(counts: tf.Tensor) -> list[tf.Tensor]:
    counts = tf.maximum(counts, 0.0)
    return [tf.minimum(counts, 1.0), tf.math.log1p(counts)]
