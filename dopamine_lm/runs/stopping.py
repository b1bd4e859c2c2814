"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, which the run honours between two steps."""

import signal
import threading
from types import FrameType
from typing import Any


class StopRequested(Exception):
    pass


class StopSignals:
    """A context manager that records stop signals. A second Ctrl-C stops at once, which is safe as saves are atomic."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.at_once = False  # set while the user's own loop runs, since it never calls `check`
        self._outer_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            # Windows has no SIGHUP, and under nohup a run is meant to outlive its terminal.
            hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])):
                self._outer_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._outer_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def check(self) -> None:
        if self.received:
            raise StopRequested

    def pop_exception(self) -> BaseException:
        """Clears the received signal, and returns the KeyboardInterrupt or SystemExit that corresponds to it."""
        received, self.received = self.received, None
        return KeyboardInterrupt() if received == signal.SIGINT else SystemExit(128 + (received or 0))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or signal.Signals(number)
        if self.at_once:
            raise self.pop_exception()
