"""The kinds of rule by which a parameter of Dopamine's is translated. A string is our name for the same parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dopamine_lm.config.statements import Reference

Lookup = Callable[..., Any]  # maps "Part.parameter" names to the value bound last among them, or to `default=`


class Refused(Exception):
    """Says why a value cannot be honoured."""


class Derived(NamedTuple):
    """A parameter whose meaning depends on other bindings. The function returns our bindings, or raises Refused."""

    function: Callable[[Any, Lookup], dict[str, Any]]


class Ignored(NamedTuple):
    """A parameter that does not affect learning and is ignored, with a warning unless its value is in `harmless`."""

    reason: str
    harmless: tuple[Any, ...] = ()


class Fixed(NamedTuple):
    """A parameter of which only one value is supported. Any other value is an error."""

    value: Any


class OneOf(NamedTuple):
    """A parameter whose values each map to a set of our bindings. References are matched by their unqualified name."""

    options: dict[str, dict[str, Any]]


BY_CONTEXT = object()  # marks a parameter that translation.py handles in code, often using other bindings


def ours(name: str) -> Reference:
    return Reference(name, called=False)
