"""TextArena's games for one player, through its own package."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.envs.games.common import Start, Step, text_space
from dopamine_lm.errors import UserError, did_you_mean, import_extra, warn
from dopamine_lm.utils.seeding import seeded

_PARSING_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError, AssertionError, NameError)


class TextArena(gymnasium.Env[str, str]):
    """An observation is what the game has said since the last move. The reward comes at the end.

    Args:
        game: an id of TextArena's. With '-raw' at its end, a move without brackets is not put in brackets.
        settings: for the game's constructor.
    """

    def __init__(self, game: str = "GuessTheNumber-v0", **settings: Any) -> None:
        self.observation_space, self.action_space = text_space(), text_space()
        self._package, self._name = import_extra("textarena", "textarena"), game
        if game not in (known := self._package.envs.registration.ENV_REGISTRY):
            raise UserError(f"TextArena has no game {game!r}.{did_you_mean(str(game), known)}")
        with self._own_randomness(0):
            self._game = self._core = self._package.make(game, **settings)
        while isinstance(self._core, self._package.Wrapper):  # its wrappers would repeat the whole history
            self._core = self._core.env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        with self._own_randomness(seed):
            try:
                self._game.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise UserError(f"{self._name} must be a game for one player: {error}") from None
            return self._news(), {}

    def step(self, action: str) -> Step:
        with self._own_randomness():
            try:
                has_ended, _ = self._game.step(action)
            except _PARSING_ERRORS as error:
                warn(f"{self._name} raised {type(error).__name__} on a move. Such moves count as invalid.")
                self._core.state.set_invalid_move(reason="The move could not be read.")
                has_ended, _ = self._core.state.step()
            news = self._news()
            if not has_ended:
                return news, 0.0, False, False, {}
            rewards, details = self._game.close()
        last_words, is_invalid = details[0].get("reason") or "", details[0]["invalid_move"]
        return f"{news}\n{last_words}".strip(), float(rewards[0]), True, False, {"invalid_move": is_invalid}

    def _news(self) -> str:
        own = self._package.ObservationType.PLAYER_ACTION
        return "\n".join(text for _, text, kind in self._core.get_observation()[1] if kind is not own)

    @contextlib.contextmanager
    def _own_randomness(self, seed: int | None = None) -> Iterator[None]:
        """Its games draw on the global generators, which all lanes and the user's program share."""
        seed, outer_state = int(self.np_random.integers(2**31)) if seed is None else seed, np.random.get_state()
        np.random.seed(seed % 2**32)
        try:
            with seeded(seed):
                yield
        finally:
            np.random.set_state(outer_state)
