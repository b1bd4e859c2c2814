"""The three kinds of action space: numbered, listed as texts at each step, and written freely.

Each checks what an environment says is on offer, and translates between its actions and ours. Ours count from 0,
unless they are written. A is the number of actions.
"""

import abc
import bisect
import contextlib
import dataclasses
import functools
import operator
import reprlib
from collections.abc import Collection
from typing import TypeAlias, cast

import gymnasium
import numpy as np

from dopamine_lm.envs.observations import Layout, Observation, checked_messages, checked_observation
from dopamine_lm.envs.rows import label
from dopamine_lm.envs.time_step import Info, TimeStep
from dopamine_lm.errors import UserError, warn
from dopamine_lm.utils.tally import Tally


@dataclasses.dataclass(kw_only=True)
class Reply:
    """An action that a policy has written. It keeps what the policy needs to learn from it, beside the text."""

    text: str = ""

    def __str__(self) -> str:
        return self.text

    def as_sample(self, prompt: Observation, reward: float | None) -> dict[str, object]:
        """Returns its line of samples.jsonl."""
        return {"prompt": prompt, "completion": self.text, "reward": reward}

    def estimates(self) -> dict[str, float]:
        """Returns what the policy expects it to earn, by name, for a transcript."""
        return {}

    def add_to(self, tally: Tally) -> None:
        """Adds what it measured to an iteration's training metrics."""


Action = int | str | Reply  # as we hold it
EnvAction: TypeAlias = Observation  # as `env.step` takes it: like an observation, whatever its space holds
ActionName = int | float | str  # as a table has it
Offer = tuple[np.ndarray | None, tuple[str, ...] | None]  # a TimeStep's `action_mask` and `valid_actions`


class ActionSpace(abc.ABC):
    """What lanes, servers and data sets need to know of an environment's actions."""

    step_name = "step"  # for messages
    probe_steps = 32  # how many steps a resumed run may spend to find out whether the seed determines the episodes
    may_call_tools = False  # whether a step is likely to have side effects

    def checked_observation(self, layout: Layout, raw: Observation) -> Observation:
        """Returns our own copy of an observation that these actions answer."""
        return checked_observation(layout, raw)

    @abc.abstractmethod
    def offer(self, observation: Observation, info: Info, own_mask: object, terminated: bool, last: bool) -> Offer:
        """Returns what a step allows. `own_mask` is what the environment's `action_masks` method gave, if anything."""

    @abc.abstractmethod
    def given_offer(self, observation: Observation, valid_actions: object) -> Offer:
        """Like `offer`, for the one argument that a loaded policy gets in place of the info."""

    @abc.abstractmethod
    def allowed(self, step: TimeStep) -> np.ndarray:
        """Returns [A] bool."""

    @abc.abstractmethod
    def to_env(self, action: Action, step: TimeStep) -> EnvAction:
        """Returns our action after this step as `env.step` takes it."""

    @abc.abstractmethod
    def from_env(self, env_action: object, step: TimeStep) -> int | str:
        """The inverse of `to_env`. It refuses an action that the step does not allow."""

    def allows(self, action: int | str, step: TimeStep) -> bool:
        """Whether one of our actions may follow this step."""
        return action in np.flatnonzero(self.allowed(step))

    def any_action(self, step: TimeStep, index: int) -> int | str:
        """Returns an allowed action that depends on `index` alone."""
        allowed = np.flatnonzero(self.allowed(step))
        return int(allowed[index % len(allowed)])

    def check_first_info(self, info: Info, env_name: str) -> None:
        """Warns of, or refuses, an episode's first info that was meant for another kind of actions."""
        return None

    def require_fitting(self, action_mask: object, valid_actions: object) -> None:
        """Refuses a caller's mask or list, where this kind of actions has none."""
        if valid_actions is not None:
            raise UserError("valid_actions is for a policy that chooses among texts, and this one does not")
        if action_mask is not None:
            raise UserError("action_mask is for numbered actions, and this policy's are texts")

    def can_value(self, valid_actions: object) -> bool:
        """Whether a caller that cuts an episode, and gives this list with it, has said what is on offer."""
        return True


