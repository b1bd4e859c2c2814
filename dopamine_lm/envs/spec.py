"""An environment's observation and action spaces, in the form that a checkpoint stores."""

import dataclasses
import functools
import math
import string
from contextvars import ContextVar

import gymnasium
from gymnasium import spaces

from dopamine_lm.envs.actions import (
    ActionName,
    ActionSpace,
    ListedActions,
    NamedActions,
    NumberedActions,
    WrittenActions,
    written_version,
)
from dopamine_lm.envs.observations import Layout, can_read, layout_of
from dopamine_lm.errors import UserError

MOST_JOINT_ACTIONS = 10_000
MULTI_AGENT_ADVICE = (
    "and we train one agent. Wrap it in a Gymnasium environment whose `step` also plays the other agents' turns."
)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """All that an agent is built from, so a stored policy needs no environment."""

    layout: Layout  # of the observations
    num_actions: int  # 0 where the actions are text
    first_action: int | list  # the environment's action for our 0: a number, or nested lists for MultiDiscrete
    action_sizes: list[int] | None = None  # of a MultiDiscrete space
    mask_key: str | None = None  # the entry of a Dict observation that is the action mask
    writes_actions: bool = False  # whether the agent writes any text, in place of choosing from a list
    calls_action_masks: bool = True  # whether the environment's method of that name gives a mask
    action_names: list[ActionName] | None = None  # of a policy that learned from a table
    longest_action: int = dataclasses.field(default=0, compare=False, repr=False)  # of written ones, in characters

    @classmethod
    def of(cls, env: object) -> "EnvSpec":
        """Reads an environment's spaces, for an agent that chooses among actions."""
        stored = stored_spec.get()
        if stored and stored.action_names:  # a table's policy reads the observations as rows, and keeps its actions
            _require_takes(env, stored.action_names)
            return stored
        return _as_stored(_for_choosing(env), env)

    @classmethod
    def for_writing(cls, env: object) -> "EnvSpec":
        """Reads an environment's spaces, for an agent that writes its actions."""
        _require_one_agent(env)
        actions = getattr(env, "action_space", None)
        observations = getattr(env, "observation_space", None)
        is_text = isinstance(observations, spaces.Sequence) or layout_of(observations)["kind"] == "text"
        if not (isinstance(actions, spaces.Text) and is_text):
            name = env_name(env)
            raise UserError(
                f"A language model that writes its actions needs text observations and a Text action space, and "
                f"{name} has {type(observations).__name__} and {type(actions).__name__}.{written_version(name)}"
            )
        return dataclasses.replace(CHATS, longest_action=actions.max_length)

    @functools.cached_property
    def actions(self) -> ActionSpace:
        """What checks and translates the actions."""
        if self.writes_actions:
            return WrittenActions(self.longest_action)
        if self.action_names:
            return NamedActions(self.action_names)
        if self.num_actions:
            return NumberedActions(self.num_actions, self.first_action, self.action_sizes, self.mask_key)
        return ListedActions()

    def of_another(self, env: object) -> "EnvSpec":
        """Reads another environment's spaces for the same kind of agent."""
        return self.for_writing(env) if self.writes_actions else self.of(env)

    def require_same(self, other: "EnvSpec", name: str, other_name: str) -> None:
        """Refuses spaces that differ. The names begin the message."""
        if self != other:
            raise UserError(f"{name} has other spaces than {other_name}: {self} against {other}.")


# The spaces of any chat, where no environment declares its own.
CHATS = EnvSpec({"kind": "text"}, num_actions=0, first_action=0, writes_actions=True, longest_action=100_000)

# The spaces of the run that is open. The user's create_agent_fn lies between the Runner and the agent that needs them.
stored_spec: ContextVar[EnvSpec | None] = ContextVar("stored_spec", default=None)


def env_name(env: object) -> str:
    """Returns an environment's id, its game, or else the name of its class."""
    core = getattr(env, "unwrapped", env)
    registered_id = getattr(getattr(core, "spec", None), "id", None)
    if registered_id:
        return str(registered_id)
    return str(getattr(core, "rom", type(core).__name__))


