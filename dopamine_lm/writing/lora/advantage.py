"""Learning across turns: a critic learns from all of replay, and the policy clones the turns that it prefers.

This is implicit Q-learning (Kostrikov et al. 2022) with whole turns as the actions. B is the batch size.
"""

from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, NonNegative, PositiveFraction
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.loss_math import expectile_loss
from dopamine_lm.learning.losses import LossOutput, UnitlessLoss, weighted
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.batches import Batch
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.lora.losses import SupervisedLoss, require_head
from dopamine_lm.writing.lora.turn_critic import ActorCritic, TurnCritic

_CRITIC_UPDATES = 8  # for each of the policy's batches
_CRITIC_BATCH_SIZE = 64
_CRITIC_RATE = 1e-3
_TARGET_SHARE = 0.5  # of the way that the target critic moves after those updates
_CANDIDATES = 32  # for each turn of a batch
_EVENING_OUT = 0.5  # at 1, replies would be drawn alike however often the policy wrote them
_MOST_SURPRISE = 3.0  # nats. Nonsense is rarer still, and gains no more.
_EPISODE_SHARE = 0.5  # of beta. While the critic's errors are as large as the advantages, the return tells more.
_OUTCOME_SHARE = 0.5  # of an advantage. Q evens out luck, and what really followed shows what Q has yet to learn.


