"""The losses of a run with Lora, whose transitions are whole turns."""

from typing import Any

import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveFraction
from dopamine_lm.errors import UserError
from dopamine_lm.learning.losses import LossOutput, weighted
from dopamine_lm.networks.lora import TurnHead
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.windows import Batch


@configurable()
class PathConsistencyLoss:
    """The squared gap in V(s) + kl_weight * (log π - log p) = reward (Nachum et al. 2017).

    The policy that maximizes the reward minus kl_weight * KL closes it for every turn, whoever wrote that turn.

    Args:
        negative_weight: how much the adapters learn from a turn that earned less than its Q-value. At 1, pushing down
            old failures moves probability to text that was never tried, and training can collapse. Below 1, gaps that
            cannot close, as with noisy rewards, leave the policy leaning towards the turns that did well.
    """

    needs_target = False

    def __init__(self, negative_weight: PositiveFraction = 0.1) -> None:
        self._negative_weight = negative_weight

    def require_head(self, head: Any) -> None:
        _require_lora(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        now = online(batch.observations, training=True)
        advantage = now.features.advantage
        is_short = batch.rewards < now.q_values[:, 0]
        # The same value, with a smaller gradient where the reward fell short. V learns from every turn alike.
        advantage += tf.where(is_short, 1 - self._negative_weight, 0.0) * (tf.stop_gradient(advantage) - advantage)
        q_values = now.state_values + advantage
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
