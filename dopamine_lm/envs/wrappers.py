"""Deals with what an environment or its wrappers keep or do outside Gymnasium's `step` and `reset`."""

from collections.abc import Callable, Iterator

import gymnasium

from dopamine_lm.envs.observations import Observation
from dopamine_lm.errors import UserError, warn

_CHANGE_THE_DATA = (gymnasium.ObservationWrapper, gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward)


class FreshStickyAction(gymnasium.Wrapper):
    """Makes a MinAtar episode depend on its seed alone, which exact resume needs."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        """Forgets the last episode's action, which MinAtar keeps and a sticky first step would repeat."""
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return self.env.reset(seed=seed, options=options)


def mask_method(env: gymnasium.Env) -> Callable[[], object] | None:
    """Returns sb3-contrib's `action_masks`, unless it belongs inside a wrapper that changes the action space."""
    for layer in layers_of(env):
        method = getattr(layer, "action_masks", None)
        if callable(method):
            return method if layer.action_space == env.action_space else None
    return None


def check_for_running_statistics(env: gymnasium.Env, is_new_run: bool) -> None:
    """Refuses, or warns of, a wrapper with running statistics. They are not saved, and evaluation has its own."""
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


def _holds_statistics(holder: object) -> bool:
    words = {word for name in getattr(holder, "__dict__", ()) for word in name.lower().split("_")}
    return "mean" in words and not words.isdisjoint({"running", "count", "n", "steps", "m2"})


def layers_of(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Yields the wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)
