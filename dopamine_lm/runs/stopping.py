"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, and tracks which of the user's code the run waits for."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar, NamedTuple

# `timeout`, systemd and a closing terminal each send two signals for one request.
_ECHO_SECONDS = 1.0


class StopRequested(Exception):
    """Raised between two steps, once a stop signal has come."""


class Wait(NamedTuple):
    """A call of the user's code that has not returned yet."""

    what: str  # as in "waiting for the environment"
    since: float  # by time.monotonic


class StopSignals:
    """A context manager that records a stop signal, which the run honours between two steps.

    A second signal raises at once. That is safe anywhere, because saves are atomic.
    """

    _entered: ClassVar[list["StopSignals"]] = []

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.received_at = 0.0  # by time.monotonic
        self.at_once = False  # set while the user's own loop runs, since it never calls `check`
        self.wait: Wait | None = None  # set by `waiting_for`
        self._outer_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and under nohup a run is meant to outlive its terminal.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._outer_handlers[number] = signal.signal(number, self._handle)
        self._entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.remove(self)
        self._restore_handlers()

    @classmethod
    def _leave_all(cls) -> None:
        for signals in reversed(cls._entered):
            signals._restore_handlers()

    def check(self) -> None:
        if self.received:
            raise StopRequested

    def pop_exception(self) -> BaseException:
        """Clears the received signal, and returns the KeyboardInterrupt or SystemExit that corresponds to it."""
        exception = _exception_for(self.received or 0)
        self.received = None
        return exception

    def _restore_handlers(self) -> None:
        for number, handler in self._outer_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._outer_handlers.clear()  # or a second fork would undo the handlers that the first child has set

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received_at = time.monotonic()
            self.received = signal.Signals(number)
            if self.at_once:
                raise self.pop_exception()
        elif self.wait or not self._is_echo(number):  # a run that waits can still save
            raise _exception_for(number)

    def _is_echo(self, number: int) -> bool:
        is_second_ctrl_c = self.received == number == signal.SIGINT
        return not is_second_ctrl_c and time.monotonic() - self.received_at < _ECHO_SECONDS


# A user's code that forks expects `terminate` to end its child. Inside native code, no Python handler would run.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=StopSignals._leave_all)

run_signals: ContextVar[StopSignals | None] = ContextVar("run_signals", default=None)  # those of the run in progress


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Marks a call of the user's code, so that the run can say what it waits for if that hangs."""
    signals = run_signals.get() or StopSignals()  # outside a run, nobody asks
    outer = signals.wait
    signals.wait = Wait(what, time.monotonic())
    try:
        yield
    finally:
        signals.wait = outer


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
