"""Refuses a replay buffer that would not fit in the machine's memory."""

import contextlib
from pathlib import Path

import psutil

from dopamine_lm.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class ReplayTooLarge(UserError):
    figures = ""  # the part of the message that gives the sizes, without the advice


def machine_bytes() -> int:
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def require_memory(capacity: int, bytes_per_row: int) -> None:
    needed, available = capacity * bytes_per_row, machine_bytes()
    if needed > available:
        figures = (
            f"A replay of {capacity:,} observations needs about {needed / 1e9:,.1f} GB, and this machine has "
            f"{available / 1e9:,.1f} GB."
        )
        error = ReplayTooLarge(f"{figures} Set DQNAgent.replay_capacity well below {available // bytes_per_row:,}.")
        error.figures = figures
        raise error
