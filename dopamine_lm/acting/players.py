"""Plays episodes without learning. Evaluation and saved policies all choose their actions here."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dopamine_lm.acting import exploration
from dopamine_lm.acting.policy import Actor
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.networks.distributions import require_finite


class Decision(NamedTuple):
    action: int
    q_values: np.ndarray
    scores: np.ndarray  # after the rule against loops
    allowed: np.ndarray
    explored: bool


class Players:
    """An episode on each of several lanes."""

    def __init__(self, actor: Actor, lanes: int = 1, epsilon: float = 0.0) -> None:
        self._actor, self._epsilon = actor, epsilon
        self._memories = [actor.new_memory() for _ in range(lanes)]
        self._states = [actor.blank_state] * lanes

    def forget(self, lane: int) -> None:
        self._memories[lane] = self._actor.new_memory()

    def q_values(self, lane: int, step: TimeStep) -> np.ndarray:
        """Returns what `act` would find, and remembers nothing."""
        q_values = self._actor.q_values(self._actor.states([copy.copy(self._memories[lane]).see(step)]))[0]
        allowed = step.allowed(self._actor.spec)
        require_finite(q_values[: len(allowed)][allowed])
        return q_values

    def act(self, steps: Mapping[int, TimeStep], rngs: Mapping[int, np.random.Generator]) -> dict[int, Decision]:
        """Answers the newest step of each lane in play, with that lane's generator."""
        actor = self._actor
        memories = {lane: copy.copy(self._memories[lane]) for lane in steps}  # a refused step leaves no trace
        for lane, step in steps.items():
            self._states[lane] = memories[lane].see(step)
        states = actor.states(self._states)  # idle lanes stay in the batch, so that it keeps its shape
        q_values = actor.q_values(states)
        scores = q_values - actor.repeat_penalties(states)
        choices = {}
        for lane, step in steps.items():
            allowed, rng = step.allowed(actor.spec), rngs[lane]
            own_q_values, own_scores = q_values[lane, : len(allowed)], scores[lane, : len(allowed)]
            require_finite(own_q_values[allowed])
            explores = rng.random() < self._epsilon
            ranking = rng.random(len(allowed)) if explores else own_scores + actor.sampling_noise(allowed.shape, rng)
            action = int(exploration.best_allowed(ranking, allowed))
            choices[lane] = Decision(action, own_q_values, own_scores, allowed, explores)
            memories[lane].took(action)
            self._memories[lane] = memories[lane]
        return choices
