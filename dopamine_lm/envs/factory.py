"""Makes one environment from its name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Literal

import gymnasium

from dopamine_lm.config import user_code
from dopamine_lm.config.parts import configurable
from dopamine_lm.envs import atari
from dopamine_lm.envs.spec import MULTI_AGENT_ADVICE
from dopamine_lm.envs.wrappers import FreshStickyAction
from dopamine_lm.errors import Unbound, UserError, did_you_mean, import_extra, warn

Purpose = Literal["training", "evaluation", "video"]
# What the environments that are being made are for. The user's create_environment_fn takes no arguments.
purpose: ContextVar[Purpose] = ContextVar("purpose", default="training")

_ATARI_KWARGS = tuple(inspect.signature(atari.AtariSettings).parameters)


@configurable()
def create_environment(
    name: str | None = None,
    kwargs: Mapping[str, object] | None = None,
    eval_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[Callable[..., gymnasium.Env]] = (),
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
    module, _, env_id = name.rpartition(":")
    if module.split(".")[0] == "pettingzoo":
        raise UserError(f"{name} is a multi-agent environment of PettingZoo, {MULTI_AGENT_ADVICE}")
    if module:
        user_code.import_module(module)
    _register_suite(env_id)
    arguments = dict(kwargs or {})
    eval_arguments = dict(eval_kwargs or {})
    rom = _rom(env_id, keywords={*arguments, *eval_arguments}, has_wrappers=bool(wrappers))
    if purpose.get() != "training":
        arguments.update(eval_arguments)
    env = _make_atari(env_id, rom, arguments) if rom else _make_registered(env_id, arguments)
    if env_id.startswith("MinAtar/"):
        env = FreshStickyAction(env)
    for wrapper in wrappers:
        env = wrapper(env)
    registered = None if rom else atari.gym_era_kwargs(env_id)
    if registered and "obs_type" not in arguments and env.observation_space == env.unwrapped.observation_space:
        warn(
            f"{env_id} has none of our Atari preprocessing here, because it has wrappers or ale-py's own kwargs. "
            f"The name {atari.game_name(registered['game'])!r} has it."
        )
    return env


def _register_suite(env_id: str) -> None:
    """Imports the package of a well-known suite, which Gymnasium does not do by itself."""
    if env_id in gymnasium.registry:
        return
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_extra("minigrid", "minigrid")
    elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()


def _rom(env_id: str, keywords: set[str], has_wrappers: bool) -> str | None:
    """Returns the ROM's name if this is an Atari game that gets our preprocessing, and otherwise None."""
    if atari.gym_era_kwargs(env_id):
        # Programs written for Gym preprocess these ids themselves, and need ale-py's own environment for that.
        wants_ale_py = has_wrappers or not keywords <= set(_ATARI_KWARGS)
        return None if wants_ale_py else atari.find_rom(env_id)
    if env_id in gymnasium.registry and not env_id.startswith("ALE/"):
        return None
    return atari.find_rom(env_id)


def _make_atari(env_id: str, rom: str, arguments: dict) -> gymnasium.Env:
    unknown = list(arguments.keys() - _ATARI_KWARGS)
    if unknown:
        raise UserError(f"Atari games take the kwargs {', '.join(_ATARI_KWARGS)}, not {unknown[0]!r}.")
    registered = atari.gym_era_kwargs(env_id)
    if registered:
        arguments = {"sticky_actions": registered["repeat_action_probability"] > 0, **arguments}
    game = atari.AtariGame(rom, atari.AtariSettings(**arguments))
    return atari.InColour(game) if purpose.get() == "video" else game


def _make_registered(env_id: str, arguments: dict) -> gymnasium.Env:
    if env_id not in gymnasium.registry:
        is_trusted = user_code.only_modules.get() is None
        untrusted = "" if is_trusted else f" The run's imports may register it. {user_code.TRUST_ADVICE}"
        raise UserError(
            f"{env_id!r} is neither a Gymnasium id nor an Atari game."
            f"{did_you_mean(env_id, [*gymnasium.registry, *atari.games()])}{untrusted}"
        )
    if purpose.get() == "video" and _can_render(env_id):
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
    creator: object = gymnasium.registry[env_id].entry_point
    if isinstance(creator, str):
        creator = gymnasium.envs.registration.load_env_creator(creator)
    if not hasattr(creator, "metadata"):
        return True  # a function has no metadata to ask
    return "rgb_array" in creator.metadata.get("render_modes", ())
