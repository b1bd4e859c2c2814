"""Refuses what would not fit in the machine's memory, before the system would kill the process for it."""

import contextlib
from pathlib import Path

import psutil

from dopamine_lm.errors import UserError, warn

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MEMORY_MAPS = Path("/proc/self/maps")
_MEMORY_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")
_ALARMING_SHARE_OF_MAPS = 0.8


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
    require_fit(needed, machine_bytes(), "this machine", claim, advice)


def require_fit(needed: int, available: int, owner: str, claim: str, advice: str) -> None:
    if needed > available:
        figures = f"{claim} {needed / 1e9:,.1f} GB, and {owner} has {available / 1e9:,.1f} GB."
        error = TooLarge(f"{figures} {advice}")
        error.figures = figures
        raise error


def memory_map_count() -> int:
    """Counts this process's memory maps on Linux, which limits them. Elsewhere it returns 0."""
    return _MEMORY_MAPS.read_bytes().count(b"\n") if _MEMORY_MAPS.exists() else 0


def warn_of_few_memory_maps() -> None:
    """Each function that XLA compiles takes dozens of maps, and at the limit LLVM aborts the process."""
    if not _MEMORY_MAP_LIMIT.exists():
        return
    limit = int(_MEMORY_MAP_LIMIT.read_text())
    if memory_map_count() > _ALARMING_SHARE_OF_MAPS * limit:
        warn(
            f"This process has used over {_ALARMING_SHARE_OF_MAPS:.0%} of the {limit:,} memory maps that Linux allows. "
            "Each compiled function takes more, and the process will crash at the limit. Continue in a new process, "
            "or raise the limit: sudo sysctl vm.max_map_count=1048576"
        )
