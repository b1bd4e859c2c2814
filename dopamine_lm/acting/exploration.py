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


class Persistence:
    """Repeats each random action for 1 to `longest` steps, all as likely (after Dabney et al. 2021)."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self.repeats: dict[int, list[int]] = {}  # by lane: the action, and how many more steps it gets

    def extend(self, actions: np.ndarray, explores: np.ndarray, allowed: np.ndarray, rng: np.random.Generator) -> None:
        """Changes `actions` in the lanes that are repeating one."""
        for lane, chosen in enumerate(actions.tolist()):
            action, steps_left = self.repeats.pop(lane, (chosen, 0))
            if steps_left and allowed[lane, action]:
                actions[lane], self.repeats[lane] = action, [action, steps_left - 1]
            elif explores[lane]:
                self.repeats[lane] = [chosen, int(rng.integers(self._longest))]
