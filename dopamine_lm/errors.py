"""The errors and warnings that are addressed to users."""

import contextlib
import difflib
import importlib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

# The warnings already given for the open run. Its components are often built twice or more, and would repeat them.
warned: ContextVar[set[str] | None] = ContextVar("warned", default=None)


class UserError(ValueError):
    """A problem that the user can fix. The command line prints it without a traceback."""


class Unbound(UserError):
    """The configuration binds no environment, or no prompts and reward. An offline run can proceed without them."""


class EnvironmentCrash(RuntimeError):
    """The user's environment or reward function raised an exception, which is this one's `__cause__`."""


class StopTraining(Exception):
    """A callback raises this to end a run early. The run saves, and counts as finished."""


class RunWarning(UserWarning):
    """Warns that the run continues, but may not do what the user expects."""


def warn(message: str) -> None:
    if (given := warned.get()) is not None:
        if message in given:
            return
        given.add(message)
    # A fresh registry each time: Python would hide the repeat when a notebook cell runs again.
    warnings.warn_explicit(for_terminal(message), RunWarning, "dopamine_lm", 0, registry={})


class WarnOnce:
    """For what would recur at every step, in a run or in a loaded policy. Messages on one topic count as the same."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warn(message)


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes `place` to the message of any UserError raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {str(error).removesuffix('.')}.") from None


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.split(".")[0]:
            raise
        raise UserError(
            f"This needs the package {error.name}. In your clone of dopamine_lm, run: pip install '.[{extra}]'"
        ) from None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known name, or '' if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def described(error: Exception) -> str:
    """The repr of an exception has no message, once it has passed through a gin-configurable function."""
    return f"{type(error).__name__}: {error}"


def without_controls(text: str) -> str:
    """Escapes the characters that would control a terminal, split a table row or make XML invalid."""
    return re.sub(
        "[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text
    )


def for_terminal(message: str) -> str:
    return "\n".join(map(without_controls, message.split("\n")))
