"""An environment's observation and action spaces, and the translation between its actions and our numbers."""

import contextlib
import dataclasses
import functools
import math
import operator
import reprlib
from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dopamine_lm.context import ContextValue
from dopamine_lm.envs.observations import Layout, Observation, can_read, converted, layout_of
from dopamine_lm.errors import UserError

MOST_JOINT_ACTIONS = 10_000
MULTI_AGENT_ADVICE = (
    "and we train one agent. Wrap it in a Gymnasium environment whose `step` also plays the other agents' turns."
)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """Our actions count from 0. Those of a MultiDiscrete space number its combinations, the last entry fastest."""

    layout: Layout
    num_actions: int  # 0 where the actions are text
    first_action: Any  # the environment's action for our 0: a number, or nested lists for MultiDiscrete
    action_sizes: list[int] | None = None  # of a MultiDiscrete space
    mask_key: str | None = None  # the entry of a Dict observation that is the action mask
    writes_actions: bool = False  # whether the agent writes any text, in place of choosing from a list
    calls_action_masks: bool = True  # whether the environment's method of that name gives a mask
    longest_action: int = dataclasses.field(default=0, compare=False, repr=False)  # of those, in characters

    @classmethod
    def of(cls, env: Any, writes_actions: bool = False) -> "EnvSpec":
        """Returns the open run's stored spaces if they fit the environment, and otherwise those that it declares."""
        declared = cls._declared(env, writes_actions)
        stored = stored_spec.get()
        if stored is None or stored._actions != declared._actions:
            return declared
        if not can_read(stored.layout, layout_of(getattr(env, "observation_space", None), without=stored.mask_key)):
            return declared
        return dataclasses.replace(stored, longest_action=declared.longest_action)

    @classmethod
    def _declared(cls, env: Any, writes_actions: bool) -> "EnvSpec":
        name = env_name(env)
        if hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env):
            raise UserError(f"{name} is a multi-agent environment of PettingZoo, {MULTI_AGENT_ADVICE}")
        actions, observations = getattr(env, "action_space", None), getattr(env, "observation_space", None)
        if writes_actions:
            if not (
                isinstance(actions, spaces.Text) and (layout := layout_of(observations, without=None))["kind"] == "text"
            ):
                raise UserError(
                    f"A language model that writes its actions needs text observations and a Text action space, and "
                    f"{name} has {type(observations).__name__} and {type(actions).__name__}.{written_version(name)}"
                )
            return cls(layout, 0, 0, writes_actions=True, longest_action=actions.max_length)
        if isinstance(actions, spaces.Box):
            discrete_version = name.replace("Continuous", "")
            has_one = discrete_version != name and discrete_version in gymnasium.registry
            raise UserError(
                f"{name} has a continuous action space, {actions}, and Q-learning needs Discrete "
                "actions. A wrapper in create_environment.wrappers can discretize it."
                + (f" Did you mean {discrete_version!r}?" if has_one else "")
            )
        mask_key = _mask_key(observations)
        layout = layout_of(observations, without=mask_key)
        if isinstance(actions, spaces.Discrete):
            return cls(layout, int(actions.n), int(actions.start), None, mask_key)
        if isinstance(actions, spaces.MultiDiscrete):
            sizes = actions.nvec.ravel().tolist()
            if math.prod(sizes) > MOST_JOINT_ACTIONS:
                raise UserError(
                    f"{name} has {math.prod(sizes):,} combinations of actions, and each needs a Q-value. The limit is "
                    f"{MOST_JOINT_ACTIONS:,}. A wrapper in create_environment.wrappers can offer fewer."
                )
            return cls(layout, math.prod(sizes), actions.start.tolist(), sizes, mask_key)
        if layout["kind"] != "text" or isinstance(actions, spaces.MultiBinary | spaces.Tuple | spaces.Dict):
            raise UserError(
                f"{name} has the action space {actions}, and we need Discrete or MultiDiscrete, or text actions "
                "with text observations. A wrapper in create_environment.wrappers can number its actions."
            )
        return cls(layout, 0, 0)

    @property
    def _actions(self) -> tuple[Any, ...]:
        return self.num_actions, self.first_action, self.action_sizes, self.writes_actions

    @property
    def lists_actions(self) -> bool:
        return self.num_actions == 0 and not self.writes_actions

    def require_same(self, other: "EnvSpec", name: str, other_name: str) -> None:
        if self != other:
            raise UserError(f"{name} has other spaces than {other_name}: {self} against {other}.")

    def observation(self, raw: Any) -> Observation:
        try:
            return converted(self.layout, raw)
        except UserError:
            raise
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise UserError(f"the observation does not fit the observation space ({error!r})") from None

    def action_mask(self, observation: Any, *others: Any) -> np.ndarray | None:
        """Returns the actions that the observation's own mask and all the other masks allow, or None for no mask."""
        if self.mask_key is not None:
            if self.mask_key not in observation:
                raise UserError(f"the observation has no entry {self.mask_key!r}, and its space has one")
            others = (observation[self.mask_key], *others)
        masks = [self._checked_mask(raw) for raw in others if raw is not None]
        return np.all(masks, axis=0) if len(masks) > 1 else masks[0] if masks else None

    def env_action(self, action: int) -> Any:
        if self.action_sizes is None:
            return action + self.first_action
        return np.reshape(np.unravel_index(action, self.action_sizes), np.shape(self.first_action)) + self.first_action

    def action_index(self, env_action: Any) -> int:
        """The inverse of `env_action`."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if self.action_sizes is not None:
                if np.shape(env_action) == np.shape(self.first_action):
                    digits = np.subtract(env_action, self.first_action).ravel()
                    return int(np.ravel_multi_index(tuple(digits), self.action_sizes))
            elif 0 <= (index := operator.index(env_action) - self.first_action) < self.num_actions:
                return index
        first, last = (np.asarray(self.env_action(each)).tolist() for each in (0, self.num_actions - 1))
        raise UserError(f"{reprlib.repr(env_action)} is not an action; they are the numbers {first} to {last}")

    def _checked_mask(self, raw: Any) -> np.ndarray:
        sizes = self.action_sizes
        with contextlib.suppress(TypeError, ValueError):  # a ragged list
            # For MultiDiscrete, Gymnasium has a mask for each entry, and sb3-contrib joins those end to end.
            mask = np.hstack(raw).ravel() if sizes else np.asarray(raw)
            if ((mask == 0) | (mask == 1)).all():
                if sizes and len(mask) == sum(sizes):
                    return functools.reduce(np.logical_and.outer, np.split(mask != 0, np.cumsum(sizes)[:-1])).ravel()
                if mask.shape == (self.num_actions,):
                    return mask.astype(bool)
        raise UserError(f"the action mask needs a 0 or 1 for each of {self.num_actions} actions, and is {raw!r}")


# The spaces of the run that is open. The user's create_agent_fn lies between the Runner and the agent that needs them.
stored_spec: ContextValue[EnvSpec | None] = ContextValue(None)


def canonical_actions(raw: Any) -> tuple[str, ...]:
    """Sorts text actions and drops repeats, so that their order cannot matter. An action's number is its place here."""
    if isinstance(raw, str) or not isinstance(raw, Collection) or not all(isinstance(each, str) for each in raw):
        raise UserError(f"valid_actions should be a list of strings, and is {reprlib.repr(raw)}")
    return tuple(sorted(set(map(str, raw))))


def env_name(env: Any) -> str:
    core = getattr(env, "unwrapped", env)
    return str(getattr(getattr(core, "spec", None), "id", None) or getattr(core, "rom", type(core).__name__))


def written_version(name: str) -> str:
    written = name.replace("dopamine_lm/", "dopamine_lm/Written")
    return f" Did you mean {written!r}?" if written != name and written in gymnasium.registry else ""


def _mask_key(space: Any) -> str | None:
    """PettingZoo and RLlib call the entry `action_mask`. Tianshou calls it `mask`, beside `obs`."""
    keys = set(space.spaces) if isinstance(space, spaces.Dict) else set()
    return "action_mask" if keys > {"action_mask"} else "mask" if keys >= {"obs", "mask"} else None