class NumberedActions(ActionSpace):
    """Discrete actions, or the combinations of MultiDiscrete ones with the last entry fastest.

    Args:
        first: the environment's action for our 0: a number, or nested lists for MultiDiscrete.
        sizes: of a MultiDiscrete space.
        mask_key: the entry of a Dict observation that is the action mask.
    """

    def __init__(self, count: int, first: int | list, sizes: list[int] | None, mask_key: str | None) -> None:
        self.count = count
        self._first = first
        self._sizes = sizes
        self._mask_key = mask_key

    def offer(self, observation: Observation, info: Info, own_mask: object, terminated: bool, last: bool) -> Offer:
        mask = self._joint_mask(observation, info.get("action_mask"), own_mask)
        if mask is not None and not last and not mask.any():
            raise UserError("the action mask allows nothing, and the episode is not over")
        return mask, None

    def given_offer(self, observation: Observation, valid_actions: object) -> Offer:
        return self._joint_mask(observation, valid_actions, None), None

    def allowed(self, step: TimeStep) -> np.ndarray:
        return np.ones(self.count, bool) if step.action_mask is None else step.action_mask

    def to_env(self, action: Action, step: TimeStep | None = None) -> EnvAction:
        number = cast(int, action)
        if self._sizes is None:
            return number + cast(int, self._first)
        digits = np.unravel_index(number, self._sizes)
        return np.reshape(digits, np.shape(self._first)) + self._first

    def from_env(self, env_action: object, step: TimeStep) -> int:
        action = self.number_of(env_action)
        if not self.allowed(step)[action]:
            raise UserError(f"the action {reprlib.repr(env_action)} is one that the mask forbids")
        return action

    def number_of(self, env_action: object) -> int:
        """Like `from_env`, whatever the mask."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if self._sizes is None:
                action = operator.index(cast(int, env_action)) - cast(int, self._first)
                if 0 <= action < self.count:
                    return action
            else:
                given = np.asarray(env_action)
                if given.shape == np.shape(self._first):
                    digits = (given - self._first).ravel()
                    return int(np.ravel_multi_index(tuple(digits), self._sizes))
        first = np.asarray(self.to_env(0)).tolist()
        last = np.asarray(self.to_env(self.count - 1)).tolist()
        raise UserError(f"{reprlib.repr(env_action)} is not an action; they are the numbers {first} to {last}")

    def check_first_info(self, info: Info, env_name: str) -> None:
        if info.get("valid_actions") is not None:
            warn(
                f'{env_name} has Discrete actions, so its info["valid_actions"] is not read. If step takes '
                'strings, make its action_space gymnasium.spaces.Text. To forbid numbers, give info["action_mask"].'
            )

    def require_fitting(self, action_mask: object, valid_actions: object) -> None:
        super().require_fitting(None, valid_actions)

    def _joint_mask(self, observation: Observation, mask: object, own_mask: object) -> np.ndarray | None:
        """Returns the actions that both masks and the observation's own allow, or None if there is no mask."""
        if mask is None and own_mask is None and self._mask_key is None:
            return None
        given = [mask, own_mask]
        if self._mask_key is not None:
            if self._mask_key not in observation:
                raise UserError(f"the observation has no entry {self._mask_key!r}, and its space has one")
            given.insert(0, observation[self._mask_key])
        masks = [self._checked_mask(raw) for raw in given if raw is not None]
        return functools.reduce(np.logical_and, masks) if masks else None

    def _checked_mask(self, raw: object) -> np.ndarray:
        sizes = self._sizes
        with contextlib.suppress(TypeError, ValueError):  # a ragged list
            # For MultiDiscrete, Gymnasium has a mask for each entry, and sb3-contrib joins those end to end.
            mask = np.hstack(cast(list, raw)).ravel() if sizes else np.asarray(raw)
            if ((mask == 0) | (mask == 1)).all():
                if sizes and len(mask) == sum(sizes):
                    of_entries = np.split(mask != 0, np.cumsum(sizes)[:-1])
                    return functools.reduce(np.logical_and.outer, of_entries).ravel()
                if mask.shape == (self.count,):
                    return mask.astype(bool)
        raise UserError(f"the action mask needs a 0 or 1 for each of {self.count} actions, and is {raw!r}")


class NamedActions(NumberedActions):
    """The values that a table's column of actions holds, sorted: names, or numbers in the user's units."""

    def __init__(self, names: list[ActionName]) -> None:
        super().__init__(len(names), first=0, sizes=None, mask_key=None)
        self._names = names
        self._numbers = {label(name): number for number, name in enumerate(names)}

    def to_env(self, action: Action, step: TimeStep | None = None) -> EnvAction:
        return self._names[cast(int, action)]

    def number_of(self, env_action: object) -> int:
        number = self._numbers.get(label(env_action))
        if number is None:
            raise UserError(f"{reprlib.repr(env_action)} is not among the logs' actions, {reprlib.repr(self._names)}")
        return number


