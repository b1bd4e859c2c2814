"""Stores the state of a user's agent or part as JSON and arrays. JSON alone would change dict keys and tuples."""

from typing import Any

import numpy as np

from dopamine_lm.errors import UserError

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, place: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: np.array(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        return {"dict": [[encode(key, place), encode(item, f"{place}[{key!r}]")] for key, item in value.items()]}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {kind: [encode(item, f"{place}[{index}]") for index, item in enumerate(value)]}  # type: ignore[arg-type,var-annotated]
    raise UserError(
        f"{place} is a {type(value).__name__}. We store no pickle, so a checkpoint holds only "
        "numbers, strings, bytes, numeric NumPy arrays, and dicts, lists, tuples and sets of those."
    )


def decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    match kind:
        case "array":
            return np.array(content)
        case "scalar":
            return content[()]
        case "bytes":
            return bytes.fromhex(content)
        case "dict":
            return {decode(key): decode(item) for key, item in content}
    return _COLLECTIONS[kind](map(decode, content))
