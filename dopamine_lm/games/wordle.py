"""Wordle with the rules and rewards of LMRL-Gym's."""

import functools
import os
import unicodedata
from typing import Any

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError, import_extra
from dopamine_lm.games.common import Start, Step, pick, require_offered
from dopamine_lm.utils.text_files import read_text

_LETTERS = 5
TRIES = 6


class Wordle(gymnasium.Env[str, str]):
    """Guess the secret word. Every listed word is a valid action at every turn, and a wrong guess gives -1.

    Args:
        words: a file with a five-letter word on each line. By default, those of the package wonderwords.
    """

    def __init__(self, words: str | os.PathLike[str] | None = None) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._words = _packaged_words() if words is None else _read_words(words)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        # Drawn at random: cycling through the sorted list would give an evaluation words with one first letter.
        self._secret = pick(self._words, None, self.np_random)
        self._guesses: list[str] = []
        return "Wordle", {"valid_actions": list(self._words)}

    def step(self, action: str) -> Step:
        require_offered(action, self._words)
        self._guesses.append(action)
        won = action == self._secret
        info = {"valid_actions": list(self._words), "won": won}
        ended = won or len(self._guesses) == TRIES
        reward = 0.0 if won else -1.0
        return f"{action} {feedback(action, self._secret)}", reward, ended, False, info

    def scripted_action(self) -> str:
        """Returns a random word that is consistent with all the feedback so far."""
        fitting = list(self._words)
        for guess in self._guesses:
            shown = feedback(guess, self._secret)
            fitting = [word for word in fitting if feedback(guess, word) == shown]
        return pick(fitting, None, self.np_random)


def feedback(guess: str, secret: str) -> str:
    """Shows a letter in upper case if it is in place, in lower case if it is elsewhere in the word, and else as -."""
    marks = []
    for guessed, true in zip(guess, secret, strict=True):
        if guessed == true:
            marks.append(guessed.upper())
        elif guessed in secret:
            marks.append(guessed)
        else:
            marks.append("-")
    return "".join(marks)


@functools.cache
def _packaged_words() -> tuple[str, ...]:
    package = import_extra("wonderwords", "wordle")
    words = package.RandomWord().filter(regex=f"[a-z]{{{_LETTERS}}}")
    return tuple(sorted(set(package.filter_profanity(words))))


def _read_words(path: str | os.PathLike[str]) -> tuple[str, ...]:
    words = set()
    for number, line in enumerate(read_text(path, "word list").splitlines(), start=1):
        word = unicodedata.normalize("NFC", line.strip().lower())
        if word:
            if len(word) != _LETTERS or not word.isalpha():
                raise UserError(f"{path}, line {number}: {line[:40]!r} is not one word of five letters.")
            if any(letter.upper() == letter or len(letter.upper()) > 1 for letter in word):
                raise UserError(f"{path}, line {number}: each letter of {word!r} needs a capital, for the feedback.")
            words.add(word)
    if not words:
        raise UserError(f"The word list {path} is empty.")
    return tuple(sorted(words))
