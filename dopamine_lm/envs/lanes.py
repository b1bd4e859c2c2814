"""N copies of an environment behind one adapter, which yields checked, real transitions only."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dopamine_lm.envs.atari import AtariGame, AtariLanes, Outcome
from dopamine_lm.envs.spec import EnvSpec, Observation, env_name
from dopamine_lm.errors import EnvironmentCrash, UserError

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class TimeStep(NamedTuple):
    observation: Observation
    action_mask: np.ndarray | None  # None allows every action
    reward: float
    terminal: bool  # nothing to bootstrap from: a true ending or a lost life, but not a time limit
    last: bool  # the lane must be reset
    info: dict[str, Any]
    raw_observation: Any  # as the environment gave it

    def clipped(self) -> "TimeStep":
        return self._replace(reward=max(-1.0, min(1.0, self.reward)))


@dataclasses.dataclass
class Episode:
    """Enough to log an episode, and to play it again."""

    seed: int  # negative where the episode is not ours to seed
    actions: list[int] = dataclasses.field(default_factory=list)
    score: float = 0.0


class GymnasiumLanes:
    """Plain environments, stepped in turn."""

    def __init__(self, envs: list[gymnasium.Env], first_action: int) -> None:
        self._envs = envs
        self._first_action = first_action

    def reset(self, lane: int, seed: int) -> tuple[Any, dict[str, Any]]:
        return self._envs[lane].reset(seed=seed)

    def step(self, actions: Sequence[int | None]) -> Iterator[Outcome]:
        for env, action in zip(self._envs, actions, strict=True):
            if action is not None:
                yield env.step(action + self._first_action)

    def close(self) -> None:
        for env in self._envs:
            env.close()


class Lanes:
    """Steps the copies and casts what they return. The caller resets a lane after its last step."""

    def __init__(self, create_env: Callable[[], gymnasium.Env], count: int, max_steps_per_episode: int) -> None:
        self.env = create_env()
        self.spec = EnvSpec.of(self.env)
        self.episodes = [Episode(seed=0) for _ in range(count)]
        self.steps = 0  # summed over lanes
        self._max_steps = max_steps_per_episode
        self._simulators: AtariLanes | GymnasiumLanes
        if isinstance(self.env, AtariGame):
            self._simulators = self.env.lanes(count)
            self._names = [env_name(self.env)] * count
        else:
            envs = [self.env, *(create_env() for _ in range(count - 1))]
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
                raise UserError("Runner.create_environment_fn must return a new environment at each call.")
            self._simulators = GymnasiumLanes(envs, self.spec.first_action)
            self._names = [env_name(env) for env in envs]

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
        return self._checked(lane, (outcome[0], 0.0, False, False, outcome[1]))

    def step(self, actions: Sequence[int | None]) -> dict[int, TimeStep]:
        """Takes an action from 0 up for each lane, or None for a lane that is not in use."""
        outcomes = self._simulators.step(actions)
        time_steps = {}
        for lane, action in enumerate(actions):
            if action is None:
                continue
            self.steps += 1
            self.episodes[lane].actions.append(action)
            try:
                outcome = next(outcomes)
            except Exception as error:
                raise EnvironmentCrash(f"{self._place(lane)}: step raised {error!r}") from error
            time_steps[lane] = self._checked(lane, outcome)
        return time_steps

    def close(self) -> None:
        self._simulators.close()

    def _checked(self, lane: int, outcome: Outcome) -> TimeStep:
        episode = self.episodes[lane]
        try:
            if not (isinstance(outcome, tuple) and len(outcome) == 5 and isinstance(outcome[4], dict)):
                raise UserError("step must return (observation, reward, terminated, truncated, info)")
            observation, reward, terminated, truncated, info = outcome
            reward = _reward(reward)
            last = bool(terminated or truncated or len(episode.actions) >= self._max_steps)
            terminal = bool(terminated or info.get("life_lost"))
            mask = info.get("action_mask")
            if mask is not None:
                mask = self.spec.action_mask(mask)
                if not mask.any():
                    if not last:
                        raise UserError("the action mask allows nothing, and the episode is not over")
                    terminal = True
            episode.score += reward
            return TimeStep(self.spec.observation(observation), mask, reward, terminal, last, info, observation)
        except UserError as error:
            raise UserError(f"{self._place(lane)}: {error}.") from None

    def _place(self, lane: int) -> str:
        episode = self.episodes[lane]
        seed = f" with seed {episode.seed}" if episode.seed >= 0 else ""
        return f"{self._names[lane]}, lane {lane}, step {self.steps} (step {len(episode.actions)} of the episode{seed})"


def _reward(raw: Any) -> float:
    try:
        reward = raw if type(raw) is float else float(np.asarray(raw).item())
    except (TypeError, ValueError):
        raise UserError(f"the reward should be one number, and is {raw!r}") from None
    if not abs(reward) <= _LARGEST_FLOAT32:
        raise UserError(f"the reward is {'NaN' if reward != reward else reward}")
    return reward


def logged_info(info: dict[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Picks the numbers that `Runner.log_info_keys` asks for out of an episode's last info."""
    try:
        return {key: float(info[key]) for key in keys if key in info}
    except (TypeError, ValueError):
        found = {key: info.get(key) for key in keys}
        raise UserError(
            f"Runner.log_info_keys needs numbers or booleans, and the episode ended with {found}."
        ) from None
