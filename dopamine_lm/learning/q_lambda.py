"""PQN's loss (Gallici et al. 2025): Peng's Q(λ) on the newest rollout, with no target network."""

import functools
import math
from typing import cast

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, Positive
from dopamine_lm.errors import UserError
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.loss_math import greedy_actions, select
from dopamine_lm.learning.losses import LossOutput, UnitlessLoss, regression, require_mean_values, weighted
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.q_network import Layer, QNetwork
from dopamine_lm.replay.batches import Batch
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.samplers import RolloutSampler
from dopamine_lm.replay.stores import States
from dopamine_lm.utils.compiled import Compiled


@configurable()
class QLambdaLoss(UnitlessLoss):
    """Regresses on λ-returns, which the online network makes once for each rollout, before it trains on it.

    Args:
        trace_decay: λ. At 0 the return is one step's, and at 1 it runs to the rollout's end.
    """

    needs_target = False

    def __init__(self, trace_decay: Fraction = 0.65, huber_delta: Positive | None = None) -> None:
        self._trace_decay = trace_decay
        self.huber_delta = huber_delta

    def require_head(self, head: Layer) -> None:
        """Refuses a head that learns more than the mean return."""
        require_mean_values(self, head)

    def begin_training(self, learner: Learner, replay: Replay) -> None:
        """Checks that replay deals out rollouts of single steps, and makes room for their returns."""
        if not isinstance(replay.sampler, RolloutSampler) or learner.horizon != 1:
            raise UserError("QLambdaLoss needs DQNAgent.sampler = @RolloutSampler and DQNAgent.update_horizon = 1.")
        self._best_values = Compiled(functools.partial(_best_values, learner.online), learner.jit_compile)
        self._returns = np.zeros(replay.capacity, np.float32)

    def label_replay(self, learner: Learner, replay: Replay) -> np.ndarray:
        """Returns a target for each slot of replay, [capacity], in which the newest rollout's λ-returns are new."""
        slots = cast(RolloutSampler, replay.sampler).rollout(replay.live_rows("windows"))
        batches = math.ceil(len(slots) / learner.batch_size)
        steps = []
        for part in np.resize(slots, (batches, learner.batch_size)):  # repeats fill the last, so one shape is compiled
            batch = replay.transitions(part, 1, learner.gamma)
            next_values = self._best_values(batch.next_observations, batch.next_action_mask)[0]
            steps.append([batch.rewards, batch.discounts, next_values])
        rewards, discounts, next_values = np.concatenate(steps, axis=1)[:, : len(slots)]
        following = replay.following(slots)
        self._returns[slots] = lambda_returns(rewards, discounts, next_values, following, self._trace_decay)
        return self._returns

    def __call__(self, online: QNetwork, target: None, batch: Batch, seed: tf.Tensor) -> LossOutput:
        """Returns the scalar loss, the errors [batch] and the metrics. The batch's rewards are the λ-returns."""
        now = online(batch.observations, fold_in(seed, 0), training=True)
        errors = regression(now, batch.rewards[:, None], batch, self.huber_delta)
        return weighted(errors, select(now.q_values, batch.actions), batch)


def lambda_returns(
    rewards: np.ndarray, discounts: np.ndarray, next_values: np.ndarray, following: np.ndarray, trace_decay: float
) -> list[float]:
    """G = r + gamma ((1 - λ) V' + λ G') (Peng and Williams 1996), for N steps that are oldest first. All are [N].

    `following` is the index of the episode's next step, or -1 where there is none, and then G = r + gamma V'.
    """
    returns = (rewards + discounts * next_values).tolist()
    shares = (trace_decay * discounts).tolist()
    values = next_values.tolist()
    successors = following.tolist()
    for index in reversed(range(len(returns))):
        after = successors[index]
        if after >= 0:
            returns[index] += shares[index] * (returns[after] - values[index])
    return returns


def _best_values(network: QNetwork, states: States, allowed: tf.Tensor) -> list[tf.Tensor]:
    q_values = network(states).q_values
    return [select(q_values, greedy_actions(q_values, allowed))]
