"""Evaluates on logged episodes that training never saw."""

from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.acting.exploration import best_allowed
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.learning.objective import Sample
from dopamine_lm.networks.distributions import Values, require_finite
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.offline.implicit import policy_terms
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.writing.lora.network import Lora


class HeldOutEvaluator:
    """Reports the mean loss, with the network as its own target, and how often the policy picks the logged action.

    Args:
        is_possible: false for a logged token outside the model's top k. It counts as a miss, and has no loss.
        beta: the tilt of a language model's probabilities, or None for a policy that is greedy in its values.
    """

    def __init__(self, agent: DQNAgent, replay: Replay, is_possible: np.ndarray, beta: float | Auto | None) -> None:
        self._agent, self._replay, self._is_possible, self._beta = agent, replay, is_possible, beta
        self._scored = Compiled(self._score, agent.jit_compile)

    def __call__(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        total, size = len(self._replay) if seeds else 0, self._agent.batch_size
        loss = agreements = 0.0
        for start in range(0, total, size):
            check()
            slots = np.arange(start, start + size) % total  # the last batch keeps its shape
            sample = self._agent.learner.read(self._replay, slots, np.ones(size, np.float32))
            batch, (errors, scores) = sample.batch, self._scored(sample, np.array(self._agent.steps, np.int64))
            choices = best_allowed(scores - self._agent.task.penalties(batch.observations), batch.action_mask)
            counts = self._is_possible[slots] & (np.arange(size) < total - start)
            require_finite(scores[batch.action_mask])
            loss += float(errors[counts].sum())
            agreements += int((choices == batch.actions)[counts].sum())
        if not total:
            return Evaluation([], {}, {})
        possible = int(self._is_possible.sum())
        metrics: dict[str, float | None] = {"loss": loss / possible if possible else None}
        if not isinstance(self._agent.task.network.encoder, Lora):  # a logged turn is its state's only action
            metrics["agreement"] = agreements / total
        return Evaluation([], metrics | ({} if self._beta is None else {"outside_top_k": 1 - possible / total}), {})

    def _score(self, sample: Sample, step: tf.Tensor) -> list[tf.Tensor]:
        def network(states: Any, seed: Any = None, training: bool = False) -> Values:
            return self._agent.task.network(states)  # no noise, and no running average moves

        _, errors, _ = self._agent.learner.objective(network, network, sample, tf.zeros([2], tf.int64), step)
        values = network(sample.batch.observations)
        if self._beta is None:
            return [errors, values.q_values]
        clone, q_values = policy_terms(values)
        return [errors, values.log_prior + clone + self._agent.task.network.tilt(self._beta) * q_values / values.unit]
