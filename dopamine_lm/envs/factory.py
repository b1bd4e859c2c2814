"""Makes one environment from its name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from dopamine_lm import user_code
from dopamine_lm.config.parts import configurable
from dopamine_lm.context import ContextValue
from dopamine_lm.envs import atari
from dopamine_lm.errors import Unbound, UserError, did_you_mean

for_evaluation = ContextValue(False)
for_video = ContextValue(False)


@configurable()
def create_environment(
    name: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[..., Any]] = (),
) -> gymnasium.Env:
    """Returns a Gymnasium environment.

    Args:
        name: a Gymnasium id, 'module:Id-v0', or an Atari game.
        kwargs: for the environment's constructor.
        eval_kwargs: laid over `kwargs` in the environments that evaluate.
        wrappers: applied in order; each takes an environment and returns one.
    """
    if name is None:
        raise Unbound("No environment is named. Bind create_environment.name, or pass a gin file that does.")
    arguments = {**(kwargs or {}), **((eval_kwargs or {}) if for_evaluation.get() else {})}
    module, _, env_id = name.rpartition(":")
    if module:
        user_code.import_module(module)
    is_registered = env_id in gymnasium.registry and not env_id.startswith("ALE/")
    rom = None if is_registered else atari.find_rom(env_id)
    env = _make_atari(rom, arguments) if rom else _make_registered(env_id, arguments)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _make_atari(rom: str, arguments: dict[str, Any]) -> gymnasium.Env:
    options = list(inspect.signature(atari.AtariSettings).parameters)
    for unknown in arguments.keys() - options:
        raise UserError(f"Atari games take the kwargs {', '.join(options)}, not {unknown!r}.")
    game = atari.AtariGame(rom, atari.AtariSettings(**arguments))
    return atari.InColour(game) if for_video.get() else game


def _make_registered(env_id: str, arguments: dict[str, Any]) -> gymnasium.Env:
    if env_id not in gymnasium.registry:
        untrusted = (
            ""
            if user_code.only_modules.get() is None
            else f" The run's imports may register it. {user_code.TRUST_ADVICE}"
        )
        raise UserError(
            f"{env_id!r} is neither a Gymnasium id nor an Atari game."
            f"{did_you_mean(env_id, [*gymnasium.registry, *atari.games()])}{untrusted}"
        )
    if for_video.get() and _can_render(env_id):
        arguments = {**arguments, "render_mode": "rgb_array"}
    try:
        # Gymnasium's checker rejects ordinary text, and our lanes check every step anyway.
        return gymnasium.make(env_id, **{"disable_env_checker": True, **arguments})
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"{env_id}: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UserError(f"Check create_environment.kwargs and eval_kwargs for {env_id}: {error}") from None


def _can_render(env_id: str) -> bool:
    creator: Any = gymnasium.registry[env_id].entry_point
    creator = gymnasium.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
    # A function has no metadata to ask.
    return not hasattr(creator, "metadata") or "rgb_array" in creator.metadata.get("render_modes", ())
