"""What a user chooses about a figure, and how the flags of `plot` spell it."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dopamine_lm.errors import UserError, without_controls

_SHORTEST_SIDE = 1  # inches
_LONGEST_SIDE = 50


class Reference(NamedTuple):
    """A level line, such as a known score."""

    score: float
    name: str  # for the legend, or ''
    task: str | None  # None is every task


@dataclasses.dataclass(frozen=True)
class Appearance:
    """How a figure looks, apart from its curves."""

    has_caption: bool = True
    size: tuple[float, float] | None = None  # in inches. None grows with the number of panels.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # new titles and axis labels, by the old ones
    references: Sequence[Reference] = ()


def read_size(text: str) -> tuple[float, float]:
    sides = [_number(side) for side in re.split("[x,]", text.lower())]
    if len(sides) != 2 or not all(_SHORTEST_SIDE <= side <= _LONGEST_SIDE for side in sides):
        raise UserError(
            f"--size is a width and a height of {_SHORTEST_SIDE} to {_LONGEST_SIDE} inches, such as 5.5x2.5, "
            f"and not {text!r}."
        )
    width, height = sides
    return width, height


def read_label(text: str) -> tuple[str, str]:
    old, arrow, new = text.partition("->")
    if not arrow:
        raise UserError(f"--label is 'old -> new', such as 'Steps -> Agent steps', and not {text!r}.")
    return old.strip(), without_controls(new.strip())


def read_reference(text: str, tasks: Sequence[str]) -> Reference:
    """Reads '[task:] [name =] score'."""
    matching = [task for task in tasks if text.startswith(f"{task}:")]
    task = max(matching, key=len, default=None)
    rest = text if task is None else text.removeprefix(f"{task}:")
    if task is None and ":" in text:
        raise UserError(f"--reference {text!r} begins with none of the tasks: {', '.join(map(repr, tasks))}.")
    name, _, written_score = rest.rpartition("=")
    score = _number(written_score)
    if not math.isfinite(score):
        raise UserError(f"--reference is '[task:] [name =] score', such as 'Solved = 475', and not {text!r}.")
    return Reference(score, without_controls(name.strip()), task)


def _number(text: str) -> float:
    """Returns NaN for a text that is no number."""
    try:
        return float(text)
    except ValueError:
        return math.nan
