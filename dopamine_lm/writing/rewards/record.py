"""A run's record of what its rewards depend on, beside the functions' code and gin's bindings."""

import argparse
import enum
import functools
import inspect
import numbers
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.config.sources import is_users_code
from dopamine_lm.errors import warn
from dopamine_lm.utils import masking
from dopamine_lm.utils.closures import enclosed_by, globals_of
from dopamine_lm.utils.digests import digest_of
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.rewards.functions import Reward, name_of

_DEEPEST = 5  # functions and objects within each other
_MOST_ITEMS = 10_000  # a longer list or dict is more likely a cache than a setting
_ROWS_AT_ONCE = 256
_DIGEST = "sha256:"


class RewardRecord:
    """Make it before the first call, because a function may change what it holds.

    What is *given* is the columns that a function takes, the weights, and a partial's arguments that cannot change.
    What is *held* is the simple values in a closure, an object, a default, or a script's globals. They may be counters
    or caches, so those that the run changes are forgotten, and a difference in another is only a warning.
    Numbers are stored as they are, anything else as a digest, and keys and passwords not at all.
    """

    def __init__(self, reward: Reward, rows: Sequence[Row]) -> None:
        self._reward = reward
        self._given, self._held = _values_of(reward)
        for column in reward.columns_taken:
            if any(column in row for row in rows):
                self._given[f"the prompts' column {column!r}"] = _digest_of_column(rows, column)

    def state(self) -> dict[str, dict[str, str]]:
        _, now = _values_of(self._reward)
        self._held = {name: value for name, value in self._held.items() if now.get(name) == value}
        return {"given": self._given, "held": self._held}

    def restore(self, state: Mapping[str, Mapping[str, str]]) -> list[str]:
        """Returns the differences that forbid continuing, and warns of the others."""
        if refused := _differences(state["given"], self._given):
            return refused
        self._held = {name: value for name, value in self._held.items() if name in state["held"]}
        named = _differences(state["held"], self._held)
        named += [f"{name} is gone" for name in state["given"] if name not in self._given]
        named += [f"{name} is new" for name in self._given if name not in state["given"]]
        if named:
            warn(f"The reward may not be the one that the run has learned from so far: {'; '.join(named)}.")
        return []


def _digest_of_column(rows: Sequence[Row], column: str) -> str:
    """In pieces, because a column such as a program's test cases can fill much of the memory."""
    pieces = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    digests = [digest_of([row.get(column) for row in piece]) for piece in pieces]
    return _shown(digests)


def _differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    differences = []
    for name, value in now.items():
        if then.get(name, value) != value:
            is_readable = not (value.startswith(_DIGEST) or then[name].startswith(_DIGEST))
            differences.append(f"{name} was {then[name]} and is {value}" if is_readable else f"{name} has changed")
    return differences


def _values_of(reward: Reward) -> tuple[dict[str, str], dict[str, str]]:
    """Returns what is given and what is held, without the columns."""
    given: dict[str, str] = {}
    held: dict[str, str] = {}
    for number, (name, function) in enumerate(zip(reward.names, reward.functions, strict=True), start=1):
        given[f"reward function {number}"] = name_of(function)
        given[f"the weight of reward function {number}"] = _shown(reward.weights[number - 1])
        arguments = _arguments_of(function) if isinstance(function, functools.partial) else {}
        for path, value in _simple_values(function, name, _DEEPEST, set()):
            is_given = path.removeprefix(f"{name}.") in arguments and _is_constant(value)
            own_name = path.rpartition(".")[2]
            shown = _shown(_without_secrets(own_name, value))
            if is_given:
                given[path] = shown
            else:
                held[path] = shown
    return given, held


def _simple_values(holder: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    seen.add(id(holder))
    for name, value in _contents(holder).items():
        inner = f"{path}.{name}" if name else path
        if _is_simple(value, _DEEPEST):
            yield inner, value
        elif depth and id(value) not in seen and (not name or _may_hold_settings(value)):
            yield from _simple_values(value, inner, depth - 1, seen)


def _contents(holder: Any) -> dict[str, Any]:
    """Returns what it holds, by name. What it merely stands for has the name ''."""
    if isinstance(holder, functools.partial):
        return {"": holder.func, **_arguments_of(holder)}
    if inspect.ismethod(holder):
        return {"": holder.__self__}
    if inspect.isclass(holder) or inspect.ismodule(holder):
        return {}
    if not inspect.isfunction(holder):
        return dict(getattr(holder, "__dict__", {}))
    if hasattr(holder, "__wrapped__") and not is_users_code(holder.__globals__.get("__name__")):
        return {"": holder.__wrapped__}  # a library's decorator, such as gin's
    parameters = inspect.signature(holder, follow_wrapped=False).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    # A module's globals are in its source, which the run records. A script's are not.
    of_script = globals_of(holder) if holder.__globals__.get("__name__") == "__main__" else {}
    return of_script | defaults | enclosed_by(holder)


def _arguments_of(partial: functools.partial) -> dict[str, Any]:
    names = list(inspect.signature(partial.func).parameters)
    names += [f"argument {number}" for number in range(len(names), len(partial.args))]
    return dict(zip(names, partial.args, strict=False)) | partial.keywords


def _may_hold_settings(value: Any) -> bool:
    """A library's object, such as an HTTP client or a model, holds ports, ids and names that differ in each process."""
    if isinstance(value, functools.partial | types.SimpleNamespace | argparse.Namespace) or inspect.isfunction(value):
        return True
    owner = value.__self__ if inspect.ismethod(value) else value
    return is_users_code(type(owner).__module__)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, str | bytes | numbers.Number | np.bool_ | enum.Enum)


def _is_simple(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple | set | frozenset | dict):
        if len(value) > _MOST_ITEMS or depth <= 0:
            return False
        items = list(value.items() if isinstance(value, dict) else value)
        return all(_is_simple(each, depth - 1) for each in items)
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ITEMS
    return _is_constant(value) or isinstance(value, os.PathLike | re.Pattern)


def _without_secrets(name: str, value: Any) -> Any:
    """Even a digest would let a short password be guessed, and a new key is no new reward."""
    if isinstance(value, str):
        return masking.MASK if masking.is_secret(name, value) else masking.without_known_forms(value)
    if isinstance(value, dict):
        return {key: _without_secrets(str(key), item) for key, item in list(value.items())}
    if isinstance(value, list | tuple):
        return [_without_secrets(name, item) for item in value]
    return value


def _shown(value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value).removesuffix(".0")  # 2 and 2.0 are one setting
    if value is None or isinstance(value, bool):
        return str(value)
    return _DIGEST + digest_of(value)
