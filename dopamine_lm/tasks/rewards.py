"""Calls the user's reward functions and checks what they return."""

import inspect
import itertools
import math
import numbers
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.context import ContextValue
from dopamine_lm.data.prompts import Row
from dopamine_lm.errors import EnvironmentCrash, UserError, warn

# While completions are scored, maps each (prompt, completion) to the separator that joins them into readable text.
separators: ContextValue[Mapping[tuple[str, str], str]] = ContextValue({})

Column = str | None  # the name of a column of the prompts, or None for the completions

_TEXTS: dict[str, Column] = {"prompts": "prompt", "completions": None}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Reward:
    """Scores completions with one reward function, or with a weighted sum given as (weight, function) pairs."""

    def __init__(self, reward_fn: Any, columns: Sequence[str]) -> None:
        pairs = reward_fn if isinstance(reward_fn, list | tuple) and reward_fn else [(1.0, reward_fn)]
        for pair in pairs:
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            if not (is_pair and isinstance(pair[0], numbers.Real) and math.isfinite(pair[0]) and callable(pair[1])):
                raise UserError(
                    "reward_fn must be a function of prompts and completions, or a list of (weight, function) pairs, "
                    f"not {reprlib.repr(reward_fn)}."
                )
        self._terms = [(weight, _Term(each() if inspect.isclass(each) else each, columns)) for weight, each in pairs]

    def __call__(self, rows: Sequence[Row], completions: Sequence[str]) -> list[float]:
        return list(np.sum([weight * term(rows, completions) for weight, term in self._terms], axis=0).tolist())


class _Term:
    def __init__(self, function: Any, columns: Sequence[str]) -> None:
        self._function = function
        self._name = f"The reward function {getattr(function, '__name__', type(function).__name__)}"
        self._columns = columns
        self._by_position, self._by_keyword = _arguments(inspect.signature(function), columns)

    def __call__(self, rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        def values(column: Column) -> list[Any]:
            return list(completions) if column is None else [row.get(column) for row in rows]

        try:
            result = self._function(
                *map(values, self._by_position), **{name: values(column) for name, column in self._by_keyword.items()}
            )
            result = list(result) if isinstance(result, Iterator) else result
        except Exception as error:
            if isinstance(error, TypeError) and re.search("(positional|keyword-only) argument", str(error)):
                raise UserError(
                    f"{self._name} must take prompts, completions, and any of the prompts' other columns "
                    f"({', '.join(self._columns) or 'there are none'}): {str(error).splitlines()[0]}."
                ) from None
            raise EnvironmentCrash(f"{self._name} raised {error!r}") from error
        return self._checked(result, rows, completions)

    def _checked(self, result: Any, rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        try:
            values = np.asarray(result)
        except (ValueError, TypeError):
            values = np.asarray(None)
        if values.dtype.kind not in "biuf" or values.ndim == 0:
            raise UserError(f"{self._name} must return a list of numbers, and returned {reprlib.repr(result)}.")
        if values.shape not in ((len(rows),), (len(rows), 1)):
            given = f"{len(values)} rewards" if values.ndim == 1 else f"the shape {values.shape}"
            raise UserError(f"{self._name} returned the wrong length: {given} for {len(rows)} completions.")
        values = values.astype(np.float64).ravel()
        for index in np.flatnonzero(~(np.abs(values) <= _LARGEST_FLOAT32)).tolist():
            raise UserError(
                f"{self._name} returned {'NaN' if np.isnan(values[index]) else values[index]} for the prompt "
                f"{reprlib.repr(rows[index]['prompt'])} and the completion {completions[index]!r}."
            )
        return values


def _arguments(signature: inspect.Signature, columns: Sequence[str]) -> tuple[list[Column], dict[str, Column]]:
    """Returns the columns to pass by position, and those to pass by keyword.

    If the function has a parameter `completions`, all arguments are matched by name. Otherwise its first two
    parameters get the prompts and the completions, whatever their names.
    """
    parameters = signature.parameters
    known = {_as_keyword(column, signature): column for column in columns} | _TEXTS
    first_two = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD][:2]
    if "completions" not in parameters:
        by_position, passed = list(_TEXTS.values()), {*first_two, *_TEXTS}
        if "prompts" in first_two[1:] or set(first_two) & known.keys() - _TEXTS.keys():
            warn(
                f"A reward function's parameters {' and '.join(first_two)} get the prompts and the completions, in "
                "that order. To have arguments passed by name, call one parameter `completions`."
            )
    else:
        if first_two[1:] == ["completions"] and first_two[0] not in known and "prompts" not in parameters:
            known[first_two[0]] = known.pop("prompts")
        named = list(itertools.takewhile(known.__contains__, first_two))
        by_position, passed = [known[name] for name in named], set(named)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return by_position, {
        name: column for name, column in known.items() if name not in passed and (takes_any or name in parameters)
    }


def _as_keyword(column: str, signature: inspect.Signature) -> str:
    """Returns the keyword for a column, so that a column `Target Word` can match a parameter `target_word`."""
    plain = "_".join(column.lower().split())
    return plain if plain in signature.parameters and column not in signature.parameters else column
