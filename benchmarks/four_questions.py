"""Games of four questions, which pay 1 at the end if all four answers were right.

The method's settings were chosen on the waiter and the doorman, and never on the courier.
"""

from typing import NamedTuple

import gymnasium
import numpy as np

from dopamine_lm.games.common import pick, words


class Question(NamedTuple):
    text: str
    right: str
    wrong: str


def waiter(rng: np.random.Generator) -> Question:
    right, wrong = rng.permutation(["tea", "coffee", "milk", "juice", "water", "soup", "wine", "beer"])[:2]
    order = pick([f"I want {right}, not {wrong}.", f"No {wrong}, I want {right}."], None, rng)
    return Question(f"{order} What do I want?", right, wrong)


def courier(rng: np.random.Generator) -> Question:
    right, wrong = rng.permutation(["red", "blue", "green", "white", "black", "yellow", "brown", "pink"])[:2]
    gates = rng.permutation([f"The {right} gate is open.", f"The {wrong} gate is shut."])
    return Question(f"{' '.join(gates)} Which gate do you take?", right, wrong)


def doorman(rng: np.random.Generator) -> Question:
    """Nobody tells the player the rule, and it follows from nothing that a model knows."""
    colour = pick(["red", "white", "brown", "blue", "green", "black"], None, rng)
    answers = ("yes", "no") if colour in ("red", "white", "brown") else ("no", "yes")
    return Question(f"May a guest in {colour} enter, yes or no?", *answers)


GAMES = {"waiter": waiter, "courier": courier, "doorman": doorman}


class FourQuestions(gymnasium.Env):
    """A reply with neither answer in it, or with both, is asked again, and uses up one of the episode's turns."""

    observation_space = action_space = gymnasium.spaces.Text(1000)

    def __init__(self, game: str, questions: int = 4) -> None:
        self._new_question = GAMES[game]
        self._questions = questions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._marks = []
        self._turns = 0
        self._question = self._new_question(self.np_random)
        return f"Answer in one word. {self._question.text}", {}

    def step(self, action: str):
        self._turns += 1
        _, right, wrong = self._question
        said = {right, wrong}.intersection(words(action))
        remark = ""
        if len(said) == 1:
            self._marks.append(right in said)
            remark = "Good. " if right in said else "Oh dear. "
            self._question = self._new_question(self.np_random)
        if len(self._marks) < self._questions and self._turns < 2 * self._questions:
            return remark + self._question.text, 0.0, False, False, {}
        return "That is all.", float(sum(self._marks) == self._questions), True, False, {}


gymnasium.register("FourQuestions-v0", FourQuestions, disable_env_checker=True)
