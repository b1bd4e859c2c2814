"""The losses of a run with Lora, whose transitions are whole turns."""

from typing import Any

import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.errors import UserError
from dopamine_lm.learning.losses import LossOutput, weighted
from dopamine_lm.networks.lora import TurnHead
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.windows import Batch


@configurable()
class PathConsistencyLoss:
    """The squared gap in V(s) + kl_weight * (log π - log p) = reward (Nachum et al. 2017).

    The policy that maximizes the reward minus kl_weight * KL closes it for every turn, whoever wrote that turn.
    """

    needs_target = False

    def __init__(self) -> None:
        """It has no settings."""

    def require_head(self, head: Any) -> None:
        _require_lora(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        q_values = online(batch.observations, training=True).q_values[:, 0]
        return weighted(tf.square(batch.rewards - q_values), q_values, batch)


@configurable()
class SupervisedLoss:
    """The cross-entropy of a completion's tokens, per token. The prompt's tokens carry no loss."""

    needs_target = False

    def __init__(self) -> None:
        """It has no settings."""

    def require_head(self, head: Any) -> None:
        _require_lora(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        scores = online(batch.observations, training=True).features
        errors = -scores.log_policy / scores.lengths
        return tf.reduce_mean(batch.weights * errors), errors, {}


def _require_lora(loss: Any, head: Any) -> None:
    if not isinstance(head, TurnHead):
        raise UserError(f"{type(loss).__name__} trains LoRA adapters. Use generation/lora.gin, or another loss.")
