"""What `load_policy` returns for a run on an environment: a policy that acts on one observation at a time."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from dopamine_lm.core.evaluation import Players
from dopamine_lm.core.memory import FrameStack, Memory
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import EnvAction, offers_nothing
from dopamine_lm.envs.observations import Observation
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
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
        self._rngs = {0: np.random.default_rng(0)}

    def reset(self) -> None:
        """Begins a new episode."""
        self._players.begin_episode(0)

    def q_values(self, observation: Observation, valid_actions: object = None) -> np.ndarray:
        """Returns a float32 value for each text in the order given, or for every Discrete action. Changes no state."""
        step = self._step(observation, valid_actions)
        return _as_given(self._players.q_values(0, step), step, valid_actions)

    def act(self, observation: Observation, valid_actions: object = None) -> EnvAction:
        """Returns the action as `env.step` takes it: the greedy one, unless the run samples by a temperature."""
        step = self._step(observation, valid_actions)
        if offers_nothing(step.action_mask, step.valid_actions):
            raise UserError("valid_actions allows no action.")
        decision = self._players.act({0: step}, self._rngs)[0]
        return self._actions.to_env(decision.action, step)

    def inspect(
        self,
        observations: Sequence[Observation],
        valid_actions: Sequence[object] | None = None,
        actions: Sequence[EnvAction] | None = None,
    ) -> dict[str, np.ndarray | list[np.ndarray]]:
        """Returns the [B, A] `q_values` and the encoder's [B, F] `features` of a batch. Changes no state.

        Args:
            valid_actions: one for each observation. If they list texts, `q_values` is a list of arrays.
            actions: if given, the observations are one episode from its start, and these were taken in it.
        """
        count = len(observations)
        offers = [None] * count if valid_actions is None else list(valid_actions)
        if not count or len(offers) != count or (actions is not None and len(actions) not in (count - 1, count)):
            raise UserError("inspect needs observations, and as many valid_actions and actions, where they are given.")
        memory = self._task.new_memory()
        if actions is None and not (isinstance(memory, FrameStack) and len(memory.stack) == 1):
            raise UserError("This policy remembers its episode. Give one episode's observations, and its `actions`.")
        steps = list(map(self._step, observations, offers))
        memories = self._after_each_step(memory, steps, actions)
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


def _as_given(q_values: np.ndarray, step: TimeStep, valid_actions: object) -> np.ndarray:
    if step.valid_actions is None:
        return q_values
    places = {action: place for place, action in enumerate(step.valid_actions)}
    return q_values[[places[action] for action in cast(Sequence[str], valid_actions)]]
