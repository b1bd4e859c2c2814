"""Registers this package's classes and functions with gin."""

import ast
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import gin

from dopamine_lm.config import state, values
from dopamine_lm.errors import UserError

MODULE = "dopamine_lm"  # one gin module for all, so that moving a class changes no gin name

Part = TypeVar("Part", bound=Callable[..., Any])


def configurable(*inputs: str) -> Callable[[Part], Part]:
    """Like `gin.configurable`, and also checks and records every argument, whoever passes it.

    Args:
        inputs: the parameters that are no settings, which gin cannot bind.
    """

    def register(part: Any) -> Any:
        if inspect.isclass(part):
            part.__init__ = _checking(part.__init__, part.__name__, ("self", *inputs))  # type: ignore[method-assign]
        else:
            part = _checking(part, part.__name__, inputs)
        return gin.configurable(module=MODULE, denylist=list(inputs))(part)

    return register


def record(part: str, parameter: str, value: Any) -> None:
    """Notes the value that took effect, for config.gin."""
    state.received.setdefault((gin.current_scope_str(), f"{MODULE}.{part}"), {})[parameter] = value


def resumed_value(part: str, parameter: str) -> Any:
    """Returns the literal that the run being continued had for this parameter, or None."""
    scope = gin.current_scope_str()
    return ast.literal_eval(state.resumed.get(f"{scope}/{part}.{parameter}".lstrip("/"), "None"))


def override(part: str, parameter: str, value: Any) -> None:
    """Notes that this value took effect in place of whatever was bound. A binding of the user's is then reported."""
    record(part, parameter, value)
    passed = state.operative.get((gin.current_scope_str(), f"{MODULE}.{part}"), {})
    bound = passed.get(parameter)
    if isinstance(bound, gin.config.ConfigurableReference):
        bound = bound.configurable.wrapped
    if bound != value:
        passed.pop(parameter, None)


@contextlib.contextmanager
def only_bound(part: str, parameters: Collection[str]) -> Iterator[None]:
    """Hides a part's other bindings in a block. A stored run's may name code that is not trusted, or is gone."""
    key = ("", f"{MODULE}.{part}")
    bindings = state.bindings.get(key, {})
    state.bindings[key] = {name: value for name, value in bindings.items() if name in parameters}
    try:
        yield
    finally:
        state.bindings[key] = bindings


def instance(part: Any, setting: str, method: str) -> Any:
    """Lets a gin file write either @Adam or @Adam(), and checks that the result has `method`."""
    if inspect.isclass(part) or inspect.isfunction(part) or isinstance(part, functools.partial):
        part = part()
    if not hasattr(part, method):
        raise UserError(f"{setting} must be a part that has `{method}` (in gin: @Name), not {part!r}.")
    return part


def expose_signatures(base: type) -> None:
    """Gives the registered subclasses of `base` their constructor's signature back, which gin's wrapper hides."""
    for _, part in state.registry.items():
        if inspect.isclass(part.wrapped) and issubclass(part.wrapped, base):
            constructor = part.wrapped.__init__
            if hasattr(constructor, "__wrapped__"):
                constructor.__signature__ = inspect.signature(constructor)  # type: ignore[attr-defined]


def _checking(function: Callable[..., Any], part: str, inputs: tuple[str, ...]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    hints = typing.get_type_hints(function, include_extras=True)

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        for name, value in call.arguments.items():
            if name not in inputs:
                call.arguments[name] = values.checked(f"{part}.{name}", hints[name], value)
                record(part, name, call.arguments[name])
        return function(*call.args, **call.kwargs)

    checking.__signature__ = signature  # type: ignore[attr-defined]  # gin does not follow __wrapped__
    return checking
