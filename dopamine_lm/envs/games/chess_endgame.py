"""Mate a lone king, as in LMRL-Gym's endgames."""

import os
import shutil
from typing import Any, Literal

import gymnasium

from dopamine_lm.config.values import checked
from dopamine_lm.envs.games.common import Info, Start, Step, pick, require_offered, text_space
from dopamine_lm.errors import UserError, import_extra

Pieces = Literal["Q", "R", "QR", "RR"]
Opponent = Literal["stockfish", "random"]

_STOCKFISH_NODES = 2000  # a time limit would not be reproducible


class ChessEndgame(gymnasium.Env[str, str]):
    """You are White. Observations are FEN and actions SAN; mate gives 1 and a draw 0.

    Args:
        pieces: White's pieces besides the king. By default, consecutive seeds cycle through the four sets.
        opponent: by default Stockfish if it is installed, and else random moves.
    """

    def __init__(self, pieces: Pieces | None = None, opponent: Opponent | None = None) -> None:
        self.observation_space, self.action_space = text_space(), text_space()
        self._chess = import_extra("chess", "chess")
        self._sets = [pieces] if checked("pieces", Pieces | None, pieces) else ["Q", "R", "QR", "RR"]
        # Debian puts it in /usr/games, which is often not on the path.
        program = shutil.which("stockfish", path=os.pathsep.join([*os.get_exec_path(), "/usr/games"]))
        if checked("opponent", Opponent | None, opponent) == "stockfish" and not program:
            raise UserError("No program named stockfish is on the PATH. Install it, or set opponent to 'random'.")
        self._program = None if opponent == "random" else program
        self._engine: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        symbols = f"kK{pick(self._sets, seed, self.np_random)}"
        while True:
            self._board = self._chess.Board(None)
            for symbol, square in zip(symbols, self.np_random.choice(64, len(symbols), replace=False), strict=True):
                self._board.set_piece_at(int(square), self._chess.Piece.from_symbol(symbol))
            if self._board.is_valid():
                return self._board.fen(), self._info()

    def step(self, action: str) -> Step:
        board = self._board
        require_offered(action, self._moves())
        board.push_san(action)
        if not self._is_over():
            board.push(self._reply())
        return board.fen(), float(board.is_checkmate()), self._is_over(), False, self._info()

    def close(self) -> None:
        if self._engine:
            self._engine, engine = None, self._engine
            engine.close()

    def _is_over(self) -> bool:
        return bool(self._board.is_game_over() or self._board.is_fifty_moves() or self._board.is_repetition(3))

    def _moves(self) -> list[str]:
        # The marks for check and mate would give the winning move away.
        return [self._board.san(move).rstrip("+#") for move in self._board.legal_moves]

    def _info(self) -> Info:
        return {
            "valid_actions": [] if self._is_over() else self._moves(),
            "won": self._board.is_checkmate(),
            "against_stockfish": self._program is not None,
        }

    def _reply(self) -> Any:
        if self._program is None:
            return pick(sorted(self._board.legal_moves, key=str), None, self.np_random)
        engines = import_extra("chess.engine", "chess")
        if self._engine is None:
            # Stockfish gets its own process group, so that Ctrl-C does not kill it while the run saves.
            self._engine = engines.SimpleEngine.popen_uci(self._program, setpgrp=True)
            self._engine.configure({"Hash": 1, "Threads": 1})
        # Starting a new game clears Stockfish's hash tables, so that its reply depends only on the moves played.
        return self._engine.play(self._board, engines.Limit(nodes=_STOCKFISH_NODES), game=object()).move
