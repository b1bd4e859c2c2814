"""TextArena's games for one player, through its own package."""

import contextlib
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError, did_you_mean, import_extra, warn
from dopamine_lm.games.common import Start, Step
from dopamine_lm.utils.seeding import seeded

_PARSING_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError, AssertionError, NameError)
# Why a game is refused, by what its source mentions.
_REFUSALS = {
    "TwoPlayerState|MultiPlayerState": "is for several players, and we play the games for one player",
    "min_players=1": "cannot start, because it calls an interface that TextArena no longer has",
}


class TextArena(gymnasium.Env[str, str]):
    """An observation is what the game has said since the last move. The reward comes at the end.

    Args:
        game: an id of TextArena's. With '-raw' at its end, a move without brackets is not put in brackets.
        settings: for the game's constructor.
    """

    def __init__(self, game: str = "GuessTheNumber-v0", **settings: Any) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._package = import_extra("textarena", "textarena")
        self._name = game
        _require_playable(self._package, game)
        with self._own_randomness(0):
            self._game = self._package.make(game, **settings)
        self._core = self._game
        while isinstance(self._core, self._package.Wrapper):  # its wrappers would repeat the whole history
            self._core = self._core.env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        with self._own_randomness(seed):
            try:
                self._game.reset(num_players=1, seed=seed)
            except AssertionError as error:  # a game that the user has registered
                raise UserError(f"{self._name} must be a game for one player: {error}") from None
            _accept_mistaken_calls(self._core.state)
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
        last_words = details[0].get("reason") or ""
        is_invalid = details[0]["invalid_move"]
        return f"{news}\n{last_words}".strip(), float(rewards[0]), True, False, {"invalid_move": is_invalid}

    def _news(self) -> str:
        own = self._package.ObservationType.PLAYER_ACTION
        messages = self._core.get_observation()[1]
        # Some games record the player's move with their arguments out of order, so that its kind is its sender.
        return "\n".join(text for sender, text, kind in messages if own not in (sender, kind))

    @contextlib.contextmanager
    def _own_randomness(self, seed: int | None = None) -> Iterator[None]:
        """Its games draw on the global generators, which all lanes and the user's program share."""
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        outer_state = np.random.get_state()
        np.random.seed(seed % 2**32)
        try:
            with seeded(seed):
                yield
        finally:
            np.random.set_state(outer_state)


def _require_playable(package: Any, game: str) -> None:
    """Judges a game of TextArena's own by its source, because importing some of them already starts a download."""
    known = package.envs.registration.ENV_REGISTRY
    if game not in known:
        raise UserError(f"TextArena has no game {game!r}.{did_you_mean(str(game), known)}")
    module = str(known[game].entry_point).partition(":")[0]
    if not module.startswith("textarena.envs."):  # the user has registered it
        return
    path = Path(package.__file__).parent.parent / f"{module.replace('.', '/')}.py"
    if not path.is_file():
        raise UserError(f"TextArena {package.__version__} lists {game}, but lacks its code.")
    source = path.read_text(encoding="utf-8")
    for mention, reason in _REFUSALS.items():
        if re.search(mention, source):
            raise UserError(f"TextArena's {game} {reason}.")
    try:
        compile(source, path, "exec")
    except SyntaxError as error:
        raise UserError(
            f"TextArena's {game} has a syntax error under Python {platform.python_version()}: {error.msg} "
            f"({path}, line {error.lineno})."
        ) from None


def _accept_mistaken_calls(state: Any) -> None:
    """Some games call their state in ways that it does not expect, which would spoil their rewards."""
    as_declared = state.set_invalid_move

    def set_invalid_move(reason: Any, reward: Any = -1.0) -> None:
        if isinstance(reward, str):  # Countdown and others pass the reward first
            as_declared(reason=reward, reward=reason)
        else:
            as_declared(reason=reason, reward=reward)

    def set_winners(player_ids: list[int], reason: str) -> None:
        state.set_outcome(reward=1.0, reason=reason)

    state.set_invalid_move = set_invalid_move
    if not hasattr(state, "set_winners"):  # FifteenPuzzle calls it when it is solved
        state.set_winners = set_winners
