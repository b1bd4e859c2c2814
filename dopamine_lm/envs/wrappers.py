"""Finds what an environment or its wrappers do outside Gymnasium's `step` and `reset`."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from dopamine_lm.errors import UserError, warn

_CHANGE_THE_DATA = (gymnasium.ObservationWrapper, gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Returns sb3-contrib's `action_masks`, unless it belongs inside a wrapper that changes the action space."""
    for layer in layers_of(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method if layer.action_space == env.action_space else None
    return None


def check_for_running_statistics(env: Any, is_new_run: bool) -> None:
    """A wrapper's statistics are not saved, and evaluation has wrappers of its own."""
    for wrapper in layers_of(env):
        if not isinstance(wrapper, gymnasium.Wrapper) or not getattr(wrapper, "update_running_mean", True):
            continue
        holders = [wrapper, *(part for part in vars(wrapper).values() if part is not wrapper.env)]
        if not any(map(_holds_statistics, holders)):
            continue
        message = (
            f"The wrapper {type(wrapper).__name__} keeps running statistics, which are not saved and which evaluation "
            "does not share. Leave it out: DQNAgent.scale_observations and scale_rewards, which are on by default, do "
            "that work and keep their statistics with the policy."
        )
        if is_new_run and isinstance(wrapper, _CHANGE_THE_DATA):
            raise UserError(message)
        warn(message)  # any other wrapper may only be keeping score


def _holds_statistics(holder: Any) -> bool:
    words = {word for name in getattr(holder, "__dict__", ()) for word in name.lower().split("_")}
    return {"running", "mean"} <= words or bool("mean" in words and words & {"count", "n", "steps", "m2"})


def layers_of(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)
