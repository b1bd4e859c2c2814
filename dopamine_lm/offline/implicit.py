"""The head of implicit Q-learning, made of ordinary heads."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive
from dopamine_lm.errors import UserError
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.heads import QHead


@configurable("num_actions", "make_head")
class ImplicitHead(keras.layers.Layer):
    """Twin Q heads, a state value, and a clone of the data's policy.

    The Q-value is min(Q1, Q2) + (log p(action) - max log p) / beta, where p is the cloned policy. So wherever this
    network acts, its greedy action is ILQL's: the one that maximizes log p + beta * (Q - V).

    Args:
        beta: how far the Q-values may move the policy from the data's. None drops the clone, and acts on Q alone.
            It counts Q in reward units, so it means the same for any rewards.
    """

    automatic_beta = 16.0  # on tokens
    reads_only_its_own = True
    trained_by = "ImplicitQLoss"  # and by no other loss of ours

    def __init__(self, num_actions: int, make_head: Callable[[int], Any] = QHead, beta: Positive | None = 16.0) -> None:
        super().__init__(autocast=False)
        self.beta = beta
        # The first Q head is named like a plain head, so that Runner.init_from can transfer weights between the two.
        sizes = {"head": num_actions, "twin": num_actions, "value": 1, **({"behaviour": num_actions} if beta else {})}
        self.heads_by_role = {role: make_head(size) for role, size in sizes.items()}
        if getattr(self.heads_by_role["head"], "distribution", None) is not None:
            raise UserError("ImplicitHead is made of plain values. Set QHead.distribution to None.")

    def call(
        self,
        features: tf.Tensor,
        seed: tf.Tensor | None = None,
        training: bool = False,
        pairs: tf.Tensor | None = None,
        offered: tf.Tensor | None = None,
    ) -> Values:
        actions = {} if pairs is None else {"pairs": pairs, "offered": offered}
        outputs = {
            role: part(features, seed, training=training, **({} if role == "value" else actions))
            for role, part in self.heads_by_role.items()
        }
        twins = (outputs["head"].q_values, outputs["twin"].q_values)
        logits = None
        q_values = tf.minimum(*twins)
        if self.beta:
            logits = outputs["behaviour"].q_values
            real = logits if offered is None else tf.where(offered, logits, tf.reduce_min(logits, 1, keepdims=True))
            q_values += (logits - tf.reduce_max(real, axis=1, keepdims=True)) / self.beta
        return Values(
            q_values,
            log_prior=outputs["head"].log_prior,
            twins=twins,
            state_values=outputs["value"].q_values[:, 0],
            behaviour_logits=logits,
        )


def policy_terms(values: Values) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the cloned policy's logits and Q. A language model's policy adds logits + beta * Q to its own logits."""
    q_values = tf.minimum(*values.twins) if values.twins else values.q_values
    return tf.zeros_like(q_values) if values.behaviour_logits is None else values.behaviour_logits, q_values
