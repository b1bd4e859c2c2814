"""Plays episodes with a policy that does not learn."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dopamine_lm.acting.exploration import EpsilonGreedy
from dopamine_lm.core.memory import Memory
from dopamine_lm.core.policy import Policy
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.text.cache import Overlay


class Decision(NamedTuple):
    action: int
    q_values: np.ndarray
    scores: np.ndarray  # the Q-values less the penalties for repeated actions
    allowed: np.ndarray


class Players:
    """Keeps the memory of one episode in each of several lanes. Idle lanes stay in the batch, to keep its shape."""

    def __init__(self, policy: Policy, lanes: int = 1, epsilon: float = 0.0) -> None:
        self._policy, self._exploration = policy, EpsilonGreedy(lambda step: epsilon, policy.temperature)
        self._memories = [policy.task.new_memory() for _ in range(lanes)]
        self._own_texts = Overlay(policy.task.caches, reads_through=True)

    def begin_episode(self, lane: int) -> None:
        self._memories[lane] = self._policy.task.new_memory()

    def q_values(self, lane: int, step: TimeStep) -> np.ndarray:
        """Returns the Q-values that `act` would find, and remembers nothing."""
        return self._policy.options([self._after(lane, step)])["q_values"][0]

    def act(self, steps: Mapping[int, TimeStep], rngs: Mapping[int, np.random.Generator]) -> dict[int, Decision]:
        """Answers the newest step of each lane in play, with that lane's generator."""
        with self._own_texts:
            self._policy.task.encode_texts(steps.values())
        seen = {lane: self._after(lane, step) for lane, step in steps.items()}
        lanes, spare = range(len(self._memories)), next(iter(seen.values()))
        memories = [seen.get(lane, spare) for lane in lanes]
        actions, options = self._policy.act(memories, self._exploration, [rngs.get(lane) for lane in lanes])
        decisions = {}
        for lane, memory in seen.items():
            q_values, scores = (options[name][lane, : len(memory.allowed)] for name in ("q_values", "scores"))
            decisions[lane] = Decision(actions[lane], q_values, scores, memory.allowed)
            memory.took(actions[lane])
            self._memories[lane] = memory
        return decisions

    def _after(self, lane: int, step: TimeStep) -> Memory:
        """Returns a copy, so that a step which is refused leaves no trace."""
        memory = copy.copy(self._memories[lane])
        with self._own_texts:
            memory.see(step)
        return memory
