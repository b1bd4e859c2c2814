"""Finds what an environment or its wrappers do outside Gymnasium's `step` and `reset`."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from dopamine_lm.errors import warn


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Returns sb3-contrib's `action_masks`, unless it belongs inside a wrapper that changes the action space."""
    for layer in layers_of(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method if layer.action_space == env.action_space else None
    return None


def warn_of_running_statistics(env: Any) -> None:
    for wrapper in layers_of(env):
        if not isinstance(wrapper, gymnasium.Wrapper) or not getattr(wrapper, "update_running_mean", True):
            continue
        if any(
            map(_holds_statistics, (wrapper, *(part for part in vars(wrapper).values() if part is not wrapper.env)))
        ):
            warn(
                f"The wrapper {type(wrapper).__name__} keeps running statistics, which are not saved and which "
                "evaluation does not share. So an evaluated or continued policy sees other observations than it "
                "trained on, and scaled rewards are not the task's returns. Scale by constants instead."
            )


def _holds_statistics(holder: Any) -> bool:
    words = {word for name in getattr(holder, "__dict__", ()) for word in name.lower().split("_")}
    return {"running", "mean"} <= words or bool("mean" in words and words & {"count", "n", "steps", "m2"})


def layers_of(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)
