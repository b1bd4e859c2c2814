"""Closes the connections whose clients stall. Uvicorn times only the silence that follows an answer."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_SECONDS_OF_SILENCE = 10.0
_SLOWEST_BYTES_PER_SECOND = 1000


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Has a deadline whenever the next move is its client's. A request finds it as `request.state.connection`.

    Args:
        timed: all the server's connections that have a deadline now.
        most: the count of open connections above which a new one closes the one whose deadline is nearest.
    """

    def __init__(self, timed: set["Connection"], most: int, app_state: dict[str, Any], **arguments: Any) -> None:
        super().__init__(app_state=app_state | {"connection": self}, **arguments)
        self._timed = timed
        self._most = most
        self._open = arguments["server_state"].connections
        self._clock = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._wire = transport
        if len(self._open) > self._most and self._timed:
            min(self._timed, key=lambda other: other._deadline)._drop()
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        """Bytes buy time, so a large body may be slow, and a trickle cannot last."""
        bought = self._deadline + len(data) / _SLOWEST_BYTES_PER_SECOND
        self._deadline = min(bought, self._clock.time() + _SECONDS_OF_SILENCE)
        super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    @contextlib.contextmanager
    def waiting_for_us(self) -> Iterator[None]:
        """Lifts the deadline while a whole request waits for its answer, and then sets a new one."""
        self._stop_timer()
        try:
            yield
        finally:
            if not self._wire.is_closing():
                self._start_timer()

    def _start_timer(self) -> None:
        self._timed.add(self)
        self._deadline = self._clock.time() + _SECONDS_OF_SILENCE
        self._timer = self._clock.call_at(self._deadline, self._check_deadline)

    def _stop_timer(self) -> None:
        self._timed.discard(self)
        if self._timer:
            self._timer.cancel()

    def _check_deadline(self) -> None:
        if self._clock.time() < self._deadline:
            self._timer = self._clock.call_at(self._deadline, self._check_deadline)
        else:
            self._drop()

    def _drop(self) -> None:
        self._stop_timer()
        self._wire.abort()  # `close` would wait for a client that does not read


def allow_open_files(count: int) -> None:
    """Raises the process's limit, often 256 or 1,024, so that connections leave a checkpoint the files it needs."""
    if os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
