"""Wordle with the rules and rewards of LMRL-Gym's."""

import functools
import os
import unicodedata
from typing import Any

import gymnasium

from dopamine_lm.envs.games.common import Start, Step, import_extra, pick, require_offered, text_space
from dopamine_lm.errors import UserError
from dopamine_lm.text_files import read_text

_LETTERS, _TRIES = 5, 6


class Wordle(gymnasium.Env[str, str]):
    """Every word is on offer at every turn. A miss costs 1.

    Args:
        words: a file with a five-letter word on each line. By default, those of the package wonderwords.
    """

    def __init__(self, words: str | os.PathLike[str] | None = None) -> None:
        self.observation_space, self.action_space = text_space(), text_space()
        self._words = _packaged_words() if words is None else _read_words(words)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._secret = pick(self._words, None, self.np_random)  # in turn, an evaluation would keep to one initial
        self._board: list[str] = []
        return "Wordle", {"valid_actions": list(self._words)}

    def step(self, action: str) -> Step:
        require_offered(action, self._words)
        self._board.append(f"{action} {feedback(action, self._secret)}")
        won = action == self._secret
        info = {"valid_actions": list(self._words), "won": won}
        return "\n".join(self._board), 0.0 if won else -1.0, won or len(self._board) == _TRIES, False, info


def feedback(guess: str, secret: str) -> str:
    """G for a letter in its place, Y for one that is anywhere else in the word, however often, and - for the rest."""
    return "".join(
        "G" if mine == true else "Y" if mine in secret else "-" for mine, true in zip(guess, secret, strict=True)
    )


@functools.cache
def _packaged_words() -> tuple[str, ...]:
    package = import_extra("wonderwords", "wordle")
    words = package.RandomWord().filter(regex=f"[a-z]{{{_LETTERS}}}")
    return tuple(sorted(set(package.filter_profanity(words))))


def _read_words(path: str | os.PathLike[str]) -> tuple[str, ...]:
    words = set()
    for number, line in enumerate(read_text(path, "word list").splitlines(), start=1):
        if word := unicodedata.normalize("NFC", line.strip().lower()):
            if len(word) != _LETTERS or not word.isalpha():
                raise UserError(f"{path}, line {number}: {line[:40]!r} is not one word of five letters.")
            words.add(word)
    if not words:
        raise UserError(f"The word list {path} is empty.")
    return tuple(sorted(words))
