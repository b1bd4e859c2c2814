"""What an environment's observations and actions look like, and how ours are made from them."""

import contextlib
import dataclasses
import math
import reprlib
from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dopamine_lm.errors import UserError

Observation = np.ndarray | str  # float32, uint8 for images, or text
Layout = dict[str, Any]  # an observation space as JSON, so that a policy needs no environment

_NUMERIC_SPACES = (spaces.MultiDiscrete, spaces.MultiBinary, spaces.Tuple, spaces.Dict)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    layout: Layout
    num_actions: int  # 0 where each step lists its actions as text
    first_action: int  # the environment's number for our action 0

    @classmethod
    def of(cls, env: Any) -> "EnvSpec":
        actions = getattr(env, "action_space", None)
        if isinstance(actions, spaces.Box):
            discrete_version = env_name(env).replace("Continuous", "")
            has_one = discrete_version != env_name(env) and discrete_version in gymnasium.registry
            raise UserError(
                f"{env_name(env)} has a continuous action space, {actions}, and Q-learning needs Discrete "
                "actions. A wrapper in create_environment.wrappers can discretize it."
                + (f" Did you mean {discrete_version!r}?" if has_one else "")
            )
        layout = _layout(getattr(env, "observation_space", None))
        if isinstance(actions, spaces.Discrete):
            return cls(layout, int(actions.n), int(actions.start))
        if layout["kind"] != "text" or isinstance(actions, _NUMERIC_SPACES):
            raise UserError(
                f"{env_name(env)} has the action space {actions}, and we need Gymnasium's Discrete, or text actions "
                "with text observations. A wrapper in create_environment.wrappers can number its actions."
            )
        return cls(layout, 0, 0)

    @property
    def lists_actions(self) -> bool:
        return self.num_actions == 0

    @property
    def is_text(self) -> bool:
        return bool(self.layout["kind"] == "text")

    @property
    def is_image(self) -> bool:
        return bool(self.layout.get("dtype") == "uint8")

    def require_same(self, other: "EnvSpec", name: str, other_name: str) -> None:
        if self != other:
            raise UserError(f"{name} has other spaces than {other_name}: {self} against {other}.")

    def blank_observation(self) -> Observation:
        return "" if self.is_text else np.zeros(_shape(self.layout), self.layout.get("dtype", "float32"))

    def observation(self, raw: Any) -> Observation:
        """Returns our own copy of an observation, cast and checked."""
        if self.is_text:
            if not isinstance(raw, str):
                raise UserError(f"the observation should be a string, and is of type {type(raw).__name__}")
            return str(raw)
        try:
            return _array(self.layout, raw)
        except UserError:
            raise
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise UserError(f"the observation does not fit the observation space ({error!r})") from None

    def action_mask(self, raw: Any) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError):  # a ragged list
            mask = np.asarray(raw)
            if mask.shape == (self.num_actions,) and ((mask == 0) | (mask == 1)).all():
                return mask.astype(bool)
        raise UserError(f"the action mask needs a 0 or 1 for each of {self.num_actions} actions, and is {raw!r}")


def canonical_actions(raw: Any) -> tuple[str, ...]:
    """Sorts text actions and drops repeats, so that their order cannot matter. An action's number is its place here."""
    if isinstance(raw, str) or not isinstance(raw, Collection) or not all(isinstance(each, str) for each in raw):
        raise UserError(f"valid_actions should be a list of strings, and is {reprlib.repr(raw)}")
    return tuple(sorted(set(map(str, raw))))


def env_name(env: Any) -> str:
    core = getattr(env, "unwrapped", env)
    return str(getattr(getattr(core, "spec", None), "id", None) or getattr(core, "rom", type(core).__name__))


def _layout(space: Any, nested: bool = False) -> Layout:
    match space:
        case spaces.Box() | spaces.MultiBinary():
            is_image = space.dtype == np.uint8 and len(space.shape) >= 2 and not nested
            shape = [int(size) for size in space.shape]
            return {"kind": "array", "shape": shape, "dtype": "uint8" if is_image else "float32"}
        case spaces.Discrete():
            return {"kind": "one_hot", "sizes": [int(space.n)], "starts": [int(space.start)]}
        case spaces.MultiDiscrete():
            return {
                "kind": "one_hot",
                "sizes": space.nvec.ravel().tolist(),
                "starts": space.start.ravel().tolist(),
            }
        case spaces.Tuple() | spaces.Dict():
            children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            return {
                "kind": "joined",
                "parts": [[key, _layout(child, nested=True)] for key, child in children],
            }
    if nested or isinstance(space, spaces.Graph | spaces.Sequence | spaces.OneOf):
        raise UserError(
            f"Observations that hold a {type(space).__name__} space are not supported. "
            "Turn them into one string or into arrays, with create_environment.wrappers."
        )
    return {"kind": "text"}  # text environments declare Text, a space of their own, or none


def _shape(layout: Layout) -> tuple[int, ...]:
    if layout["kind"] == "array":
        return tuple(layout["shape"]) or (1,)
    if layout["kind"] == "one_hot":
        return (sum(layout["sizes"]),)
    return (sum(math.prod(_shape(part)) for _, part in layout["parts"]),)


def _array(layout: Layout, raw: Any) -> np.ndarray:
    if layout["kind"] == "joined":
        return np.concatenate([_array(part, raw[key]).ravel() for key, part in layout["parts"]])
    if layout["kind"] == "one_hot":
        array, offset = np.zeros(_shape(layout), np.float32), 0
        for value, size, start in zip(np.ravel(raw), layout["sizes"], layout["starts"], strict=True):
            if not start <= value < start + size:
                raise UserError(f"the observation {value} is outside its space, {start} to {start + size - 1}")
            array[offset + int(value) - start] = 1
            offset += size
        return array
    is_bytes = layout["dtype"] == "uint8" and getattr(raw, "dtype", None) == np.uint8
    array = np.array(raw, np.uint8 if is_bytes else np.float32, order="C", ndmin=1)
    if array.shape != _shape(layout):
        raise UserError(f"the observation has the shape {array.shape}, and its space has {_shape(layout)}")
    if not is_bytes and np.count_nonzero(np.isfinite(array)) < array.size:  # faster than .all()
        raise UserError("the observation holds NaN or infinity")
    return array.astype(layout["dtype"], copy=False)
