"""Checks a parameter's value against its annotation."""

import dataclasses
import numbers
import os
import reprlib
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from dopamine_lm.errors import UserError


@dataclasses.dataclass(frozen=True)
class Bound:
    wording: str
    holds: Callable[[float], bool]


Count = Annotated[int, Bound("of 0 or more", lambda value: value >= 0)]
PositiveCount = Annotated[int, Bound("of 1 or more", lambda value: value >= 1)]
BatchSize = Annotated[PositiveCount, Bound("1,048,576 at most", lambda value: value <= 2**20)]
Copies = Annotated[PositiveCount, Bound("65,536 at most", lambda value: value <= 2**16)]
Positive = Annotated[float, Bound("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Bound("of 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Bound("from 0 to 1", lambda value: 0 <= value <= 1)]
PositiveFraction = Annotated[float, Bound("above 0, up to 1", lambda value: 0 < value <= 1)]
Decay = Annotated[float, Bound("from 0 to below 1", lambda value: 0 <= value < 1)]

_WORDING: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "a string",
    type(None): "None",
    os.PathLike: "a path",
    Mapping: "a dict",
    Callable: "a class or function (in gin: @Name)",
}


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


class _Mismatch(Exception):
    pass


def checked(name: str, annotation: Any, value: Any) -> Any:
    """Returns `value` as the annotated type: 1e6 as an int, a list as a tuple."""
    try:
        return _convert(annotation, value)
    except _Mismatch as mismatch:
        raise UserError(f"{name} must be {str(mismatch) or _describe(annotation)}, not {_SHORT.repr(value)}.") from None


def _convert(annotation: Any, value: Any) -> Any:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Any:
        return value
    if kind in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return _convert(option, value)
            except _Mismatch:
                continue
    elif kind is Annotated:
        value = _convert(arguments[0], value)
        for limit in arguments[2:]:
            if not limit.holds(value):
                raise _Mismatch(limit.wording)
        if arguments[1].holds(value):
            return value
    elif kind is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and abs(value) <= sys.float_info.max and (kind is float or value == int(value)):
            return kind(value)
    elif kind is Sequence:
        if isinstance(value, list | tuple):
            return tuple(_convert(arguments[0], item) for item in value)
    elif isinstance(value, kind):
        return value
    raise _Mismatch


def _describe(annotation: Any) -> str:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if kind is Annotated:
        return f"{_describe(arguments[0])} {arguments[1].wording}"
    if kind is Literal:
        return " or ".join(map(repr, arguments))
    if kind is Sequence:
        return f"a list or tuple, each item {_describe(arguments[0])}"
    return _WORDING.get(kind, f"an instance of {kind.__name__}")
