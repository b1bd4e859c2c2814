"""Saves the state of a part, such as a user's loss, hook or exploration rule."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.networks.variables import variables_of
from dopamine_lm.runs import bundles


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
