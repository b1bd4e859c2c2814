"""Puts logged episodes in replay as an environment's steps would arrive there."""

import bisect
import functools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.acting.policy import Actor
from dopamine_lm.data.dataset import Dataset
from dopamine_lm.data.episodes import LoggedEpisode
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.envs.spec import EnvSpec, canonical_actions
from dopamine_lm.errors import UserError, located
from dopamine_lm.replay.buffer import Replay

_canonical = functools.lru_cache(maxsize=16)(canonical_actions)  # a long offer is often the same at each step


class StepFiller:
    steps_per_action = 1

    def __init__(self, actor: Actor, dataset: Dataset, clip_rewards: bool) -> None:
        self._actor, self._dataset, self._clip_rewards = actor, dataset, clip_rewards

    def fill(self, replay: Replay, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        for episode in episodes:
            with located(episode.place):
                steps = [self._step(episode, index) for index in range(len(episode.observations))]
                actions = [self._action(episode, index, step) for index, step in enumerate(steps[:-1])]
            add_episode(replay, self._actor, steps, actions, self._clip_rewards)
        return np.ones(len(replay), bool)

    def _step(self, episode: LoggedEpisode, index: int) -> TimeStep:
        spec, last = self._actor.spec, index == len(episode.actions)
        listed = None if episode.valid_actions is None else episode.valid_actions[index]
        terminal = last and (episode.terminated or listed == [])
        mask, offered, field = None, None, "observations"
        try:
            observation, field = spec.observation(episode.observations[index]), "valid_actions"
            if spec.lists_actions:
                offered = (
                    () if terminal else self._dataset.action_texts if listed is None else _canonical(tuple(listed))
                )
            elif listed is not None:
                mask = np.isin(np.arange(spec.num_actions), [_numbered(spec, each) for each in listed])
        except UserError as error:
            raise UserError(f"the field {field}[{index}]: {str(error).rstrip('.')}") from None
        return TimeStep(observation, mask, offered, episode.rewards[index - 1] if index else 0.0, terminal, last)

    def _action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int:
        logged = episode.actions[index]
        try:
            if step.valid_actions is None:
                action = _numbered(self._actor.spec, logged)
                is_allowed = step.action_mask is None or step.action_mask[action]
            elif isinstance(logged, str):
                text = logged.strip() if episode.valid_actions is None else logged
                action = bisect.bisect_left(step.valid_actions, text)
                is_allowed = step.valid_actions[action : action + 1] == (text,)
            else:
                raise UserError(f"{logged!r} is a number, and the actions are strings")
            if not is_allowed:
                raise UserError(f"{reprlib.repr(logged)} is not among valid_actions[{index}]")
        except UserError as error:
            raise UserError(f"the field actions[{index}]: {error}") from None
        return action


def add_episode(
    replay: Replay, actor: Actor, steps: Sequence[TimeStep], actions: Sequence[int], clip_rewards: bool
) -> None:
    memory = actor.new_recollection() if actor.text_memory else None

    def perceive(step: TimeStep) -> Any:
        return memory.see(step) if memory else actor.perceive(step.observation)

    replay.begin_episode(0, perceive(steps[0]), steps[0].action_mask)
    for action, step in zip(actions, steps[1:], strict=True):
        if memory:
            memory.took(action)
        reward = step.clipped().reward if clip_rewards else step.reward
        replay.add(0, action, reward, perceive(step), step.action_mask, step.terminal, step.last)


def _numbered(spec: EnvSpec, logged: Any) -> int:
    if isinstance(logged, str) or not 0 <= logged - spec.first_action < spec.num_actions:
        last = spec.first_action + spec.num_actions - 1
        raise UserError(f"{reprlib.repr(logged)} is not an action; they are the numbers {spec.first_action} to {last}")
    return int(logged) - spec.first_action
