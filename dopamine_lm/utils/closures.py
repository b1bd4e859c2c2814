"""Reads the variables that a function uses. `inspect.getclosurevars` raises where one of them is still unset."""

import contextlib
import inspect
from typing import Any


def enclosed_by(function: Any) -> dict[str, Any]:
    """Returns the variables of its closure."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def globals_of(function: Any) -> dict[str, Any]:
    """Returns the globals that it names, in its comprehensions and inner functions too."""
    codes = [function.__code__]
    for code in codes:  # which grows
        codes += filter(inspect.iscode, code.co_consts)
    return {
        name: function.__globals__[name] for code in codes for name in code.co_names if name in function.__globals__
    }
