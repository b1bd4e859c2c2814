"""Checks and casts what an environment's `step` returns, whether a lane or a client brought it."""

import contextlib
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.envs.spec import EnvSpec, canonical_actions
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def checked_step(
    spec: EnvSpec, outcome: Any, at_time_limit: bool = False, own_mask: Callable[[bool], Any] | None = None
) -> TimeStep:
    """`own_mask` is told whether the episode has terminated, and returns a mask beside that of the info."""
    if not (isinstance(outcome, tuple) and len(outcome) == 5 and isinstance(outcome[4], dict)):
        raise UserError("step must return (observation, reward, terminated, truncated, info)")
    observation, reward, terminated, truncated, info = outcome
    reward = checked_reward(reward)
    terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
    last = terminated or truncated or at_time_limit
    terminal = terminated or _flag('info["life_lost"]', info.get("life_lost"))
    checked, mask, offered = spec.observation(observation), None, None
    if spec.lists_actions:
        offered = () if terminated else _offered(info, last)
        terminal = terminal or not offered
    elif info.get("action_mask") is not None or spec.mask_key or own_mask:
        mask = spec.action_mask(observation, info.get("action_mask"), own_mask and own_mask(terminated))
        if mask is not None and not mask.any():
            if not last:
                raise UserError("the action mask allows nothing, and the episode is not over")
            terminal = True
    return TimeStep(checked, mask, offered, reward, terminal, last, info, observation)


def _offered(info: dict[str, Any], last: bool) -> tuple[str, ...]:
    listed = info.get("valid_actions")
    offered = () if listed is None else canonical_actions(listed)
    if offered or last:
        return offered
    if listed is None:
        raise UserError(
            'the action space is not Discrete, so info["valid_actions"] must list the actions as strings. '
            "For a model that writes them, use dialogue/online.gin"
        )
    raise UserError('info["valid_actions"] is empty, and the episode is not over')


def _flag(name: str, raw: Any) -> bool:
    if type(raw) is bool or raw is None:
        return bool(raw)
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value := np.asarray(raw).item(), int | float) and value == value:
            return bool(value)
    raise UserError(f"{name} should be True or False, and is {reprlib.repr(raw)}")


def checked_reward(raw: Any) -> float:
    try:
        reward = raw if type(raw) is float else float(np.asarray(raw).item())
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"the reward should be one number that a float can hold, and is {reprlib.repr(raw)}") from None
    if not abs(reward) <= LARGEST_FLOAT32:
        raise UserError(f"the reward is {'NaN' if reward != reward else reward}")
    return reward


def logged_info(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Picks the numbers that `Runner.log_info_keys` asks for out of an episode's last info."""
    try:
        return {key: float(info[key]) for key in keys if key in info}
    except (TypeError, ValueError, OverflowError):
        found = {key: info.get(key) for key in keys}
        raise UserError(
            f"Runner.log_info_keys needs numbers or booleans, and the episode ended with {found}."
        ) from None
