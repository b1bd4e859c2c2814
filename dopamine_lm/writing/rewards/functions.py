"""Calls the user's reward functions, which may be written for TRL, and checks what they return."""

import copy
import inspect
import math
import numbers
import re
import reprlib
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import numpy as np

from dopamine_lm.envs.observations import LARGEST_FLOAT32
from dopamine_lm.errors import EnvironmentCrash, UserError, described
from dopamine_lm.lm.chats import PlainPrompt, Prompt, as_plain, as_reply, as_text
from dopamine_lm.utils import event_loop
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.rewards.arguments import match_arguments
from dopamine_lm.writing.rewards.trainer_state import TrainerState

# While completions are scored, maps each (prompt, completion) to the separator that joins them into readable text.
separators: ContextVar[Mapping[tuple[str, str], str]] = ContextVar("separators", default=types.MappingProxyType({}))


class Reward:
    """Scores completions with one reward function, or with the sum of a list of them or of (weight, function) pairs."""

    def __init__(self, reward_fn: Any, columns: Sequence[str], more: Sequence[Any] = ()) -> None:
        listed = reward_fn if isinstance(reward_fn, list | tuple) and reward_fn else [reward_fn]
        listed = list(more) if more and reward_fn is None else [*listed, *more]
        pairs = [(1.0, each) if callable(each) else each for each in listed]
        if not all(_is_weighted_function(pair) for pair in pairs):
            raise UserError(
                "reward_fn must be a function of prompts and completions, or a list of them or of "
                f"(weight, function) pairs, not {reprlib.repr(reward_fn)}."
            )
        self.weights = np.array([weight for weight, _ in pairs], float)
        self._columns = columns
        self.functions = [each for _, each in pairs]
        self.terms: list[Any] = [Term(each() if inspect.isclass(each) else each, columns) for _, each in pairs]
        self.columns_taken = [column for column in columns if any(term.takes(column) for term in self.terms)]
        names = [name_of(each).strip("<>") for each in self.functions]
        self.names = _told_apart(names)
        self.parts: dict[str, list[float | None]] = {}  # by function, what it returned in the last call
        self.progress = TrainerState()
        # What the functions passed to `log_metric` and `log_extra` in the last call.
        self.metrics = Tally()
        self.extras: dict[str, list[Any]] = {}

    def __call__(
        self, rows: Sequence[Row], completions: Sequence[PlainPrompt], tokens: Sequence[Sequence[int]] = ()
    ) -> list[float | None]:
        """A function's None adds nothing. Where all give None, so does this."""
        self.metrics = Tally()
        self.extras = {}
        results = [term.start(self._arguments(rows, completions, tokens)) for term in self.terms]
        values = [term.finish(result, rows, completions) for term, result in zip(self.terms, results, strict=True)]
        self.parts = {
            f"rewards/{name}": [None if math.isnan(each) else each for each in own.tolist()]
            for name, own in zip(self.names, values, strict=True)
        }
        sums = np.nansum(self.weights[:, None] * values, axis=0)
        is_unscored = np.ravel(np.isnan(values).all(axis=0))
        return [None if unscored else total for total, unscored in zip(sums.tolist(), is_unscored, strict=True)]

    def tally_parts(self, tally: Tally, prefix: str = "") -> None:
        for name, values in self.parts.items():
            for value in values:
                if value is not None:
                    tally.add_with_spread(prefix + name, value)

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):  # the mean of no samples is NaN, which JSON cannot hold
            self.metrics.add(f"reward/{name}", float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(column, []).extend(values)

    def _arguments(
        self, rows: Sequence[Row], texts: Sequence[PlainPrompt], tokens: Sequence[Sequence[int]]
    ) -> dict[str, Any]:
        """Makes new lists for each function, because it may change them."""
        return {
            **{column: [row.get(column) for row in rows] for column in self._columns},
            "completion_ids": [list(each) for each in tokens],
            "trainer_state": copy.copy(self.progress),
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
            "prompts": [copy.deepcopy(as_plain(row["prompt"])) for row in rows],
            "completions": [_as_completion(row["prompt"], text) for row, text in zip(rows, texts, strict=True)],
        }


class Term:
    """One reward function of the sum. It gets the arguments that it takes, and its results are checked."""

    def __init__(self, function: Any, columns: Sequence[str]) -> None:
        self._function = function
        self._name = f"The reward function {name_of(function)}"
        self._columns = columns
        self._by_position, self._by_keyword = match_arguments(function, columns)

    def takes(self, name: str) -> bool:
        return name in self._by_position or name in self._by_keyword.values()

    def start(self, arguments: Mapping[str, Any]) -> Future:
        """An ordinary function has returned when this does. Async ones run side by side until `finish`."""
        try:
            result = self._call(arguments)
        except Exception as error:
            if isinstance(error, TypeError) and re.search("(positional|keyword-only) argument", str(error)):
                raise UserError(
                    f"{self._name} must take prompts, completions, and any of the prompts' other columns "
                    f"({', '.join(self._columns) or 'there are none'}): {str(error).splitlines()[0]}."
                ) from None
            raise EnvironmentCrash(f"{self._name} raised {described(error)}") from error
        if inspect.iscoroutine(result):
            return event_loop.started(result)
        returned: Future = Future()
        returned.set_result(result)
        return returned

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        return self._function(
            *(arguments[name] for name in self._by_position),
            **{keyword: arguments[name] for keyword, name in self._by_keyword.items()},
        )

    def finish(self, started: Future, rows: Sequence[Row], completions: Sequence[PlainPrompt]) -> np.ndarray:
        """Returns the rewards, with NaN for each None."""
        try:
            result = started.result()
            if isinstance(result, Iterator):
                result = list(result)
        except Exception as error:
            raise EnvironmentCrash(f"{self._name} raised {described(error)}") from error
        is_list = isinstance(result, list | tuple) or getattr(result, "dtype", None) == np.dtype(object)
        try:
            filled = [0 if each is None else each for each in result] if is_list else result
            values = np.asarray(filled)
        except (ValueError, TypeError):
            values = np.asarray(None)
        if values.dtype.kind not in "biuf" or values.ndim == 0:
            raise UserError(f"{self._name} must return a list of numbers, and returned {reprlib.repr(result)}.")
        if values.shape not in ((len(rows),), (len(rows), 1)):
            given = f"{len(values)} rewards" if values.ndim == 1 else f"the shape {values.shape}"
            raise UserError(f"{self._name} returned the wrong length: {given} for {len(rows)} completions.")
        values = values.astype(np.float64).ravel()
        is_in_range = np.abs(values) <= LARGEST_FLOAT32  # which NaN is not
        if not is_in_range.all():
            index = int(np.flatnonzero(~is_in_range)[0])
            shown = "NaN" if np.isnan(values[index]) else values[index]
            raise UserError(
                f"{self._name} returned {shown} for the prompt "
                f"{reprlib.repr(as_text(rows[index]['prompt']))} and the completion {completions[index]!r}."
            )
        if not is_list:
            return values
        is_none = [each is None for each in result]
        return np.where(is_none, np.nan, values)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _as_completion(prompt: Prompt, written: PlainPrompt) -> PlainPrompt:
    """The completion of a chat is a list of messages, as in TRL."""
    if isinstance(prompt, str):
        return written
    return [as_reply(written)] if isinstance(written, str) else copy.deepcopy(written)


def _is_weighted_function(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    weight, function = pair
    return isinstance(weight, numbers.Real) and math.isfinite(weight) and callable(function)


def _told_apart(names: list[str]) -> list[str]:
    """Numbers the names that occur more than once, from 1."""
    distinct = []
    for index, name in enumerate(names):
        number = names[:index].count(name) + 1
        distinct.append(f"{name}_{number}" if names.count(name) > 1 else name)
    return distinct
