"""Epsilon-greedy choice among the allowed actions."""

import numpy as np


def linear_epsilon(step: int, warm_up: int, decay_period: int, final: float, start: float = 1.0) -> float:
    """Dopamine's schedule: `start` through the warm-up, then a straight line down to `final`."""
    if step < warm_up:
        return start
    remaining = max(0.0, 1.0 - (step - warm_up) / decay_period) if decay_period else 0.0
    return final + (start - final) * remaining


def best_allowed(scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, scores, -np.inf).argmax(axis=-1)


def random_allowed(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return best_allowed(rng.random(allowed.shape), allowed)