@configurable()
class AdvantageWeightedLoss(SupervisedLoss):
    """Cloning, of turns that are drawn the more often the higher their advantage is (Peng et al. 2019).

    It only ever raises the probability of what was written, so none moves to text that was never tried.

    Args:
        beta: a turn is drawn in proportion to exp(beta * (a + r / 2)), where a and r are the standard scores of its
            advantage and of its episode's return. So the rewards' size does not matter. At 0, both are ignored.
        expectile: 0.5 values the replies in replay as they come, and near 1 the best of them.
        trace_decay: λ of the λ-returns, which reach up to `DQNAgent.update_horizon` turns ahead.
    """

    needs_dataset = False
    learns_values = True
    has_variables = False  # the network holds the critic's, and `state` has the rest

    def __init__(self, beta: NonNegative = 4.0, expectile: PositiveFraction = 0.9, trace_decay: Fraction = 0.8) -> None:
        self._beta = beta
        self._expectile = expectile
        self._trace_decay = trace_decay

    def require_head(self, head: Any) -> None:
        require_head(self, head, TurnCritic, "dialogue/online.gin")

    def begin_training(self, learner: Learner, replay: Replay) -> None:
        self._of_policy = learner
        self._network = cast(ActorCritic, learner.online)
        critic = self._network.critic
        self._of_critic = Learner(
            critic,
            critic.twin(derive_seed(learner.seed, "target")),
            TurnValueLoss(self._expectile),
            keras.optimizers.Adam(_CRITIC_RATE),
            augmentation=None,
            horizon=learner.horizon,
            gamma=learner.gamma,
            batch_size=_CRITIC_BATCH_SIZE,
            batches_per_update=1,
            seed=derive_seed(learner.seed, "critic"),
            jit_compile=learner.jit_compile,
        )
        self._of_critic.optimizer.build(self._of_critic.trainable)

    def draw(
        self, replay: Replay, batches: int, rng: np.random.Generator, tally: Tally
    ) -> tuple[np.ndarray, np.ndarray]:
        """Trains the critic. Returns the slots that the policy is to clone and their weights, both [batches, B]."""
        for _ in range(batches):
            self._train_critic(replay, rng, tally)
        batch_size = self._of_policy.batch_size
        candidates, weights = replay.sample(batches, batch_size * _CANDIDATES, rng)
        advantages, returns = self.judge(replay, candidates.ravel())
        turns = replay.transitions(candidates.ravel(), 1, 1.0).observations.ravel()
        scores = preferences(advantages, returns, self._beta) + rarities(turns)
        scores = scores.reshape(candidates.shape)
        # With this noise, the highest scores are a sample without replacement (Kool et al. 2019).
        perturbed = scores + rng.gumbel(size=scores.shape)
        chosen = np.argsort(-perturbed)[:, :batch_size]
        return np.take_along_axis(candidates, chosen, 1), np.take_along_axis(weights, chosen, 1)

    def judge(self, replay: Replay, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Maps [N] slots to [N] advantages, and to their episodes' [N] returns, in which V stands for the far future.

        An advantage is a blend of Q and the λ-return, less V.
        """
        network = self._network
        gamma = self._of_policy.gamma
        turns = replay.transitions(slots, 1, gamma).observations
        values, expected = network.estimate(network.summaries(turns))
        shares = self._horizons()
        returns = {}
        for horizon in {*shares, self._of_policy.horizon}:
            ahead = replay.transitions(slots, horizon, gamma)
            next_values, _ = network.estimate(network.summaries(ahead.next_observations))
            returns[horizon] = ahead.rewards + ahead.discounts * next_values
        outcomes = sum(share * returns[horizon] for horizon, share in shares.items())
        advantages = (1 - _OUTCOME_SHARE) * expected + _OUTCOME_SHARE * (outcomes - values)
        earned = np.array([turn.earned for turn in turns.ravel()])
        return advantages, earned + returns[self._of_policy.horizon]

    def state(self) -> State:
        return self._of_critic.state()

    def restore(self, state: State) -> None:
        self._of_critic.restore(state)

    def _train_critic(self, replay: Replay, rng: np.random.Generator, tally: Tally) -> None:
        """Each batch draws one horizon, so that on average the targets are λ-returns."""
        learner = self._of_critic
        learner.gamma = self._of_policy.gamma  # a hook may have changed it
        learner.skips_overflows = self._of_policy.skips_overflows
        horizons = self._horizons()
        samples = []
        for slots, weights in zip(*replay.sample(_CRITIC_UPDATES, _CRITIC_BATCH_SIZE, rng), strict=True):
            learner.horizon = rng.choice(list(horizons), p=list(horizons.values()))
            samples.append(learner.read(replay, slots, weights))
        stacked = tf.nest.map_structure(lambda *arrays: np.stack(arrays), *samples)
        wait = learner.start_updates(stacked, self._of_policy.updates, rate_factor=1.0)
        _, metrics = wait()
        learner.sync_target(_TARGET_SHARE)
        if metrics:  # a server may have skipped them all
            tally.add("critic_loss", float(metrics["loss"].mean()))
            tally.add("mean_q", float(metrics["mean_q"].mean()))

    def _horizons(self) -> dict[int, float]:
        """Returns each n-step return's share of the λ-return, by n."""
        longest = self._of_policy.horizon
        decay = self._trace_decay
        shares = {n: (1 - decay) * decay ** (n - 1) for n in range(1, longest)}
        shares[longest] = decay ** (longest - 1)
        return {n: share for n, share in shares.items() if share}


def preferences(advantages: np.ndarray, returns: np.ndarray, beta: float) -> np.ndarray:
    """Returns the logarithms of the turns' weights.

    The caps keep a few turns that decide much from taking all, and leave a good turn of a bad episode its chance.
    """
    of_turns = np.minimum(_standard_scores(advantages), 1)
    of_episodes = np.clip(_standard_scores(returns), -1, 1)
    return beta * (of_turns + _EPISODE_SHARE * of_episodes)


def _standard_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def rarities(turns: np.ndarray) -> np.ndarray:
    """Returns what is added to the logarithms of the turns' weights, for how unlikely the policy was to write them.

    A policy that clones itself keeps every habit, and stops exploring. With this, equally good replies even out.
    """
    surprises = [turn.reading.surprise if turn.reading else 0.0 for turn in turns]
    return _EVENING_OUT * np.minimum(surprises, _MOST_SURPRISE)


class TurnValueLoss(UnitlessLoss):
    """Q regresses on the rewards and the next V, and V on an expectile of Q. Both targets are the lagging critic's."""

    def __init__(self, expectile: float) -> None:
        self._expectile = expectile

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        turns = batch.observations.for_learning()
        now = online(turns, training=True)
        q_values = now.q_values[:, 0]
        # A twin bootstraps from itself. From the other's guesses at states that it has never seen, values diverge.
        next_values = target(batch.next_observations.for_learning()).state_values
        returns = batch.rewards + batch.discounts * next_values
        lagging = target(turns).q_values[:, 0]
        errors = tf.square((returns - q_values) / now.unit)
        errors += expectile_loss((lagging - now.state_values) / now.unit, self._expectile)
        return weighted(errors, q_values, batch)
