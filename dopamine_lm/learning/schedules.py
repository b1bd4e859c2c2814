"""Learning-rate schedules, which map the agent's step count to a factor on the optimizer's rate."""

import math

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count, Fraction, PositiveCount
from dopamine_lm.errors import UserError


@configurable()
class LinearDecay:
    """Falls from 1 to `final_factor` over `period` agent steps, and stays there."""

    def __init__(self, period: PositiveCount = 100_000, final_factor: Fraction = 0.05) -> None:
        self._period, self._final_factor = period, final_factor

    def factor(self, step: int) -> float:
        return 1.0 - (1.0 - self._final_factor) * min(1.0, step / self._period)


@configurable()
class CosineDecay:
    """Rises from 0 to 1 by step `warm_up`, then falls along half a cosine to `final_factor` at step `period`."""

    def __init__(self, period: PositiveCount = 100_000, final_factor: Fraction = 0.05, warm_up: Count = 0) -> None:
        if warm_up >= period:
            raise UserError(f"CosineDecay.warm_up, {warm_up}, must be below its period, {period}.")
        self._period, self._final_factor, self._warm_up = period, final_factor, warm_up

    def factor(self, step: int) -> float:
        if step < self._warm_up:
            return step / self._warm_up
        progress = min(1.0, (step - self._warm_up) / (self._period - self._warm_up))
        return self._final_factor + (1.0 - self._final_factor) * (1.0 + math.cos(math.pi * progress)) / 2
