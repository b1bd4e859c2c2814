"""Epsilon-greedy exploration among the allowed actions."""

from collections.abc import Callable

import numpy as np

from dopamine_lm.core.policy import Options

EPSILON_GREEDY_SETTINGS = ("epsilon_start", "epsilon_train", "epsilon_decay_period", "longest_random_repeat")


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


class EpsilonGreedy:
    """Takes a random action with probability epsilon, and otherwise the best one.

    Args:
        epsilon: a function of the agent's step count.
        temperature: above 0, the action that is not random is drawn from the softmax of the scores.
        longest_repeat: a random action is held for 1 to this many steps, all as likely (after Dabney et al. 2021).
    """

    def __init__(self, epsilon: Callable[[int], float], temperature: float = 0.0, longest_repeat: int = 1) -> None:
        self.epsilon, self._temperature, self._longest_repeat = epsilon, temperature, longest_repeat
        self._repeats: dict[int, list[int]] = {}  # by lane: the held action, and how many more steps it gets

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        allowed = options.allowed
        explores = rng.random(len(allowed)) < self.epsilon(options.step)
        exploring = np.count_nonzero(explores)  # faster than .all() and .any()
        if exploring == len(allowed):
            actions = random_allowed(allowed, rng)
        else:
            noise = rng.gumbel(0, self._temperature, allowed.shape) if self._temperature else 0.0
            actions = best_allowed(options["scores"] + noise, allowed)
            if exploring:
                actions[explores] = random_allowed(allowed[explores], rng)
        for lane, chosen in enumerate(actions.tolist() if self._longest_repeat > 1 else ()):
            action, steps_left = self._repeats.pop(lane, (chosen, 0))
            if steps_left and allowed[lane, action]:
                actions[lane], self._repeats[lane] = action, [action, steps_left - 1]
            elif explores[lane]:
                self._repeats[lane] = [chosen, int(rng.integers(self._longest_repeat))]
        return actions

    def begin_episode(self, lane: int) -> None:
        self._repeats.pop(lane, None)

    def state(self) -> list[tuple[int, list[int]]]:
        return list(self._repeats.items())

    def restore(self, state: list[tuple[int, list[int]]]) -> None:
        self._repeats = dict(state)
