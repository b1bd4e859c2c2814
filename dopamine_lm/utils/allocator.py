"""Decides when glibc hands memory back to the system: between runs, and not after every update."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

# mallopt's parameters
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

# A thread has heaps of 64 MB. Whatever the trim threshold, an empty one is unmapped unless the pad is as large.
_WHILE_TRAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 1 << 30, _TOP_PAD: 64 << 20}
# glibc's own steady state
_AFTERWARDS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10}


@contextlib.contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Makes malloc reuse large blocks, whose page faults would otherwise slow a large update by a third."""
    _tune(_WHILE_TRAINING)
    try:
        yield
    finally:
        _tune(_AFTERWARDS)


def return_free_memory() -> None:
    """Hands back the free pages in the middle of the heap too, which glibc never does by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in options.items():
            ctypes.CDLL(None).mallopt(parameter, value)
