"""Keeps each logged episode within one of three parts of the maze, as LMRL-Gym's data does."""

import gin
import gymnasium


@gin.configurable
class WithinOnePart(gymnasium.Wrapper):
    """The parts are the two arms above row 5, and the rest. The move that leaves a part is its episode's last."""

    def step(self, action: int | str) -> tuple:
        before = self._part()
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated or self._part() != before, info

    def _part(self) -> str:
        game = self.env.unwrapped
        row, column = getattr(game, "_maze", game)._position
        return "stem" if row >= 5 else "left" if column < 6 else "right"
