"""The chess engine, searched so that its moves repeat."""

import os
import shutil
from typing import Any

import numpy as np

from dopamine_lm.errors import UserError, import_extra

_NODES = 2000  # a time limit would not be reproducible
_NOISE = 1500  # in hundredths of a pawn


class Stockfish:
    """The program starts at the first search."""

    def __init__(self) -> None:
        # Debian puts it in /usr/games, which is often not on the path.
        search_path = os.pathsep.join([*os.get_exec_path(), "/usr/games"])
        self.program = shutil.which("stockfish", path=search_path)
        self._engine: Any = None

    def require(self, advice: str = "") -> None:
        if not self.program:
            raise UserError(f"No program named stockfish is on the PATH. Install it{advice}.")

    def best_move(self, board: Any) -> Any:
        # Starting a new game clears Stockfish's hash tables, so that its reply depends only on the moves played.
        return self._started().play(board, self._limit(nodes=_NODES), game=object()).move

    def weak_move(self, board: Any, rng: np.random.Generator) -> Any:
        """Picks one of the four best moves at depth 1, like the lowest skill level, whose noise cannot be seeded."""
        lines = self._started().analyse(board, self._limit(depth=1), multipv=4, game=object())
        scores = [line["score"].relative.score(mate_score=100_000) for line in lines]
        noise = _NOISE * rng.random(len(lines))
        best = int(np.argmax(scores + noise))
        return lines[best]["pv"][0]

    def close(self) -> None:
        if self._engine:
            engine = self._engine
            self._engine = None
            engine.close()

    def _limit(self, **limits: int) -> Any:
        return import_extra("chess.engine", "chess").Limit(**limits)

    def _started(self) -> Any:
        if self._engine is None:
            self.require()
            # Stockfish gets its own process group, so that Ctrl-C does not kill it while the run saves.
            self._engine = import_extra("chess.engine", "chess").SimpleEngine.popen_uci(self.program, setpgrp=True)
            self._engine.configure({"Hash": 1, "Threads": 1})
        return self._engine
