"""What the text games share."""

import string
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeVar

import gymnasium
import numpy as np

Split = Literal["train", "dev", "test"]
Info = dict[str, Any]
Start = tuple[str, Info]
Step = tuple[str, float, bool, bool, Info]

T = TypeVar("T")


def text_space() -> gymnasium.spaces.Text:
    return gymnasium.spaces.Text(100_000, min_length=0, charset=string.printable)


def pick(options: Sequence[T], seed: int | None, rng: np.random.Generator) -> T:
    """Consecutive seeds go through the options in turn, so an evaluation of that many episodes has each once."""
    return options[int(rng.integers(len(options))) if seed is None else seed % len(options)]


def require_offered(action: Any, offered: Collection[str]) -> None:
    if action not in offered:
        raise ValueError(f'{action!r} is not among info["valid_actions"].')
