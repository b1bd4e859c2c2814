"""The network of a text game. It combines a state's encoded texts into features of the state and of each action."""

import inspect
from collections.abc import Callable

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Decay, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.pooling import Standardize, masked_mean
from dopamine_lm.networks.q_network import Layer, Outputs, QNetwork, encoded
from dopamine_lm.text.states import TextStates
from dopamine_lm.utils.padding import PADDING


@configurable()
class Combiner(keras.layers.Layer):
    """Embeds state and action separately, as in DRRN (He et al. 2016), and joins them by a product and a sum.

    The dense layers run once for each distinct text, so an offered action adds no matrix product of its own.

    Args:
        width: the number of units in each layer.
        dropout: the dropout rate on the encoder's features during updates.
    """

    def __init__(self, width: PositiveCount = 128, dropout: Decay = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.standardize_texts = Standardize(adapts=True, name="standardize_texts")
        self.standardize_actions = Standardize(adapts=True, name="standardize_actions")
        self.read_text = keras.layers.Dense(width, "relu", name="read_text")
        self.read_action = keras.layers.Dense(width, "relu", name="read_action")
        self.read_state = keras.layers.Dense(width, name="read_state")
        self.state_norm = keras.layers.LayerNormalization(name="state_norm")
        self.state_terms = keras.layers.Dense(2 * width, name="state_terms")
        self.action_terms = keras.layers.Dense(2 * width, name="action_terms")
        self.relation_term = keras.layers.Dense(width, use_bias=False, name="relation_term")

    @property
    def named_layers(self) -> list[keras.layers.Layer]:
        """The layers whose weights are saved by name."""
        standardizers = [self.standardize_texts, self.standardize_actions]
        readers = [self.read_text, self.read_action, self.read_state, self.state_norm]
        return [*standardizers, *readers, self.state_terms, self.action_terms, self.relation_term]

    def call(
        self,
        texts: tf.Tensor,
        action_texts: tf.Tensor,
        states: TextStates,
        seed: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes the encoded state and action texts. Returns features of states [B, width] and pairs [B, A, width]."""
        relations = _relations(texts, action_texts, states)
        # Observations and actions differ more between the two kinds than within them, so each is standardized apart.
        # The statistics adapt only for a frozen encoder: a running average would lag behind a trainable one's features.
        adapts = training and states.texts.dtype.is_floating
        texts = self.standardize_texts(texts, training=adapts)
        action_texts = self.standardize_actions(action_texts, training=adapts)
        if training and self.dropout and seed is not None:
            texts = tf.nn.experimental.stateless_dropout(texts, self.dropout, fold_in(seed, 1), "philox")
            action_texts = tf.nn.experimental.stateless_dropout(action_texts, self.dropout, fold_in(seed, 2), "philox")
        texts = self.read_text(texts)
        action_texts = self.read_action(action_texts)

        task = masked_mean(_rows(texts, states.task), states.task != PADDING)
        pieces = [task[:, None], _rows(texts, states.observations), _rows(action_texts, states.past_actions)]
        joined = tf.reshape(tf.concat(pieces, axis=1), [task.shape[0], -1])
        state = tf.nn.relu(self.state_norm(self.read_state(joined)))

        state_terms = self.state_terms(state)[:, None]
        state_sum, state_factor = tf.split(state_terms, 2, axis=-1)
        action_terms = _rows(self.action_terms(action_texts), states.offer)
        action_sum, action_factor = tf.split(action_terms, 2, axis=-1)
        pairs = state_sum + action_sum + state_factor * action_factor + self.relation_term(relations)
        return state, tf.nn.relu(pairs)


class TextQNetwork(QNetwork):
    """Its states are `TextStates`, and a Combiner stands between the encoder and a head of one output."""

    has_one_shape = False

    def __init__(self, encoder: Callable[[], Layer], head: Callable[[int], Layer], seed: int) -> None:
        super().__init__(encoder, head, num_actions=1, seed=seed)
        parameters = inspect.signature(self.head.call).parameters
        if not ({"pairs", "offered"} <= parameters.keys() or "kwargs" in parameters):
            raise UserError(
                f"With a TextMemory, {type(self.head).__name__}.call must take `pairs`, [batch, actions, features], "
                "and `offered`, [batch, actions], and return a Q-value for each pair."
            )

    def _middle_layers(self) -> dict[str, Layer]:
        return {"combiner": Combiner()}

    def _head_inputs(self, states: TextStates, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:
        texts = encoded(self.encoder, states.texts, training)
        action_texts = encoded(self.encoder, states.action_texts, training)
        features, pairs = self.middle["combiner"](texts, action_texts, states, seed, training=training)
        offered = tf.broadcast_to(states.offer != PADDING, pairs.shape[:2])
        return features, {"pairs": pairs, "offered": offered}

    def _width(self, head_inputs: Outputs) -> int:
        return head_inputs["pairs"].shape[1]


def _relations(texts: tf.Tensor, action_texts: tf.Tensor, states: TextStates) -> tf.Tensor:
    """Returns features that carry over to unseen words: each action's cosines with the state's texts, and its uses."""
    texts = tf.math.l2_normalize(texts, axis=-1)
    action_texts = tf.math.l2_normalize(action_texts, axis=-1)
    to_texts = tf.matmul(texts, action_texts, transpose_b=True)
    to_past = tf.matmul(_rows(action_texts, states.past_actions), action_texts, transpose_b=True)
    to_task = tf.where(states.task[..., None] != PADDING, _rows(to_texts, states.task), -1.0)
    cosines = [tf.reduce_max(to_task, axis=1, keepdims=True), _rows(to_texts, states.observations), to_past]
    every = tf.concat(cosines, axis=1)
    offer = tf.maximum(states.offer, 0)
    if offer.shape[0] == 1:  # the states share one offer
        offered = tf.gather(every, offer[0], axis=2)
    else:
        offered = tf.gather(every, offer, axis=2, batch_dims=1)
    by_action = tf.transpose(offered, [0, 2, 1])
    was_tried = tf.minimum(states.tried, 1.0)
    log_uses = tf.math.log1p(states.tried)
    return tf.concat([by_action, was_tried, log_uses], axis=-1)


def _rows(table: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    return tf.gather(table, tf.maximum(numbers, 0))