class ListedActions(ActionSpace):
    """Texts that each step lists in `info["valid_actions"]`. Our action is a text's place in the sorted list."""

    def offer(self, observation: Observation, info: Info, own_mask: object, terminated: bool, last: bool) -> Offer:
        listed = info.get("valid_actions")
        offered = () if terminated or listed is None else canonical_actions(listed)
        if offered or last:
            return None, offered
        if listed is None:
            raise UserError(
                'the action space is not Discrete, so info["valid_actions"] must list the actions as strings. '
                "For a model that writes them, use dialogue/online.gin"
            )
        raise UserError('info["valid_actions"] is empty, and the episode is not over')

    def given_offer(self, observation: Observation, valid_actions: object) -> Offer:
        return None, canonical_actions(valid_actions)

    def allowed(self, step: TimeStep) -> np.ndarray:
        return np.ones(len(step.valid_actions or ()), bool)

    def to_env(self, action: Action, step: TimeStep) -> str:
        offered = step.valid_actions or ()
        return offered[cast(int, action)]

    def from_env(self, env_action: object, step: TimeStep) -> int:
        offered = step.valid_actions or ()
        if isinstance(env_action, str):
            place = bisect.bisect_left(offered, env_action)
            if place < len(offered) and offered[place] == env_action:
                return place
        raise UserError(f"the action {reprlib.repr(env_action)} is not among the valid_actions of its step")

    def require_fitting(self, action_mask: object, valid_actions: object) -> None:
        super().require_fitting(action_mask, None)

    def can_value(self, valid_actions: object) -> bool:
        return valid_actions is not None


class WrittenActions(ActionSpace):
    """Any text of up to `longest` characters."""

    step_name = "turn"
    probe_steps = 4  # a turn may be a paid call of a partner
    may_call_tools = True

    def __init__(self, longest: int) -> None:
        self.longest = longest

    def checked_observation(self, layout: Layout, raw: Observation) -> Observation:
        return checked_messages(raw) if isinstance(raw, list | tuple | dict) else checked_observation(layout, raw)

    def offer(self, observation: Observation, info: Info, own_mask: object, terminated: bool, last: bool) -> Offer:
        return None, None

    def given_offer(self, observation: Observation, valid_actions: object) -> Offer:
        if valid_actions is not None:
            raise UserError("This policy writes its actions, and cannot keep to valid_actions. Leave them out.")
        return None, None

    def allowed(self, step: TimeStep) -> np.ndarray:
        return np.zeros(0, bool)

    def to_env(self, action: Action, step: TimeStep) -> str:
        return str(action)

    def from_env(self, env_action: object, step: TimeStep) -> str:
        if not isinstance(env_action, str) or len(env_action) > self.longest:
            raise UserError(f"the action {reprlib.repr(env_action)} is not a text of {self.longest} characters at most")
        return env_action

    def allows(self, action: int | str, step: TimeStep) -> bool:
        return True

    def any_action(self, step: TimeStep, index: int) -> str:
        return "Hello?"

    def check_first_info(self, info: Info, env_name: str) -> None:
        if info.get("valid_actions") is not None:
            raise UserError(
                f'{env_name} lists its actions in info["valid_actions"], and the configs in dialogue/ write '
                f"any text. Choose from the list with text/drrn.gin, or leave the list out.{written_version(env_name)}"
            )


def offers_nothing(action_mask: np.ndarray | None, valid_actions: tuple[str, ...] | None) -> bool:
    """Whether a step is a dead end, which has no value to bootstrap from."""
    return valid_actions == () or (action_mask is not None and not action_mask.any())


def plain(action: Action) -> int | str:
    """Returns an action as an episode's record keeps it."""
    return action.text if isinstance(action, Reply) else action


def canonical_actions(raw: object) -> tuple[str, ...]:
    """Sorts text actions and drops repeats, so that their order cannot matter."""
    if isinstance(raw, str) or not isinstance(raw, Collection) or not all(isinstance(each, str) for each in raw):
        raise UserError(f"valid_actions should be a list of strings, and is {reprlib.repr(raw)}")
    return tuple(sorted(set(map(str, raw))))


def written_version(env_name: str) -> str:
    """Returns a sentence that suggests the version of one of our games whose actions are written, or ''."""
    written = env_name.replace("dopamine_lm/", "dopamine_lm/Written")
    exists = written != env_name and written in gymnasium.registry
    return f" Did you mean {written!r}?" if exists else ""
