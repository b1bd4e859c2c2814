"""Evaluates on logged episodes that training never saw."""

from typing import cast

import numpy as np
import tensorflow as tf

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.memory import Overlays
from dopamine_lm.core.policy import best_allowed, require_finite
from dopamine_lm.errors import warn
from dopamine_lm.learning.losses import call_loss
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.estimation import ReturnEstimator, distrust
from dopamine_lm.offline.fillers import Filler, room_for
from dopamine_lm.replay.batches import Sample
from dopamine_lm.replay.stores import States
from dopamine_lm.utils.compiled import Compiled


class HeldOutEvaluator:
    """Reports the mean loss, with the network as its own target, and how often the policy picks the logged action.

    Where the logs have rewards, and the policy chooses among actions, its `estimator` adds the policy's return.
    """

    def __init__(self, agent: DQNAgent, dataset: Dataset, filler: Filler, clip_rewards: bool) -> None:
        self._agent = agent
        self._filler = filler
        self._scored = Compiled(self._score, agent.jit_compile)
        _, held_out = dataset.split(holds_out=True)
        with room_for(filler, held_out) as observations:
            recorder = agent.spare_recorder(observations, clip_rewards)
        # On a resume, training's texts are not restored yet.
        with Overlays(agent.task.caches, reads_through=False).entered():
            # An action that the policy cannot take counts as a miss, and has no loss.
            self._is_possible = filler.fill(recorder, held_out, trains=False)
        self._replay = recorder.replay
        can_estimate = filler.keeps_steps and held_out.episodes and dataset.returns
        self.estimator = ReturnEstimator(agent, dataset, filler, held_out) if can_estimate else None

    def __call__(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        total = len(self._replay)
        if not (seeds and total):
            return Evaluation([], {}, {})
        agent = self._agent
        size = agent.batch_size
        loss = 0.0
        agreements = 0
        for start in range(0, total, size):
            check()
            slots = np.arange(start, start + size) % total  # the last batch keeps its shape
            sample = agent.learner.read(self._replay, slots, np.ones(size, np.float32))
            batch = sample.batch
            errors, scores = self._scored(sample, np.array(agent.steps, np.int64))
            require_finite(scores[batch.action_mask])
            choices = best_allowed(scores - agent.policy.penalties(batch.observations), batch.action_mask)
            counts = self._is_possible[slots] & (np.arange(size) < total - start)
            loss += float(errors[counts].sum())
            agreements += int((choices == batch.actions)[counts].sum())
        possible = int(self._is_possible.sum())
        others = self._filler.held_out_metrics(agreements / total, possible / total)
        if self.estimator:
            estimate = self.estimator.estimate(check)
            others |= {"estimated_return": estimate.value, "support": estimate.support}
        return Evaluation([], {"loss": loss / possible if possible else None, **others}, {})

    def in_full(self, seed: int) -> dict[str, object]:
        """Returns what `evaluate` prints, with the estimate's interval, which takes ten times as long."""
        metrics = self(range(1), None, lambda: None).metrics
        if self.estimator is None:
            return dict(metrics)
        doubt = distrust(cast(float, metrics["support"]))
        if doubt:
            warn(doubt)
        return {
            "estimated_return": metrics["estimated_return"],
            "interval": self.estimator.interval(cast(float, metrics["estimated_return"]), seed),
            "logged_return": self.estimator.logged_return,
            "support": metrics["support"],
            "trusted": doubt is None,
            **metrics,
        }

    def _score(self, sample: Sample, step: tf.Tensor) -> list[tf.Tensor]:
        def forward(states: States, seed: tf.Tensor | None = None, training: bool = False) -> Values:
            return self._agent.task.network(states)  # no noise, and no running average moves

        network = cast(QNetwork, forward)
        _, errors, _ = call_loss(self._agent.learner.loss, network, network, sample, tf.zeros([2], tf.int64), step)
        return [errors, self._filler.scores(forward(sample.batch.observations))]
