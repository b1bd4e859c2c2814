"""The loop on which users' async functions run."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


def started(coroutine: Coroutine[Any, Any, Any]) -> Future:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop, because an async client is tied to its first. On a thread, because a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
