"""Types and helpers shared by the text games."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

Split = Literal["train", "dev", "test"]
Info = dict[str, Any]
Start = tuple[str, Info]
Step = tuple[str, float, bool, bool, Info]

T = TypeVar("T")


def pick(options: Sequence[T], seed: int | None, rng: np.random.Generator) -> T:
    """Picks an option, at random if `seed` is None. Consecutive seeds cycle through them, so evaluation covers each."""
    if seed is None:
        return options[int(rng.integers(len(options)))]
    return options[seed % len(options)]


def require_offered(action: Any, offered: Collection[str]) -> None:
    if action not in offered:
        raise ValueError(f'{action!r} is not among info["valid_actions"].')


def words(text: str) -> list[str]:
    """Returns a text's words in lower case, without punctuation."""
    return re.findall(r"[^\W_]+", text.lower())


def spaced(text: str) -> str:
    """Returns a text's words with a space on each side of each, so that `in` finds only whole words."""
    return f" {' '.join(words(text))} "


def mentions(text: str, phrase: str) -> bool:
    return spaced(phrase) in spaced(text)
