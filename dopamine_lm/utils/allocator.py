"""Decides when glibc hands memory back to the system: now and then, and not after every update."""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

# mallopt's parameters
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

# A thread has heaps of 64 MB. Whatever the trim threshold, an empty one is unmapped unless the pad is as large.
_WHILE_TRAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 1 << 30, _TOP_PAD: 64 << 20}
_SECONDS_BETWEEN_TRIMS = 10.0
# glibc's own steady state
_AFTERWARDS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10}


@contextlib.contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Makes malloc reuse large blocks, whose page faults would otherwise slow a large update by a third.

    Blocks of many sizes, as texts need, leave gaps that no later one fits. So the free pages go back now and then.
    """
    has_ended = threading.Event()

    def trim_now_and_then() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_TRIMS):
            return_free_memory()

    _tune(_WHILE_TRAINING)
    threading.Thread(target=trim_now_and_then, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        _tune(_AFTERWARDS)


def return_free_memory() -> None:
    """Hands back the free pages in the middle of the heap too, which glibc never does by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in options.items():
            ctypes.CDLL(None).mallopt(parameter, value)
