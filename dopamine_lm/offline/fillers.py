"""Puts logged episodes in replay as an environment's steps would arrive there."""

import bisect
import functools
import reprlib
from collections.abc import Iterable

import numpy as np

from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.envs.spec import EnvSpec, canonical_actions
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.episodes import LoggedEpisode

_canonical = functools.lru_cache(maxsize=16)(canonical_actions)  # a long offer is often the same at each step


class StepFiller:
    steps_per_action = 1

    def __init__(self, spec: EnvSpec, dataset: Dataset) -> None:
        self._spec, self._dataset = spec, dataset

    def fill(self, recorder: Recorder, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        for episode in episodes:
            with located(episode.place):
                steps = [self._step(episode, index) for index in range(len(episode.observations))]
                actions = [self._action(episode, index, step) for index, step in enumerate(steps[:-1])]
            recorder.add_episode(steps, actions)
        return np.ones(len(recorder.replay), bool)

    def _step(self, episode: LoggedEpisode, index: int) -> TimeStep:
        spec, last = self._spec, index == len(episode.actions)
        listed = None if episode.valid_actions is None else episode.valid_actions[index]
        terminal = last and (episode.terminated or listed == [])
        mask, offered, field = None, None, "observations"
        try:
            observation, field = spec.observation(episode.observations[index]), "valid_actions"
            if spec.lists_actions:
                offered = (
                    () if terminal else self._dataset.action_texts if listed is None else _canonical(tuple(listed))
                )
            else:
                if listed is None:
                    mask = spec.action_mask(episode.observations[index])
                else:
                    mask = np.isin(np.arange(spec.num_actions), [spec.action_index(each) for each in listed])
                terminal = terminal or (last and mask is not None and not mask.any())
        except UserError as error:
            raise UserError(f"the field {field}[{index}]: {str(error).rstrip('.')}") from None
        return TimeStep(observation, mask, offered, episode.rewards[index - 1] if index else 0.0, terminal, last)

    def _action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int:
        logged = episode.actions[index]
        try:
            if step.valid_actions is None:
                action = self._spec.action_index(int(logged) if isinstance(logged, float) else logged)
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
