"""What a curve is drawn against: agent steps, Atari frames, or minutes of training."""

import itertools

from dopamine_lm.envs.atari import find_rom
from dopamine_lm.envs.atari_modes import FRAMES_PER_STEP
from dopamine_lm.errors import UserError
from dopamine_lm.results.curves import Curve


def positions(curve: Curve, x_axis: str) -> dict[float, float]:
    """Maps each count of steps that the curve has logged, and 0, to its place on the axis."""
    steps = [0, *(row["steps"] or 0 for row in curve.rows)]
    places = steps
    if x_axis == "frames":
        if not find_rom(curve.task):
            raise UserError(f"--x_axis frames is for Atari games, and {curve.source} ran on {curve.task}.")
        places = [FRAMES_PER_STEP * count for count in steps]
    elif x_axis == "minutes":
        places = [0, *itertools.accumulate(_minutes_of_iterations(curve, steps))]
    return dict(zip(steps, places, strict=True))


def described(place: float, x_axis: str) -> str:
    """Names a place on the axis for a message, such as 'step 2,000'."""
    number = f"{place:.3g}" if x_axis == "minutes" else f"{place:,.0f}"
    return f"{x_axis.removesuffix('s')} {number}"


def _minutes_of_iterations(curve: Curve, steps: list[float]) -> list[float]:
    minutes = []
    for row, (before, after) in zip(curve.rows, itertools.pairwise(steps), strict=True):
        rate = row.get("steps_per_second")
        if not rate:
            raise UserError(f"--x_axis minutes needs steps_per_second, which {curve.source} lacks.")
        minutes.append((after - before) / rate / 60)
    return minutes
