"""What `load_policy` returns for a run on an environment: a policy that acts on an observation, or on a batch."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import pandas

from dopamine_lm.core.evaluation import Players
from dopamine_lm.core.memory import FrameStack, Memory
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import EnvAction, offers_nothing
from dopamine_lm.envs.observations import Observation
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located
from dopamine_lm.utils.padding import bucket


class SavedPolicy:
    """Takes observations as the environment gives them, and keeps the frame stack or text memory itself.

    `valid_actions` is `info["valid_actions"]` where actions are text, and `info["action_mask"]` where they are not.
    """

    hides_variables = True  # from a part that holds it: they never change

    def __init__(self, task: Task) -> None:
        self._task = task
        self._actions = task.spec.actions
        self._players = Players(task)
        self._rng = np.random.default_rng(0)
        self._batch_players: Players | None = None
        memory = task.new_memory()
        self._remembers = not (isinstance(memory, FrameStack) and len(memory.stack) == 1)

    @property
    def actions(self) -> list[EnvAction] | None:
        """The actions that `q_values` values, in its order. It is None where each step lists its own."""
        count = self._task.spec.num_actions
        return [self._actions.to_env(action, TimeStep(None)) for action in range(count)] or None

    def reset(self) -> None:
        """Begins a new episode, for `act` and in each row of `act_batch`."""
        self._players.begin_episode(0)
        self._batch_players = None

    def q_values(self, observation: Observation, valid_actions: object = None) -> np.ndarray:
        """Returns a float32 value for each text in the order given, or for every Discrete action. Changes no state."""
        step = self._step(observation, valid_actions)
        return _as_given(self._players.q_values(0, step), step, valid_actions)

    def act(self, observation: Observation, valid_actions: object = None) -> EnvAction:
        """Returns the action as `env.step` takes it: the greedy one, unless the run samples by a temperature."""
        if isinstance(observation, pandas.DataFrame):
            raise UserError("act takes one row. Give a DataFrame to act_batch.")
        (action,) = self._answers(self._players, [self._choice(observation, valid_actions)])
        return action

    def act_batch(
        self,
        observations: Sequence[Observation] | pandas.DataFrame,
        valid_actions: Sequence[object] | None = None,
        starts: Sequence[bool] | None = None,
    ) -> np.ndarray:
        """Returns an action for each observation, or for each row of a DataFrame.

        If the policy remembers, each row continues the episode of that row in the last call, unless `starts` says that
        it begins a new one.
        """
        rows = _rows_of(observations)
        offers = [None] * len(rows) if valid_actions is None else list(valid_actions)
        if len(offers) != len(rows) or (starts is not None and len(starts) != len(rows)):
            raise UserError("act_batch needs as many valid_actions and starts as observations, where they are given.")
        steps = self._choices(rows, offers)
        if self._remembers and rows:
            checked_steps = list(steps)  # a refusal must leave the episodes as they were
            return np.array(self._answers(self._continued(len(rows), starts), checked_steps))
        players = Players(self._task, min(self._task.policy.largest_batch, bucket(len(rows), 1)))
        actions = []
        while batch := list(itertools.islice(steps, len(players))):
            actions += self._answers(players, batch)
        return np.array(actions)

    def inspect(
        self,
        observations: Sequence[Observation] | pandas.DataFrame,
        valid_actions: Sequence[object] | None = None,
        actions: Sequence[EnvAction] | None = None,
    ) -> dict[str, np.ndarray | list[np.ndarray]]:
        """Returns the [B, A] `q_values` and the encoder's [B, F] `features` of a batch. Changes no state.

        Args:
            valid_actions: one for each observation. If they list texts, `q_values` is a list of arrays.
            actions: if given, the observations are one episode from its start, and these were taken in it.
        """
        observations = _rows_of(observations)
        count = len(observations)
        offers = [None] * count if valid_actions is None else list(valid_actions)
        if not count or len(offers) != count or (actions is not None and len(actions) not in (count - 1, count)):
            raise UserError("inspect needs observations, and as many valid_actions and actions, where they are given.")
        if actions is None and self._remembers:
            raise UserError("This policy remembers its episode. Give one episode's observations, and its `actions`.")
        steps = list(map(self._step, observations, offers))
        memories = self._after_each_step(self._task.new_memory(), steps, actions)
        policy = self._task.policy
        size = min(policy.largest_batch, bucket(count, 1))
        q_values = []
        features = []
        while batch := list(itertools.islice(memories, size)):
            options = policy.options(batch + batch[:1] * (size - len(batch)))
            q_values += list(options["q_values"][: len(batch)])
            features += list(options["features"][: len(batch)])
        if steps[0].valid_actions is None:
            return {"q_values": np.array(q_values), "features": np.array(features)}
        return {"q_values": list(map(_as_given, q_values, steps, offers)), "features": np.array(features)}

    def _continued(self, count: int, starts: Sequence[bool] | None) -> Players:
        if self._batch_players is None:
            self._batch_players = Players(self._task, count)
        if len(self._batch_players) != count:
            raise UserError(
                f"This policy remembers {len(self._batch_players)} episodes. Give a row of each, or reset it."
            )
        for lane in np.flatnonzero(False if starts is None else starts).tolist():
            self._batch_players.begin_episode(lane)
        return self._batch_players

    def _answers(self, players: Players, steps: list[TimeStep]) -> list[EnvAction]:
        decisions = players.act(dict(enumerate(steps)), dict.fromkeys(range(len(steps)), self._rng))
        return [self._actions.to_env(decisions[lane].action, step) for lane, step in enumerate(steps)]

    def _choices(self, rows: Sequence[Observation], offers: Sequence[object]) -> Iterator[TimeStep]:
        for index, (row, offer) in enumerate(zip(rows, offers, strict=True)):
            with located(f"Row {index}"):
                step = self._choice(row, offer)
            yield step

    def _choice(self, observation: Observation, valid_actions: object) -> TimeStep:
        step = self._step(observation, valid_actions)
        if offers_nothing(step.action_mask, step.valid_actions):
            raise UserError("valid_actions allows no action.")
        return step

    def _after_each_step(
        self, memory: Memory, steps: list[TimeStep], actions: Sequence[EnvAction] | None
    ) -> Iterator[Memory]:
        for index, step in enumerate(steps):
            memory = copy.copy(memory)
            if index and actions is not None:
                before = steps[index - 1]._replace(action_mask=None)  # the episode may have broken its own mask
                memory.took(self._actions.from_env(actions[index - 1], before))
            memory.see(step)
            yield memory

    def _step(self, observation: Observation, valid_actions: object) -> TimeStep:
        checked = self._actions.checked_observation(self._task.spec.layout, observation)
        return TimeStep(checked, *self._actions.given_offer(observation, valid_actions))


def _rows_of(observations: Sequence[Observation] | pandas.DataFrame) -> Sequence[Observation]:
    """Takes a sequence of observations, a DataFrame, or a dict of batches as Gymnasium's vector environments give."""
    if isinstance(observations, pandas.DataFrame):
        return observations.to_dict("records")
    if isinstance(observations, Mapping):
        entries = map(_rows_of, observations.values())
        return [dict(zip(observations, row, strict=True)) for row in zip(*entries, strict=True)]
    return list(observations)


def _as_given(q_values: np.ndarray, step: TimeStep, valid_actions: object) -> np.ndarray:
    if step.valid_actions is None:
        return q_values
    places = {action: place for place, action in enumerate(step.valid_actions)}
    return q_values[[places[action] for action in cast(Sequence[str], valid_actions)]]
