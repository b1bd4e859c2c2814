"""Refuses what would not fit in the machine's memory, before the system would kill the process for it."""

import contextlib
from pathlib import Path

import psutil

from dopamine_lm.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLarge(UserError):
    """Holds the sizes apart from the advice, because a caller may know better advice."""

    figures: str


def machine_bytes() -> int:
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def require_memory(needed: int, claim: str, advice: str) -> None:
    """`claim` begins the message, as in "A layer of 5 weights needs"."""
    if needed > (available := machine_bytes()):
        figures = f"{claim} {needed / 1e9:,.1f} GB, and this machine has {available / 1e9:,.1f} GB."
        error = TooLarge(f"{figures} {advice}")
        error.figures = figures
        raise error
