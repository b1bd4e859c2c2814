"""Epsilon-greedy choice among the allowed actions."""

import numpy as np


def linear_epsilon(step: int, warm_up: int, decay_period: int, final: float) -> float:
    """Dopamine's schedule: 1 through the warm-up, then a straight line down to `final`."""
    if step < warm_up:
        return 1.0
    remaining = max(0.0, 1.0 - (step - warm_up) / decay_period) if decay_period else 0.0
    return final + (1.0 - final) * remaining


def best_allowed(scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, scores, -np.inf).argmax(axis=-1)


def random_allowed(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return best_allowed(rng.random(allowed.shape), allowed)
