"""Checks a parameter's value against its annotation."""

import functools
import numbers
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field

from dopamine_lm.errors import UserError

Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
BatchSize = Annotated[int, Field(ge=1, le=2**20)]
Copies = Annotated[int, Field(ge=1, le=2**16)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

_STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_WORDING = {  # pydantic's words, and a gin file's
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid boolean": "True or False",
    "an instance of Sequence": "a list or tuple",
    "callable": "a class or function (in gin: @Name)",
}
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200
_SHORT.maxother = 200


def checked(name: str, annotation: Any, value: Any) -> Any:
    """Returns `value` as the annotated type: 1e6 as an int, a list as a tuple."""
    if annotation is Any:
        return value
    try:
        return _adapter(annotation).validate_python(_plain(value))
    except pydantic.ValidationError as error:
        faults = error.errors()
    in_items = [fault for fault in faults if any(isinstance(part, int) for part in fault["loc"])]
    wanted = dict.fromkeys(map(_what_is_wanted, in_items or faults))
    subject = f"Each item of {name}" if in_items else name
    raise UserError(f"{subject} must be {' or '.join(wanted)}, not {_SHORT.repr(value)}.")


def _what_is_wanted(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "sequence_str":
        return "a list or tuple"
    wanted = fault["msg"].partition(" be ")[2]  # as in "Input should be a valid integer"
    return _WORDING.get(wanted, wanted)


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(annotation, config=_STRICT)


def _plain(value: Any) -> Any:
    """Strict validation refuses '5' and True as numbers, as it should. It would also refuse 1e6 and NumPy's numbers."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number: Any = value
        is_whole = isinstance(value, numbers.Integral) or float(value).is_integer()
        return int(number) if is_whole else float(value)
    return value
