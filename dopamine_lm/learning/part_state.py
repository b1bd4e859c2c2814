"""Finds and saves the state of a part, such as a user's loss, hook or exploration rule."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.runs import bundles

_DEEPEST = 4  # of nested objects and lists


def variables_of(part: Any) -> list[Any]:
    """Returns the variables in a part's attributes, layers and lists, in the order of their assignment."""
    found = (each for holder in _holders(part, _DEEPEST) for each in getattr(holder, "variables", [holder]))
    return list({id(variable): variable for variable in found}.values())


def state_of(part: Any) -> dict[str, Any]:
    variables = [np.array(variable.numpy()) for variable in variables_of(part)]
    if not _saves_itself(part):
        return {"variables": variables}
    return {"variables": variables, "own": bundles.encode(part.state(), f"{type(part).__name__}.state()")}


def restore_part(part: Any, state: Mapping[str, Any]) -> None:
    variables = variables_of(part)
    if [tuple(each.shape) for each in variables] != [each.shape for each in state["variables"]]:
        raise UserError(f"The variables of {type(part).__name__} are not those that the run saved. Restore its code.")
    for variable, value in zip(variables, state["variables"], strict=True):
        variable.assign(value)
    if "own" in state:
        part.restore(bundles.decode(state["own"]))


def _saves_itself(part: Any) -> bool:
    return callable(getattr(part, "state", None)) and callable(getattr(part, "restore", None))


def _holders(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, tf.Variable | keras.Variable | keras.layers.Layer):
        yield value
    if isinstance(value, tf.Variable | keras.Variable) or not depth:
        return
    if isinstance(value, keras.layers.Layer):  # Keras tracks its own variables, but not a tf.Variable
        yield from (each for each in vars(value).values() if isinstance(each, tf.Variable))
        return
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    is_ours = type(value).__module__.startswith("dopamine_lm.")  # such as the learner, which is saved anyway
    if not isinstance(value, Mapping | list | tuple):
        is_closed = is_code or (is_ours and not getattr(value, "has_variables", False))
        value = {} if is_closed else getattr(value, "__dict__", {})
    for child in value.values() if isinstance(value, Mapping) else value:
        yield from _holders(child, depth - 1)
