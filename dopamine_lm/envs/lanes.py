"""Lanes are the parallel copies of an environment. This module steps them, and checks and casts what they return."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.envs.atari import AtariGame, AtariLanes, StepResult
from dopamine_lm.envs.outcomes import checked_step
from dopamine_lm.envs.spec import EnvSpec, env_name, stored_spec, written_version
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.envs.wrappers import check_for_running_statistics, mask_method
from dopamine_lm.errors import EnvironmentCrash, UserError, warn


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
        check_for_running_statistics(self.env, is_new_run=stored_spec.get() is None)
        self.episodes = [Episode(seed=0) for _ in range(count)]
        self.newest: dict[int, TimeStep] = {}  # by lane
        self.steps = 0  # summed over lanes
        self.first_lane = 0  # in a worker, the run's number for lane 0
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
            self._simulators = GymnasiumLanes(envs)
            if self.spec.calls_action_masks:
                self._mask_methods = list(map(mask_method, envs))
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

    def reset_each(self, seeds: Mapping[int, int]) -> dict[int, TimeStep]:
        return {lane: self.reset(lane, seed) for lane, seed in seeds.items()}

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
                call = f"step({str(action)[:200]!r})" if self.spec.writes_actions else "step"
                raise EnvironmentCrash(f"{self._place(lane)}: {call} raised {error!r}") from error
            time_steps[lane] = self._checked(lane, outcome)
        return time_steps

    def play_again(self, episodes: Mapping[int, Episode]) -> bool:
        """Returns whether these lanes' episodes could be replayed, and are still open.

        The starts are staggered, because Atari's lanes can only step together.
        """
        for steps_left in range(max((len(each.actions) for each in episodes.values()), default=0), -1, -1):
            actions: list[Any] = [None] * len(self)
            for lane, episode in episodes.items():
                if len(episode.actions) == steps_left:
                    self.reset(lane, episode.seed)
                if 0 < steps_left <= len(episode.actions):
                    actions[lane], step = episode.actions[-steps_left], self.newest[lane]
                    is_allowed = self.spec.writes_actions or actions[lane] in np.flatnonzero(step.allowed(self.spec))
                    if step.last or not is_allowed:
                        return False
            if steps_left:
                self.step(actions)
        return not any(self.newest[lane].last for lane in episodes)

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
        episode, own_mask = self.episodes[lane], self._mask_methods[lane] and functools.partial(self._own_mask, lane)
        try:
            step = checked_step(self.spec, outcome, len(episode.actions) >= self._max_steps, own_mask)
        except UserError as error:
            raise UserError(f"{self._place(lane)}: {error}.") from None
        episode.score += step.reward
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
        return f"{self._names[lane]}, lane {self.first_lane + lane}, step {self.steps} ({within})"


def _lists_no_texts(env: gymnasium.Env) -> bool:
    return isinstance(env.action_space, gymnasium.spaces.Text) and env.reset(seed=0)[1].get("valid_actions") is None
