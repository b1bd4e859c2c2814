"""A text maze with the layout and rewards of LMRL-Gym's."""

from typing import Any

import gymnasium

from dopamine_lm.envs.spec import text_space
from dopamine_lm.games.common import Start, Step, pick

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

    def __init__(self, show_position: bool = True) -> None:
        self.observation_space = text_space()
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))  # type: ignore[assignment]
        self._position = STARTS[0]
        self._show_position = show_position

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._position = pick(STARTS, seed, self.np_random)
        return self._describe(), {}

    def step(self, action: int) -> Step:
        if not 0 <= action < len(MOVES):
            raise ValueError(f"The maze's actions are 0 to 3 ({', '.join(MOVES)}), not {action!r}.")
        destination = self._neighbour(list(MOVES)[action])
        if destination in _CELLS:
            self._position = destination
        won = self._position == GOAL
        reward = 0.0 if won else -1.0
        return self._describe(), reward, won, False, {"won": won}

    def scripted_action(self) -> int:
        """Returns the first move of the shortest path to the goal."""
        row, column = self._position
        if row == 1 and column not in (3, 9):
            way_down = 3 if column < 6 else 9
            move = "right" if column < way_down else "left"
        elif row == 5 and column != GOAL[1]:
            move = "right" if column < GOAL[1] else "left"
        else:
            move = "down"
        return list(MOVES).index(move)

    def _neighbour(self, move: str) -> Cell:
        row, column = self._position
        down, right = MOVES[move]
        return row + down, column + right

    def _describe(self) -> str:
        walls = [move for move in MOVES if self._neighbour(move) not in _CELLS]
        goal = f"The goal is at row {GOAL[0]}, column {GOAL[1]}."
        row, column = self._position
        places = f"{goal} You are at row {row}, column {column}. " if self._show_position else ""
        return f"{places}Walls: {', '.join(walls)}."
