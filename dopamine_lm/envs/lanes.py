"""Lanes are the parallel copies of an environment. This module steps them, and checks and casts what they return."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import gymnasium

from dopamine_lm.envs.actions import Action, offers_nothing, plain
from dopamine_lm.envs.atari import AtariGame, AtariLanes, StepResult
from dopamine_lm.envs.observations import Observation, checked_flag, checked_reward, logged_info
from dopamine_lm.envs.spec import EnvSpec, env_name, stored_spec
from dopamine_lm.envs.time_step import Info, TimeStep
from dopamine_lm.envs.wrappers import check_for_running_statistics, mask_method
from dopamine_lm.errors import EnvironmentCrash, UserError, warn


@dataclasses.dataclass
class Episode:
    """An episode's seed and actions, from which it can be replayed, and its return so far."""

    seed: int  # negative where the user's own loop resets the environment
    actions: list[int | str] = dataclasses.field(default_factory=list)
    score: float = 0.0


@dataclasses.dataclass
class EpisodeResult:
    """An episode that has ended."""

    score: float
    length: int
    last_info: Info
    trajectory: int | None = None  # a hash of its actions, observations and rewards, for finding copies

    @classmethod
    def of(cls, episode: Episode, last: TimeStep, fingerprints: Sequence[str] = ()) -> "EpisodeResult":
        """Takes the episode, its last step, and the fingerprints of all its steps if copies are to be found."""
        trajectory = hash((*fingerprints, *episode.actions)) if fingerprints else None
        last_info = dict(last.info)  # an environment may reuse its dict
        return cls(episode.score, len(episode.actions), last_info, trajectory)

    def figures(self, info_keys: Sequence[str]) -> dict[str, float]:
        """Returns the numbers that a run logs of it."""
        return {"return": self.score, "length": self.length, **logged_info(self.last_info, info_keys)}


class Lanes:
    """Steps `count` copies of an environment. The caller resets a lane after its last step.

    Args:
        max_steps_per_episode: an episode is cut after this many steps.
        first: an environment from `create_env` that the caller has made already. The lanes take it over.
        spec: the spaces of `first`, as the agent reads them. By default, it chooses among actions.
    """

    def __init__(
        self,
        create_env: Callable[[], gymnasium.Env],
        count: int,
        max_steps_per_episode: int,
        first: gymnasium.Env | None = None,
        spec: EnvSpec | None = None,
    ) -> None:
        self.env = create_env() if first is None else first
        self.spec = spec or EnvSpec.of(self.env)
        check_for_running_statistics(self.env, is_new_run=stored_spec.get() is None)
        self.episodes = [Episode(seed=0) for _ in range(count)]
        self.newest: dict[int, TimeStep] = {}  # by lane
        self.steps = 0  # summed over lanes
        self.first_lane = 0  # in a worker, the run's number for lane 0
        self._max_steps = max_steps_per_episode
        self._simulators: AtariLanes | _GymnasiumLanes
        self._closables: Iterable[AtariLanes | gymnasium.Env]
        self._mask_methods: list[Callable[[], object] | None] = [None] * count
        if isinstance(self.env, AtariGame):
            self._simulators = self.env.lanes(count)
            self._names = [env_name(self.env)] * count
            self._closables = [self._simulators]
        else:
            envs = [self.env, *(create_env() for _ in range(count - 1))]
            distinct = {id(getattr(env, "unwrapped", env)) for env in envs}
            if len(distinct) < count:
                raise UserError("Runner.create_environment_fn must return a new environment at each call.")
            self._simulators = _GymnasiumLanes(envs)
            self._names = [env_name(env) for env in envs]
            self._closables = envs
            if self.spec.calls_action_masks and self.spec.num_actions:
                self._mask_methods = [mask_method(env) for env in envs]

    def __len__(self) -> int:
        return len(self.episodes)

    def reset(self, lane: int, seed: int) -> TimeStep:
        """Begins an episode in one lane, and returns its first step."""
        self.episodes[lane] = Episode(seed)
        try:
            outcome = self._simulators.reset(lane, seed)
        except Exception as error:
            raise EnvironmentCrash(f"{self._place(lane)}: reset raised {error!r}") from error
        if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)):
            raise UserError(f"{self._place(lane)}: reset must return (observation, info), as in Gymnasium.")
        observation, info = outcome
        if not self.newest:
            self.spec.actions.check_first_info(info, self._names[lane])
        return self._checked(lane, (observation, 0.0, False, False, info))

    def reset_each(self, seeds: Mapping[int, int]) -> dict[int, TimeStep]:
        """Like `reset`, with a seed for each of several lanes."""
        return {lane: self.reset(lane, seed) for lane, seed in seeds.items()}

    def step(self, actions: Sequence[Action | None]) -> dict[int, TimeStep]:
        """Takes an action for each lane, or None for one that is not in use. Returns their steps by lane."""
        to_env = self.spec.actions.to_env
        env_actions = [
            None if action is None else to_env(action, self.newest[lane]) for lane, action in enumerate(actions)
        ]
        outcomes = self._simulators.step(env_actions)
        time_steps = {}
        for lane, action in enumerate(actions):
            if action is None:
                continue
            self.steps += 1
            self.episodes[lane].actions.append(plain(action))
            try:
                outcome = next(outcomes)
            except Exception as error:
                call = "step" if isinstance(action, int) else f"step({str(action)[:200]!r})"
                raise EnvironmentCrash(f"{self._place(lane)}: {call} raised {error!r}") from error
            time_steps[lane] = self._checked(lane, outcome)
        return time_steps

    def play_again(self, episodes: Mapping[int, Episode]) -> bool:
        """Replays an episode in each of these lanes. Returns whether that was possible, and they are all still open.

        The starts are staggered, because Atari's lanes can only step together.
        """
        longest = max((len(episode.actions) for episode in episodes.values()), default=0)
        for steps_left in range(longest, -1, -1):
            actions: list[Action | None] = [None] * len(self)
            for lane, episode in episodes.items():
                if len(episode.actions) == steps_left:
                    self.reset(lane, episode.seed)
                if 0 < steps_left <= len(episode.actions):
                    action = episode.actions[-steps_left]
                    if self.newest[lane].last or not self.spec.actions.allows(action, self.newest[lane]):
                        return False
                    actions[lane] = action
            if steps_left:
                self.step(actions)
        return not any(self.newest[lane].last for lane in episodes)

    def repeats_itself(self) -> bool:
        """Whether a seed and the actions determine an episode. To find out, it plays in the first lane."""
        return self._probe() == self._probe()

    def close(self) -> None:
        """Closes every lane. An error that is already on its way up is not hidden by one from here."""
        is_failing = sys.exception() is not None
        failures = []
        for lane, closable in enumerate(self._closables):
            try:
                closable.close()
            except Exception as error:
                failures.append((f"{self._place(lane)}: close raised {error!r}", error))
        if not failures:
            return
        message, cause = failures[0]
        if not is_failing:
            raise EnvironmentCrash(message) from cause
        warn(message)

    def _probe(self) -> list[str]:
        fingerprints = []
        step = self.reset(0, seed=0)
        idle = [None] * (len(self) - 1)
        for index in range(1, self.spec.actions.probe_steps):
            fingerprints.append(step.fingerprint())
            if step.last:
                step = self.reset(0, seed=index)
            else:
                action = self.spec.actions.any_action(step, index)
                step = self.step([action, *idle])[0]
        return fingerprints

    def _checked(self, lane: int, outcome: StepResult) -> TimeStep:
        episode = self.episodes[lane]
        own_mask = functools.partial(self._own_mask, lane) if self._mask_methods[lane] else None
        at_time_limit = len(episode.actions) >= self._max_steps
        try:
            step = checked_step(self.spec, outcome, at_time_limit, own_mask)
        except UserError as error:
            raise UserError(f"{self._place(lane)}: {error}.") from None
        episode.score += step.reward
        self.newest[lane] = step
        return step

    def _own_mask(self, lane: int) -> object:
        method = self._mask_methods[lane]
        try:
            return method() if method else None
        except Exception as error:
            raise EnvironmentCrash(f"{self._place(lane)}: action_masks raised {error!r}") from error

    def _place(self, lane: int) -> str:
        episode = self.episodes[lane]
        seed = f" with seed {episode.seed}" if episode.seed >= 0 else ""
        within = f"{self.spec.actions.step_name} {len(episode.actions)} of the episode{seed}"
        return f"{self._names[lane]}, lane {self.first_lane + lane}, step {self.steps} ({within})"


