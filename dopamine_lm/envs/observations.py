"""Describes an observation space as JSON, and checks and casts an environment's observations, rewards and flags."""

import contextlib
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from gymnasium import spaces

from dopamine_lm.envs.rows import grouped
from dopamine_lm.errors import UserError

# From an environment, whatever its space holds. Once checked: a float32 array, uint8 for images, a text, or a dict of
# those by entry name. Once a memory has encoded it: whatever that task's store holds.
Observation: TypeAlias = Any
# Its "kind" is array, one_hot, text, joined (a Dict or Tuple of vectors, made one vector) or entries (any other Dict
# or Tuple). That of a table's rows also has "columns". A checkpoint holds it, so that a policy needs no environment.
Layout = dict[str, Any]

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
SMALLEST_SCREEN = 36  # the side that the Nature CNN's three convolutions reduce to one pixel
_SMALLEST_GRID = 5  # a smaller board gains nothing from a convolution


def layout_of(space: object, without: str | None = None) -> Layout:
    """Describes a Gymnasium space. `without` names an entry of a Dict that is no part of the observation."""
    match space:
        case spaces.Box() | spaces.MultiBinary():
            return _array_layout(space)
        case spaces.Discrete():
            return {"kind": "one_hot", "sizes": [int(space.n)], "starts": [int(space.start)]}
        case spaces.MultiDiscrete():
            return {"kind": "one_hot", "sizes": space.nvec.ravel().tolist(), "starts": space.start.ravel().tolist()}
        case spaces.Tuple() | spaces.Dict():
            children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            layouts = {key: layout_of(child) for key, child in children if key != without}
            parts = [[key, part] for key, part in layouts.items()]
            is_flat = all(part["kind"] not in ("text", "entries") and not is_image(part) for part in layouts.values())
            return {"kind": "joined" if is_flat else "entries", "parts": parts}
        case spaces.Graph() | spaces.Sequence() | spaces.OneOf():
            raise UserError(
                f"Observations that hold a {type(space).__name__} space are not supported. "
                "Turn them into strings or arrays, with create_environment.wrappers."
            )
    return {"kind": "text"}  # text environments declare Text, a space of their own, or none


def can_read(stored: Layout, declared: Layout) -> bool:
    """Whether a stored layout reads the observations of a declared one. It may know less of them."""
    if "parts" in stored and "parts" in declared:
        stored_parts = dict(stored["parts"])
        declared_parts = dict(declared["parts"])
        if list(stored_parts) != list(declared_parts):
            return False
        return all(can_read(part, declared_parts[key]) for key, part in stored_parts.items())
    holds_any_number = stored.get("dtype") == "float32"
    return all(declared.get(key) == value or (key == "dtype" and holds_any_number) for key, value in stored.items())


def is_image(layout: Layout) -> bool:
    """Whether the observations are pixels or a grid, which are not joined into a vector with others."""
    return layout.get("dtype") == "uint8" or bool(layout.get("grid"))


def entries_of(layout: Layout) -> dict[str, Layout]:
    """Returns the layouts of a dict observation's entries. A nested entry's name is its path, such as 'arm/camera'."""
    entries: dict[str, Layout] = {}
    for key, part in layout["parts"]:
        inner = entries_of(part) if part["kind"] == "entries" else {"": part}
        for name, entry in inner.items():
            path = f"{key}/{name}" if name else str(key)
            entries[path] = entry
    return entries


def shape_of(layout: Layout) -> tuple[int, ...]:
    """Returns the shape of one checked observation, for a layout of the kind array, one_hot or joined."""
    if layout["kind"] == "array":
        return tuple(layout["shape"]) or (1,)
    if layout["kind"] == "one_hot":
        return (sum(layout["sizes"]),)
    return (sum(math.prod(shape_of(part)) for _, part in layout["parts"]),)


def are_measured(layout: Layout) -> np.ndarray:
    """Returns bools in an observation's shape: whether each number is a measurement, and no part of a one-hot."""
    if layout["kind"] == "joined":
        return np.concatenate([are_measured(part).ravel() for _, part in layout["parts"]])
    return np.full(shape_of(layout), layout["kind"] == "array")


def blank_observation(layout: Layout) -> Observation:
    """Returns the zeros, or the empty text, that fill a frame stack before an episode's first observation."""
    if layout["kind"] == "entries":
        return {name: blank_observation(entry) for name, entry in entries_of(layout).items()}
    if layout["kind"] == "text":
        return ""
    return np.zeros(shape_of(layout), layout.get("dtype", "float32"))


def checked_observation(layout: Layout, raw: Observation) -> Observation:
    """Returns our own copy of an observation, cast to its layout."""
    try:
        return _converted(layout, grouped(layout["columns"], raw) if "columns" in layout else raw)
    except UserError:
        raise
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"the observation does not fit the observation space ({error!r})") from None


