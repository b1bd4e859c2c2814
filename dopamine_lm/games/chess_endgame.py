"""Mate a lone king, as in LMRL-Gym's endgames."""

from typing import Any, Literal

import gymnasium
import numpy as np

from dopamine_lm.config.values import checked
from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import import_extra
from dopamine_lm.games.common import Info, Start, Step, pick, require_offered
from dopamine_lm.games.stockfish import Stockfish

Pieces = Literal["Q", "R", "QR", "RR"]
Opponent = Literal["stockfish", "random"]

OR_RANDOM = ", or set opponent to 'random'"


class ChessEndgame(gymnasium.Env[str, str]):
    """You are White. Observations are FEN and actions SAN; mate gives 1 and a draw 0.

    Args:
        pieces: White's pieces besides the king. By default, consecutive seeds cycle through the four sets.
        opponent: by default Stockfish if it is installed, and else random moves.
    """

    def __init__(self, pieces: Pieces | None = None, opponent: Opponent | None = None) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        import_extra("chess", "chess")
        self._pieces = checked("pieces", Pieces | None, pieces)
        self._stockfish = Stockfish()
        opponent = checked("opponent", Opponent | None, opponent)
        if opponent == "stockfish":
            self._stockfish.require(OR_RANDOM)
        self._against_stockfish = opponent != "random" and self._stockfish.program is not None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._board = random_endgame(self._pieces, seed, self.np_random)
        return self._board.fen(), self._info()

    def step(self, action: str) -> Step:
        board = self._board
        require_offered(action, self._moves())
        board.push_san(action)
        if not is_over(board):
            board.push(self._reply())
        return board.fen(), float(board.is_checkmate()), is_over(board), False, self._info()

    def close(self) -> None:
        self._stockfish.close()

    def _reply(self) -> Any:
        if self._against_stockfish:
            return self._stockfish.best_move(self._board)
        return random_move(self._board, self.np_random)

    def _moves(self) -> list[str]:
        # The marks for check and mate would give the winning move away.
        return [self._board.san(move).rstrip("+#") for move in self._board.legal_moves]

    def _info(self) -> Info:
        return {
            "valid_actions": [] if is_over(self._board) else self._moves(),
            "won": self._board.is_checkmate(),
            "against_stockfish": self._against_stockfish,
        }


def random_endgame(pieces: Pieces | None, seed: int | None, rng: np.random.Generator) -> Any:
    chess = import_extra("chess", "chess")
    piece_sets = [pieces] if pieces else ["Q", "R", "QR", "RR"]
    symbols = "kK" + pick(piece_sets, seed, rng)
    while True:
        board = chess.Board(None)
        squares = rng.choice(64, len(symbols), replace=False)
        for symbol, square in zip(symbols, squares, strict=True):
            board.set_piece_at(int(square), chess.Piece.from_symbol(symbol))
        if board.is_valid():
            return board


def random_move(board: Any, rng: np.random.Generator) -> Any:
    return pick(sorted(board.legal_moves, key=str), None, rng)


def is_over(board: Any) -> bool:
    return bool(board.is_game_over() or board.is_fifty_moves() or board.is_repetition(3))
