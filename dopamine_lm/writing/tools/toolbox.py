"""Describes Python functions to a model, and runs its calls of them. Whatever goes wrong becomes the call's result."""

import concurrent.futures
import contextlib
import copy
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.chats import Call, Tool
from dopamine_lm.runs.stopping import run_signals, waiting_for
from dopamine_lm.utils import event_loop

Function = Callable[..., Any]

_SECONDS_BETWEEN_ALARMS = 1.0  # a bare `except` may swallow the first


class Result(NamedTuple):
    content: str
    has_failed: bool = False

    @classmethod
    def of(cls, value: Any) -> "Result":
        is_parts = isinstance(value, list) and value and all(map(_is_text_part, value))
        return cls("".join(part["text"] for part in value) if is_parts else str(value))

    @classmethod
    def of_error(cls, cause: str) -> "Result":
        """It reads as in TRL."""
        return cls(str({"error": cause}), has_failed=True)


class Toolbox:
    """The functions that one conversation may call."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.schemas = [_schema(function) for function in functions]
        self.functions = {function.__name__: function for function in functions}
        if len(self.functions) < len(functions):
            raise UserError(f"Two tools have one name, among {[function.__name__ for function in functions]}.")


def run_calls(calls: Sequence[tuple[Toolbox, Call]], timeout: float | None) -> list[Result]:
    """Ordinary functions run in turn on this thread, as their databases and signals need. Async ones run together."""
    outcomes = [_called(toolbox, call, timeout) for toolbox, call in calls]
    running = {
        row: event_loop.started(_awaited(each)) for row, each in enumerate(outcomes) if inspect.isawaitable(each)
    }
    with waiting_for("a tool"):
        concurrent.futures.wait(running.values(), timeout)
    for row, future in running.items():
        outcomes[row] = _timed_out(timeout) if future.cancel() else future.result()
    return outcomes


def warn_if_untimed(timeout: float | None) -> None:
    if timeout and not _can_interrupt():
        warn("Generation.tool_timeout holds for async tools alone, because this is Windows or not the main thread.")


class _Interrupted(BaseException):
    """It is no Exception, which a tool's own handler would catch."""


def _called(toolbox: Toolbox, call: Call, timeout: float | None) -> Any:
    """Returns a Result, or what an async tool has yet to do."""
    name = call["function"]["name"]
    if name not in toolbox.functions:
        return Result.of_error(f"Tool {name} not found.")
    try:
        with waiting_for(f"the tool {name}"), _interrupting(timeout):
            value = toolbox.functions[name](**copy.deepcopy(call["function"]["arguments"]))
            return value if inspect.isawaitable(value) else Result.of(value)
    except _Interrupted:
        return _timed_out(timeout)
    except (Exception, SystemExit) as error:  # code that the model wrote may call exit()
        signals = run_signals.get()
        if isinstance(error, SystemExit) and signals and signals.received:
            raise
        return Result.of_error(str(error) or type(error).__name__)


async def _awaited(pending: Awaitable[Any]) -> Result:
    try:
        return Result.of(await pending)
    except (Exception, SystemExit) as error:
        return Result.of_error(str(error) or type(error).__name__)


def _timed_out(timeout: float | None) -> Result:
    return Result.of_error(f"The tool did not return within {timeout:g} seconds.")


@contextlib.contextmanager
def _interrupting(seconds: float | None) -> Iterator[None]:
    if not (seconds and _can_interrupt()):
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Interrupted

    began = time.monotonic()
    outer_handler = signal.signal(signal.SIGALRM, interrupt)
    outer_seconds, outer_interval = signal.setitimer(signal.ITIMER_REAL, seconds, _SECONDS_BETWEEN_ALARMS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, outer_handler)
        if outer_seconds:  # the program has an alarm of its own
            signal.setitimer(signal.ITIMER_REAL, max(outer_seconds - (time.monotonic() - began), 1e-3), outer_interval)


def _can_interrupt() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def _schema(function: Function) -> Tool:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a class for each fault
        raise UserError(
            f"The tool {getattr(function, '__name__', function)} needs type hints, and a docstring with its Args in "
            f"Google's style: {error}"
        ) from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