def checked_messages(raw: Observation) -> Observation:
    """Returns a copy of a list of chat messages, or of a dict that has one as its `messages`."""
    messages = raw.get("messages") if isinstance(raw, dict) else raw
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(each, dict) for each in messages)):
        raise UserError(f"the observation should be a string or a list of messages, and is {reprlib.repr(raw)}")
    try:
        return json.loads(json.dumps(raw, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"the observation's messages are not JSON ({error})") from None


def checked_reward(raw: object) -> float:
    """Returns a reward as a float that float32 can hold."""
    try:
        reward = raw if type(raw) is float else float(np.asarray(raw).item())
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"the reward should be one number that a float can hold, and is {reprlib.repr(raw)}") from None
    if not abs(reward) <= LARGEST_FLOAT32:
        raise UserError(f"the reward is {'NaN' if math.isnan(reward) else reward}")
    return reward


def checked_flag(name: str, raw: object) -> bool:
    """Returns a flag such as `terminated` as a bool. None counts as false."""
    if type(raw) is bool or raw is None:
        return bool(raw)
    with contextlib.suppress(TypeError, ValueError):
        value = np.asarray(raw).item()
        if isinstance(value, int | float) and value == value:  # NaN is no flag
            return bool(value)
    raise UserError(f"{name} should be True or False, and is {reprlib.repr(raw)}")


def logged_info(info: Mapping[str, object], keys: Sequence[str]) -> dict[str, float]:
    """Picks the numbers that `Runner.log_info_keys` asks for out of an episode's last info."""
    try:
        return {key: float(cast(float, info[key])) for key in keys if key in info}
    except (TypeError, ValueError, OverflowError):
        found = {key: info.get(key) for key in keys}
        raise UserError(
            f"Runner.log_info_keys needs numbers or booleans, and the episode ended with {found}."
        ) from None


def _converted(layout: Layout, raw: Observation) -> Observation:
    match layout["kind"]:
        case "array":
            return _array(layout, raw)
        case "one_hot":
            return _one_hot(layout, raw)
        case "joined":
            return np.concatenate([_converted(part, raw[key]).ravel() for key, part in layout["parts"]])
        case "entries":
            entries: dict[str, Observation] = {}
            for key, part in layout["parts"]:
                inner = _converted(part, raw[key])
                if type(inner) is dict:
                    for name, entry in inner.items():
                        entries[f"{key}/{name}"] = entry
                else:
                    entries[str(key)] = inner
            return entries
    if not isinstance(raw, str):
        raise UserError(f"the observation should be a string, and is of type {type(raw).__name__}")
    return str(raw)


def as_bytes(observation: Observation) -> bytes:
    """Returns a checked observation's content, for hashing."""
    if isinstance(observation, dict):
        return b"".join(map(as_bytes, observation.values()))
    if isinstance(observation, str):
        return observation.encode(errors="replace")
    return observation.tobytes() if isinstance(observation, np.ndarray | np.generic) else ascii(observation).encode()


def _array_layout(space: spaces.Box | spaces.MultiBinary) -> Layout:
    shape = [int(size) for size in space.shape]
    has_pixels = space.dtype == np.uint8 and len(shape) >= 2
    layout: Layout = {"kind": "array", "shape": shape, "dtype": "uint8" if has_pixels else "float32"}
    if has_pixels and isinstance(space, spaces.Box):
        layout["bounds"] = [int(space.low.min()), int(space.high.max())]
    is_discrete = space.dtype in (np.uint8, np.bool_) or isinstance(space, spaces.MultiBinary)
    smallest_side = _SMALLEST_GRID if is_discrete else SMALLEST_SCREEN
    if len(shape) == 3 and sorted(shape)[1] >= smallest_side:  # the shortest axis is taken for the channels
        layout["grid"] = True  # it has rows, columns and channels
    return layout


def _one_hot(layout: Layout, raw: Observation) -> np.ndarray:
    array = np.zeros(shape_of(layout), np.float32)
    offset = 0
    for value, size, start in zip(np.ravel(raw), layout["sizes"], layout["starts"], strict=True):
        if not start <= value < start + size or value % 1:
            raise UserError(
                f"the observation {value} is outside its space, the whole numbers {start} to {start + size - 1}"
            )
        array[offset + int(value) - start] = 1
        offset += size
    return array


def _array(layout: Layout, raw: Observation) -> np.ndarray:
    is_bytes = layout["dtype"] == "uint8" and getattr(raw, "dtype", None) == np.uint8
    array = np.array(raw, np.uint8 if is_bytes else np.float32, order="C", ndmin=1)
    if array.shape != shape_of(layout):
        raise UserError(f"the observation has the shape {array.shape}, and its space has {shape_of(layout)}")
    if is_bytes:
        return array
    if np.count_nonzero(np.isfinite(array)) < array.size:  # faster than .all()
        raise UserError("the observation holds NaN or infinity")
    as_stored = array.astype(layout["dtype"], copy=False)
    if "bounds" in layout and (as_stored != array).any():
        space = f"Box({layout['bounds'][0]}, {layout['bounds'][1]}, {array.shape}, uint8)"
        raise UserError(
            f"the observation holds {array[as_stored != array][0]:g}, which its space, {space}, cannot hold. "
            "Give the space a float dtype, or return whole numbers"
        )
    return as_stored
