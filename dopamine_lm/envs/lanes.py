"""Lanes are the parallel copies of an environment. This module steps them, and checks and casts what they return."""

import contextlib
import dataclasses
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.envs.atari import AtariGame, AtariLanes, StepResult
from dopamine_lm.envs.spec import EnvSpec, canonical_actions, env_name, written_version
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.envs.wrappers import mask_method, warn_of_running_statistics
from dopamine_lm.errors import EnvironmentCrash, TurnCrash, UserError, warn

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class Episode:
    """An episode's seed and actions, from which it can be replayed, and its return so far."""

    seed: int  # negative where the user's own loop resets the environment
    actions: list[Any] = dataclasses.field(default_factory=list)
    score: float = 0.0


class GymnasiumLanes:
    """Steps ordinary Gymnasium environments one after another."""

    def __init__(self, envs: list[gymnasium.Env]) -> None:
        self._envs = envs

    def reset(self, lane: int, seed: int) -> tuple[Any, dict[str, Any]]:
        return self._envs[lane].reset(seed=seed)

    def step(self, actions: Sequence[Any]) -> Iterator[StepResult]:
        for env, action in zip(self._envs, actions, strict=True):
            if action is not None:
                yield env.step(action)


class Lanes:
    """Steps the copies and casts what they return. The caller resets a lane after its last step."""

    def __init__(
        self,
        create_env: Callable[[], gymnasium.Env],
        count: int,
        max_steps_per_episode: int,
        writes_actions: bool | None = False,
    ) -> None:
        """With `writes_actions` None, the actions are written if they are text and the environment lists none."""
        self.env = create_env()
        self.spec = EnvSpec.of(self.env, _lists_no_texts(self.env) if writes_actions is None else writes_actions)
        warn_of_running_statistics(self.env)
        self.episodes = [Episode(seed=0) for _ in range(count)]
        self.newest: dict[int, TimeStep] = {}  # by lane
        self.steps = 0  # summed over lanes
        self._max_steps = max_steps_per_episode
        self._simulators: AtariLanes | GymnasiumLanes
        self._closables: Sequence[AtariLanes | gymnasium.Env]
        self._mask_methods: list[Callable[[], Any] | None] = [None] * count
        if isinstance(self.env, AtariGame):
            self._simulators = self.env.lanes(count)
            self._names, self._closables = [env_name(self.env)] * count, [self._simulators]
        else:
            envs = [self.env, *(create_env() for _ in range(count - 1))]
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
                raise UserError("Runner.create_environment_fn must return a new environment at each call.")
            self._simulators, self._mask_methods = GymnasiumLanes(envs), list(map(mask_method, envs))
            self._names, self._closables = [env_name(env) for env in envs], envs

    def __len__(self) -> int:
        return len(self.episodes)

    def first_alone(self) -> "Lanes":
        """Returns one lane, on the first environment. Closing these lanes closes that too."""
        return self if len(self) == 1 else Lanes(lambda: self.env, 1, self._max_steps)

    def reset(self, lane: int, seed: int) -> TimeStep:
        self.episodes[lane] = Episode(seed)
        try:
            outcome = self._simulators.reset(lane, seed)
        except Exception as error:
            raise EnvironmentCrash(f"{self._place(lane)}: reset raised {error!r}") from error
        if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)):
            raise UserError(f"{self._place(lane)}: reset must return (observation, info), as in Gymnasium.")
        if self.spec.writes_actions and outcome[1].get("valid_actions") is not None:
            raise UserError(
                f'{self._names[lane]} lists its actions in info["valid_actions"], and the configs in dialogue/ write '
                "any text. Choose from the list with text/drrn.gin, or leave the list out."
                + written_version(self._names[lane])
            )
        if not (self.newest or self.spec.lists_actions) and outcome[1].get("valid_actions") is not None:
            warn(
                f'{self._names[lane]} has Discrete actions, so its info["valid_actions"] is not read. If step takes '
                'strings, make its action_space gymnasium.spaces.Text. To forbid numbers, give info["action_mask"].'
            )
        return self._checked(lane, (outcome[0], 0.0, False, False, outcome[1]))

    def step(self, actions: Sequence[int | str | None]) -> dict[int, TimeStep]:
        """Takes a written action or one from 0 up for each lane, or None for a lane that is not in use."""
        env_actions: list[Any] = [
            None if action is None else self.newest[lane].env_action(self.spec, action)
            for lane, action in enumerate(actions)
        ]
        outcomes = self._simulators.step(env_actions)
        time_steps = {}
        for lane, action in enumerate(actions):
            if action is None:
                continue
            self.steps += 1
            self.episodes[lane].actions.append(action)
            try:
                outcome = next(outcomes)
            except Exception as error:
                if self.spec.writes_actions:
                    raise TurnCrash(f"{self._place(lane)}: step({str(action)[:200]!r}) raised {error!r}") from error
                raise EnvironmentCrash(f"{self._place(lane)}: step raised {error!r}") from error
            time_steps[lane] = self._checked(lane, outcome)
        return time_steps

    def close(self) -> None:
        """Closes every lane. An error that is already on its way up is not hidden by one from here."""
        earlier, failures = sys.exception(), []
        for lane, closable in enumerate(self._closables):
            try:
                closable.close()
            except Exception as error:
                failures.append((f"{self._place(lane)}: close raised {error!r}", error))
        if failures and earlier is None:
            raise EnvironmentCrash(failures[0][0]) from failures[0][1]
        if failures:
            warn(failures[0][0])

    def _checked(self, lane: int, outcome: StepResult) -> TimeStep:
        episode = self.episodes[lane]
        try:
            if not (isinstance(outcome, tuple) and len(outcome) == 5 and isinstance(outcome[4], dict)):
                raise UserError("step must return (observation, reward, terminated, truncated, info)")
            observation, reward, terminated, truncated, info = outcome
            reward = _reward(reward)
            terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
            last = terminated or truncated or len(episode.actions) >= self._max_steps
            terminal = terminated or _flag('info["life_lost"]', info.get("life_lost"))
            checked, mask, offered = self.spec.observation(observation), None, None
            if self.spec.lists_actions:
                offered = () if terminated else _offered(info, last)
                terminal = terminal or not offered
            elif info.get("action_mask") is not None or self.spec.mask_key or self._mask_methods[lane]:
                mask = self.spec.action_mask(observation, info.get("action_mask"), self._own_mask(lane, terminated))
                if mask is not None and not mask.any():
                    if not last:
                        raise UserError("the action mask allows nothing, and the episode is not over")
                    terminal = True
            step = TimeStep(checked, mask, offered, reward, terminal, last, info, observation)
        except UserError as error:
            raise UserError(f"{self._place(lane)}: {error}.") from None
        episode.score += reward
        self.newest[lane] = step
        return step

    def _own_mask(self, lane: int, terminated: bool) -> Any:
        method = self._mask_methods[lane]
        try:
            return method() if method and not terminated else None  # sb3-contrib never asks a finished game
        except Exception as error:
            raise EnvironmentCrash(f"{self._place(lane)}: action_masks raised {error!r}") from error

    def _place(self, lane: int) -> str:
        episode = self.episodes[lane]
        seed = f" with seed {episode.seed}" if episode.seed >= 0 else ""
        within = f"{'turn' if self.spec.writes_actions else 'step'} {len(episode.actions)} of the episode{seed}"
        return f"{self._names[lane]}, lane {lane}, step {self.steps} ({within})"


def _lists_no_texts(env: gymnasium.Env) -> bool:
    return isinstance(env.action_space, gymnasium.spaces.Text) and env.reset(seed=0)[1].get("valid_actions") is None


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


def _reward(raw: Any) -> float:
    try:
        reward = raw if type(raw) is float else float(np.asarray(raw).item())
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"the reward should be one number that a float can hold, and is {reprlib.repr(raw)}") from None
    if not abs(reward) <= _LARGEST_FLOAT32:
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
