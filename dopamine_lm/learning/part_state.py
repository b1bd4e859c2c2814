"""Saves the state of a part, such as a user's loss, hook or exploration rule."""

from typing import Protocol, TypeGuard, cast

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.networks.variables import variables_of
from dopamine_lm.runs import bundles
from dopamine_lm.runs.checkpoint import State


class _SavesItself(Protocol):
    """A part that has more to save than its variables."""

    def state(self) -> object:
        """Returns what a checkpoint needs."""

    def restore(self, state: object) -> None:
        """Takes what `state` returned."""


def state_of(part: object) -> State:
    """Returns a part's variables for a checkpoint, and its own `state()` if it also has `restore`."""
    variables = [np.array(variable.numpy()) for variable in variables_of(part)]
    if not _saves_itself(part):
        return {"variables": variables}
    own = bundles.encode(part.state(), f"{type(part).__name__}.state()")
    return {"variables": variables, "own": own}


def restore_part(part: object, state: State) -> None:
    """Gives a part what `state_of` returned."""
    variables = variables_of(part)
    shapes = [tuple(variable.shape) for variable in variables]
    saved_shapes = [array.shape for array in state["variables"]]
    if shapes != saved_shapes:
        raise UserError(f"The variables of {type(part).__name__} are not those that the run saved. Restore its code.")
    for variable, value in zip(variables, state["variables"], strict=True):
        variable.assign(value)
    if "own" in state:
        cast(_SavesItself, part).restore(bundles.decode(state["own"]))


def _saves_itself(part: object) -> TypeGuard[_SavesItself]:
    return callable(getattr(part, "state", None)) and callable(getattr(part, "restore", None))
