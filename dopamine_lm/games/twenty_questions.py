"""Twenty Questions with a fixed list of questions, which are answered from a table."""

import os
from pathlib import Path
from typing import Any

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError
from dopamine_lm.games.common import Start, Step, pick, require_offered
from dopamine_lm.utils.tables import read_table

_TURNS = 20
OUR_TABLE = Path(__file__).with_suffix(".csv")
_ANSWERS = {"yes": True, "y": True, "true": True, "1": True, "no": False, "n": False, "false": False, "0": False}


class TwentyQuestions(gymnasium.Env[str, str]):
    """Identify a secret object. Every question gives a reward of -1, except the correct guess, which gives 0.

    Args:
        table: a CSV file with a row for each object, and a column of yes and no for each question.
    """

    def __init__(self, table: str | os.PathLike[str] = OUR_TABLE) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._answers = read_answers(table)
        self._objects = list(self._answers)
        questions = list(self._answers[self._objects[0]])
        guesses = [_guess(name) for name in self._objects]
        self._offered = questions + guesses

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._object = pick(self._objects, seed, self.np_random)
        self._turn = 0
        return "I am thinking of something. Ask me questions to find it.", {"valid_actions": list(self._offered)}

    def step(self, action: str) -> Step:
        require_offered(action, self._offered)
        self._turn += 1
        won = action == _guess(self._object)
        answer = "Yes." if won or self._answers[self._object].get(action) else "No."
        info = {"valid_actions": list(self._offered), "won": won}
        reward = 0.0 if won else -1.0
        ended = won or self._turn == _TURNS
        return f"{action} {answer}", reward, ended, False, info


def _guess(name: str) -> str:
    return f"Is it the {name}?"


def read_answers(path: str | os.PathLike[str]) -> dict[str, dict[str, bool]]:
    header, *rows = read_table(Path(path), "table", is_header=lambda names: len(names) > 1)
    _, columns = header
    questions = columns[1:]
    if not rows or not questions or not all(questions):
        raise UserError(f"{path} needs a question over each column but the first, and a row for each object.")
    table = {}
    for place, (name, *cells) in rows:
        if not name or name in table:
            raise UserError(f"{place}: the object's name, {name!r}, is empty or repeated.")
        for question, cell in zip(questions, cells, strict=True):
            if cell.lower() not in _ANSWERS:
                raise UserError(f"{place}: the answer to {question!r} is {cell!r}, not yes or no.")
        table[name] = {question: _ANSWERS[cell.lower()] for question, cell in zip(questions, cells, strict=True)}
    return table
