"""Learning-rate schedules, which map the agent's step count to a factor on the optimizer's rate."""

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Fraction, PositiveCount


@configurable()
class LinearDecay:
    """Falls from 1 to `final_factor` over `period` agent steps, and stays there."""

    def __init__(self, period: PositiveCount = 100_000, final_factor: Fraction = 0.05) -> None:
        self._period, self._final_factor = period, final_factor

    def factor(self, step: int) -> float:
        return 1.0 - (1.0 - self._final_factor) * min(1.0, step / self._period)
