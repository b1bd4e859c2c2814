"""Puts logged episodes in replay, as the agent's own steps would arrive there."""

import abc
import contextlib
import functools
import reprlib
from collections.abc import Iterator
from typing import cast

import numpy as np
import tensorflow as tf

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.memory import Recorder
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import NumberedActions, Offer, canonical_actions, offers_nothing
from dopamine_lm.envs.observations import checked_observation
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located
from dopamine_lm.networks.distributions import Values
from dopamine_lm.offline.dataset import Dataset, Subset
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.utils.machine_memory import TooLarge

_canonical = functools.lru_cache(maxsize=16)(canonical_actions)  # a long offer is often the same at each step


class Filler(abc.ABC):
    """Reads a data set for one kind of task."""

    keeps_steps = False  # whether a step in replay is a step of the logs, so that a return can be estimated from them

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @abc.abstractmethod
    def fill(self, recorder: Recorder, subset: Subset, trains: bool) -> np.ndarray:
        """Returns for each transition whether the policy can take its action. In data that `trains`, it always can."""

    def steps_in(self, subset: Subset) -> int:
        """Returns the most rows of replay that these episodes take, beside one for each."""
        return subset.transitions

    def scores(self, values: Values) -> tf.Tensor:
        """Returns the [B, A] scores in which the policy is greedy."""
        return values.q_values

    def held_out_metrics(self, agreement: float, possible_share: float) -> dict[str, float | None]:
        """Takes the shares of the logged actions that the policy takes, and that it can take."""
        return {"agreement": agreement}


@functools.singledispatch
def filler_for(task: Task, agent: DQNAgent, dataset: Dataset, batch_size: int) -> Filler:
    """Returns the filler for an agent's task. A task whose steps are not the logged ones registers its own."""
    if isinstance(task.spec.actions, NumberedActions):
        return NumberedFiller(dataset, task.spec)
    return ListedFiller(dataset, task.spec)


@contextlib.contextmanager
def room_for(filler: Filler, subset: Subset) -> Iterator[int]:
    """Yields the rows that a replay needs for these episodes, to a block that makes it."""
    try:
        yield subset.episodes + filler.steps_in(subset)
    except TooLarge as error:
        raise UserError(f"{error.figures} Replay holds the whole data set, so use a smaller one.") from None


class _StepFiller(Filler):
    keeps_steps = True

    def __init__(self, dataset: Dataset, spec: EnvSpec) -> None:
        super().__init__(dataset)
        self._spec = spec

    def fill(self, recorder: Recorder, subset: Subset, trains: bool) -> np.ndarray:
        for episode in self._dataset.episodes(subset):
            with located(episode.place):
                steps = [self._step(episode, index) for index in range(len(episode.observations))]
                actions = [self._checked_action(episode, index, step) for index, step in enumerate(steps[:-1])]
            recorder.add_episode(steps, actions)
        return np.ones(len(recorder.replay), bool)

    @abc.abstractmethod
    def _offer(self, observation: object, listed: list | None, terminal: bool) -> Offer: ...

    @abc.abstractmethod
    def _action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int | None:
        """Returns None for an action that the step does not allow."""

    def _step(self, episode: LoggedEpisode, index: int) -> TimeStep:
        last = index == len(episode.actions)
        listed = None if episode.valid_actions is None else episode.valid_actions[index]
        terminal = last and (episode.terminated or listed == [])
        field = "observations"
        try:
            observation = checked_observation(self._spec.layout, episode.observations[index])
            field = "valid_actions"
            mask, offered = self._offer(episode.observations[index], listed, terminal)
        except UserError as error:
            raise UserError(f"the field {field}[{index}]: {str(error).rstrip('.')}") from None
        terminal = terminal or (last and offers_nothing(mask, offered))
        reward = episode.rewards[index - 1] if index else 0.0
        return TimeStep(observation, mask, offered, reward, terminal, last)

    def _checked_action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int:
        try:
            action = self._action(episode, index, step)
            if action is None:
                raise UserError(f"{reprlib.repr(episode.actions[index])} is not among valid_actions[{index}]")
        except UserError as error:
            raise UserError(f"the field actions[{index}]: {error}") from None
        return action


class NumberedFiller(_StepFiller):
    """For Discrete and MultiDiscrete actions. The logs list the valid ones, where a step has a mask."""

    @property
    def _actions(self) -> NumberedActions:
        return cast(NumberedActions, self._spec.actions)

    def _offer(self, observation: object, listed: list | None, terminal: bool) -> Offer:
        if listed is None:
            return self._actions.given_offer(observation, None)
        return np.isin(np.arange(self._actions.count), [self._actions.number_of(each) for each in listed]), None

    def _action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int | None:
        logged = episode.actions[index]
        action = self._actions.number_of(int(logged) if isinstance(logged, float) and logged.is_integer() else logged)
        return action if step.action_mask is None or step.action_mask[action] else None


class ListedFiller(_StepFiller):
    """For actions as text. Where the logs list none, all of the data set's are on offer."""

    def _offer(self, observation: object, listed: list | None, terminal: bool) -> Offer:
        if terminal:
            return None, ()
        return None, self._dataset.action_texts if listed is None else _canonical(tuple(listed))

    def _action(self, episode: LoggedEpisode, index: int, step: TimeStep) -> int | None:
        logged = episode.actions[index]
        if not isinstance(logged, str):
            raise UserError(f"{logged!r} is a number, and the actions are strings")
        try:
            return int(self._spec.actions.from_env(logged.strip() if episode.valid_actions is None else logged, step))
        except UserError:
            return None