def text_space() -> spaces.Text:
    """Returns a space for observations or actions that are any ordinary text."""
    return spaces.Text(100_000, min_length=0, charset=string.printable)


def _as_stored(declared: EnvSpec, env: object) -> EnvSpec:
    """Returns the open run's stored spaces if they fit the environment, and otherwise those that it declares."""
    stored = stored_spec.get()
    if stored is None or _actions_of(stored) != _actions_of(declared):
        return declared
    layout = layout_of(getattr(env, "observation_space", None), without=stored.mask_key)
    if not can_read(stored.layout, layout):
        return declared
    return dataclasses.replace(stored, longest_action=declared.longest_action)


def _require_takes(env: object, names: list[ActionName]) -> None:
    space = getattr(env, "action_space", None)
    for name in names:
        is_taken = isinstance(name, str) if isinstance(space, spaces.Text) else isinstance(name, int)
        if isinstance(space, spaces.Discrete):
            is_taken = is_taken and name in space
        if isinstance(space, spaces.Text | spaces.Discrete) and not is_taken:
            raise UserError(
                f"The table's action {name!r} is not in the action space of {env_name(env)}, {space}. "
                "A wrapper in create_environment.wrappers can translate the table's actions."
            )


def _actions_of(spec: EnvSpec) -> tuple[object, ...]:
    return type(spec.actions), spec.num_actions, spec.first_action, spec.action_sizes


def _for_choosing(env: object) -> EnvSpec:
    _require_one_agent(env)
    name = env_name(env)
    actions = getattr(env, "action_space", None)
    observations = getattr(env, "observation_space", None)
    if isinstance(actions, spaces.Box):
        discrete_version = name.replace("Continuous", "")
        has_one = discrete_version != name and discrete_version in gymnasium.registry
        suggestion = f" Did you mean {discrete_version!r}?" if has_one else ""
        raise UserError(
            f"{name} has a continuous action space, {actions}, and Q-learning needs Discrete "
            f"actions. A wrapper in create_environment.wrappers can discretize it.{suggestion}"
        )
    mask_key = _mask_key(observations)
    layout = layout_of(observations, without=mask_key)
    if isinstance(actions, spaces.Discrete):
        return EnvSpec(layout, int(actions.n), int(actions.start), mask_key=mask_key)
    if isinstance(actions, spaces.MultiDiscrete):
        sizes = actions.nvec.ravel().tolist()
        if math.prod(sizes) > MOST_JOINT_ACTIONS:
            raise UserError(
                f"{name} has {math.prod(sizes):,} combinations of actions, and each needs a Q-value. The limit is "
                f"{MOST_JOINT_ACTIONS:,}. A wrapper in create_environment.wrappers can offer fewer."
            )
        return EnvSpec(layout, math.prod(sizes), actions.start.tolist(), action_sizes=sizes, mask_key=mask_key)
    if layout["kind"] != "text" or isinstance(actions, spaces.MultiBinary | spaces.Tuple | spaces.Dict):
        raise UserError(
            f"{name} has the action space {actions}, and we need Discrete or MultiDiscrete, or text actions "
            "with text observations. A wrapper in create_environment.wrappers can number its actions."
        )
    return EnvSpec(layout, num_actions=0, first_action=0)


def _require_one_agent(env: object) -> None:
    if hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env):
        raise UserError(f"{env_name(env)} is a multi-agent environment of PettingZoo, {MULTI_AGENT_ADVICE}")


def _mask_key(space: object) -> str | None:
    """PettingZoo and RLlib call the entry `action_mask`. Tianshou calls it `mask`, beside `obs`."""
    keys = set(space.spaces) if isinstance(space, spaces.Dict) else set()
    if keys > {"action_mask"}:
        return "action_mask"
    return "mask" if keys >= {"obs", "mask"} else None
