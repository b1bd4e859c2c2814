"""A text maze with the layout and rewards of LMRL-Gym's."""

import string
from typing import Any

import gymnasium

Cell = tuple[int, int]  # row, column

_MAP = """
#############
#.....#.....#
###.#####.###
###.#####.###
###.#####.###
###.......###
######.######
######.######
######G######
#############
""".split()  # noqa: SIM905
_CELLS = {(row, column): mark for row, line in enumerate(_MAP) for column, mark in enumerate(line) if mark != "#"}

STARTS = [cell for cell, mark in _CELLS.items() if mark == "."]
GOAL = next(cell for cell, mark in _CELLS.items() if mark == "G")
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}  # in the order of the actions


class Maze(gymnasium.Env[str, int]):
    """Walk to the goal. A move costs 1, except the one that arrives; a wall leaves you in place."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Text(200, charset=string.printable)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))  # type: ignore[assignment]
        self._position = STARTS[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        # Consecutive seeds go through the starts in turn, so 25 evaluation episodes cover them all.
        self._position = STARTS[self.np_random.integers(len(STARTS)) if seed is None else seed % len(STARTS)]
        return self._describe(), {}

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(MOVES):
            raise ValueError(f"The maze's actions are 0 to 3 ({', '.join(MOVES)}), not {action!r}.")
        destination = self._neighbour(list(MOVES)[action])
        if destination in _CELLS:
            self._position = destination
        won = self._position == GOAL
        return self._describe(), 0.0 if won else -1.0, won, False, {"won": won}

    def _neighbour(self, move: str) -> Cell:
        return self._position[0] + MOVES[move][0], self._position[1] + MOVES[move][1]

    def _describe(self) -> str:
        walls = [move for move in MOVES if self._neighbour(move) not in _CELLS]
        return (
            f"The goal is at row {GOAL[0]}, column {GOAL[1]}. "
            f"You are at row {self._position[0]}, column {self._position[1]}. Walls: {', '.join(walls)}."
        )
