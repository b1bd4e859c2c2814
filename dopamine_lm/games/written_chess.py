"""Chess for an agent that writes its moves, with LMRL-Gym's rewards."""

from typing import Any

import gymnasium

from dopamine_lm.config.values import checked
from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError, import_extra
from dopamine_lm.games.chess_endgame import OR_RANDOM, Opponent, Pieces, is_over, random_endgame, random_move
from dopamine_lm.games.common import Start, Step
from dopamine_lm.games.stockfish import Stockfish

_LONGEST_MOVE = 10  # characters


class WrittenChess(gymnasium.Env[str, str]):
    """You are White. A win gives 1 and a loss -1. An illegal move gives -1, and it is still your turn.

    Args:
        endgame: whether to start against a lone king, which Stockfish defends at full strength.
        pieces: White's pieces besides the king, in an endgame.
    """

    def __init__(self, endgame: bool = False, pieces: Pieces | None = None, opponent: Opponent = "stockfish") -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._chess = import_extra("chess", "chess")
        self._stockfish = Stockfish()
        self._endgame = checked("endgame", bool, endgame)
        self._pieces = checked("pieces", Pieces | None, pieces)
        if pieces and not endgame:
            raise UserError("pieces is for dopamine_lm/WrittenChessEndgame-v0. A whole game has all of them.")
        self._against_stockfish = checked("opponent", Opponent, opponent) == "stockfish"
        if self._against_stockfish:
            self._stockfish.require(OR_RANDOM)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._board = random_endgame(self._pieces, seed, self.np_random) if self._endgame else self._chess.Board()
        return f"You are White. Write a move in algebraic notation. {self._board.fen()}", {}

    def step(self, action: str) -> Step:
        board = self._board
        move = self._legal_move(action)
        if not move:
            return board.fen(), -1.0, False, False, {"won": False}
        board.push(move)
        won = board.is_checkmate()
        if not is_over(board):
            board.push(self._reply())
        if won:
            reward = 1.0
        elif board.is_checkmate():
            reward = -1.0
        else:
            reward = 0.0
        return board.fen(), reward, is_over(board), False, {"won": won}

    def scripted_action(self) -> str:
        move = self._stockfish.best_move(self._board)
        return str(self._board.san(move))

    def random_action(self) -> str:
        move = random_move(self._board, self.np_random)
        return str(self._board.san(move))

    def close(self) -> None:
        self._stockfish.close()

    def _legal_move(self, text: str) -> Any:
        """A null move, such as '--', is false too."""
        san = "".join(text.split()).rstrip(".")  # LMRL-Gym's data has spaces between the characters
        try:
            return self._board.parse_san(san) if len(san) <= _LONGEST_MOVE else None
        except ValueError:
            return None

    def _reply(self) -> Any:
        if not self._against_stockfish:
            return random_move(self._board, self.np_random)
        if self._endgame:
            return self._stockfish.best_move(self._board)
        return self._stockfish.weak_move(self._board, self.np_random)
