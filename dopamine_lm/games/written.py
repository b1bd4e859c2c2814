"""The maze, Text-Nav and Wordle for an agent that writes. Each reads a move from the text, and asks its listed game."""

import os
from typing import Any

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.games.common import Start, Step, pick, words
from dopamine_lm.games.maze import MOVES, Maze
from dopamine_lm.games.text_nav import TextNav
from dopamine_lm.games.wordle import TRIES, Wordle

_NO_MOVE_REWARD = -4.0
_FURNITURE = {"table", "fridge", "chest"}
_OPTIONAL_WORDS = {"the", "a", "an", "to", "from", "on", "in", "into", "up", *_FURNITURE}
_VERBS = {"walk": "go", "move": "go", "get": "take", "pick": "take", "insert": "put", "place": "put", "shut": "close"}


class WrittenMaze(gymnasium.Env[str, str]):
    """Text that is no move costs 4, and leaves you in place."""

    def __init__(self, show_position: bool = True) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._maze = Maze(show_position)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._view, _ = self._maze.reset(seed=seed)
        return f"Write up, down, left or right. {self._view}", {}

    def step(self, action: str) -> Step:
        match words(action):
            case [move] | ["move" | "go", move] if move in MOVES:
                step = self._maze.step(list(MOVES).index(move))
                self._view = step[0]
                return step
        return self._view, _NO_MOVE_REWARD, False, False, {"won": False}

    def scripted_action(self) -> str:
        return list(MOVES)[self._maze.scripted_action()]

    def random_action(self) -> str:
        return pick(list(MOVES), None, self.np_random)


class WrittenTextNav(gymnasium.Env[str, str]):
    """A command that is not possible uses up a turn."""

    def __init__(self, partial: bool = False) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._house = TextNav(partial)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        observation, info = self._house.reset(seed=seed)
        self._commands = info["valid_actions"]
        return f"Write a command: go, take, put, drop, eat, open or close. {observation}", {}

    def step(self, action: str) -> Step:
        command = next((each for each in self._commands if _means(action, each)), None)
        if command is None:
            return self._house.observation("You cannot do that."), 0.0, False, False, {"won": False}
        observation, reward, ended, _, info = self._house.step(command)
        self._commands = info.pop("valid_actions")
        return observation, reward, ended, False, info

    def scripted_action(self) -> str:
        return self._house.scripted_action()

    def random_action(self) -> str:
        return pick(self._commands, None, self.np_random)


class WrittenWordle(gymnasium.Env[str, str]):
    """Text that is no listed word costs 1 and a try, like a miss, and gets no feedback."""

    def __init__(self, words: str | os.PathLike[str] | None = None) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._game = Wordle(words)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=None if seed is None else seed + 1)  # the game's own stream would draw its secret again
        _, info = self._game.reset(seed=seed)
        self._words = info["valid_actions"]
        self._tries = 0
        return "Wordle. Write a word of five letters.", {}

    def step(self, action: str) -> Step:
        self._tries += 1
        is_last_try = self._tries == TRIES
        word = "".join(words(action))  # LMRL-Gym's data has spaces between the letters
        if word not in self._words:
            return "That is not in the word list.", -1.0, is_last_try, False, {"won": False}
        observation, reward, _, _, info = self._game.step(word)
        won = info["won"]
        return observation, reward, won or is_last_try, False, {"won": won}

    def scripted_action(self) -> str:
        return self._game.scripted_action()

    def random_action(self) -> str:
        return pick(self._words, None, self.np_random)


def _means(text: str, command: str) -> bool:
    """Whether a text gives the command. It may leave out the furniture, but not name another piece."""
    said = _in_our_verbs(text)
    wanted = _in_our_verbs(command)
    return _essential(said) == _essential(wanted) and _FURNITURE.intersection(said) <= set(wanted)


def _in_our_verbs(text: str) -> list[str]:
    return [_VERBS.get(word, word) for word in words(text)]


def _essential(said: list[str]) -> list[str]:
    return [word for word in said if word not in _OPTIONAL_WORDS]
