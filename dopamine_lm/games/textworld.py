"""TextWorld (Côté et al. 2018): game files, or games that its challenges generate."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from dopamine_lm.config.values import PositiveCount, checked
from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError, import_extra
from dopamine_lm.games.common import Info, Split, Start, Step, pick
from dopamine_lm.games.textworld_files import GeneratedGames, find_games

_END_OF_LOGO = re.compile(r".*\\\$\$\$\$\$\$\$ *\n", re.DOTALL)


class TextWorld(gymnasium.Env[str, str]):
    """A TextWorld game as a Gymnasium environment. The reward is the change in the game's score.

    Args:
        games: a .z8 file with its .json beside it, or a folder of them, or of train, dev and test folders.
        challenge: in place of `games`, such as 'tw-coin_collector'. Its games are generated as they are needed.
        settings: the challenge's options, named as for tw-make, such as {'level': 5}.
        num_games: how many of the split's games to play. By default all files, or 20 generated games.
    """

    def __init__(
        self,
        games: str | os.PathLike[str] | None = None,
        challenge: str | None = None,
        settings: Mapping[str, Any] | None = None,
        split: Split = "train",
        num_games: int | None = None,
    ) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._textworld = import_extra("textworld", "textworld")
        split = checked("split", Split, split)
        num_games = checked("num_games", PositiveCount | None, num_games)
        self._games: Sequence[Path]
        if games is not None and challenge is None and settings is None:
            self._games = find_games(Path(games).expanduser(), split)[:num_games]
        elif games is None and challenge is not None:
            self._games = GeneratedGames(challenge, settings or {}, split, num_games or 20)
        else:
            raise UserError("TextWorld takes either games (a file or a folder), or a challenge with its settings.")
        self._game: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        path = str(pick(self._games, seed, self.np_random))
        if self._game is None:
            self._game = self._textworld.start(path, self._textworld.EnvInfos(admissible_commands=True))
        else:
            self._game.load(path)
        self._game.seed(int(self.np_random.integers(1, 2**30)))
        state = self._game.reset()
        self._score = 0
        opening = _END_OF_LOGO.sub("", state.feedback, count=1)
        return _cleaned(opening), _info(state)

    def step(self, action: str) -> Step:
        before = self._score
        state, self._score, done = self._game.step(action)
        return _cleaned(state.feedback), float(self._score - before), done, False, _info(state)

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
            self._game = None


def _cleaned(text: str) -> str:
    """Drops the final score message and the status line, whose turn counts would make almost every text unique."""
    text = re.sub(r"(You scored \d+ out of a possible.*|\n>[^\n]*)\Z", "", text, flags=re.DOTALL)
    return re.sub(r"\n\s*\n\s*", "\n\n", text).strip()


def _info(state: Any) -> Info:
    return {"valid_actions": state.admissible_commands, "won": state.won}