class _GymnasiumLanes:
    """Steps ordinary Gymnasium environments one after another."""

    def __init__(self, envs: list[gymnasium.Env]) -> None:
        self._envs = envs

    def reset(self, lane: int, seed: int) -> tuple[Observation, dict]:
        """Begins an episode in one lane, and returns its observation and info."""
        return self._envs[lane].reset(seed=seed)

    def step(self, actions: Sequence[object]) -> Iterator[StepResult]:
        """Yields an outcome for each action that is not None. A lane steps only when its outcome is asked for."""
        for env, action in zip(self._envs, actions, strict=True):
            if action is not None:
                yield env.step(action)


def checked_step(
    spec: EnvSpec, outcome: object, at_time_limit: bool = False, own_mask: Callable[[], object] | None = None
) -> TimeStep:
    """Checks and casts what `env.step` returned. `own_mask` is the environment's `action_masks` method."""
    if not (isinstance(outcome, tuple) and len(outcome) == 5 and isinstance(outcome[4], dict)):
        raise UserError("step must return (observation, reward, terminated, truncated, info)")
    raw_observation, reward, terminated, truncated, info = outcome
    reward = checked_reward(reward)
    terminated = checked_flag("terminated", terminated)
    truncated = checked_flag("truncated", truncated)
    last = terminated or truncated or at_time_limit
    terminal = terminated or checked_flag('info["life_lost"]', info.get("life_lost"))
    observation = spec.actions.checked_observation(spec.layout, raw_observation)
    mask = own_mask() if own_mask and not terminated else None  # sb3-contrib never asks a finished game
    action_mask, valid_actions = spec.actions.offer(raw_observation, info, mask, terminated, last)
    if last and offers_nothing(action_mask, valid_actions):
        terminal = True
    return TimeStep(observation, action_mask, valid_actions, reward, terminal, last, info, raw_observation)
