"""What `load_policy` returns for a run on an environment: a policy that acts on one observation at a time."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dopamine_lm.acting.players import Players
from dopamine_lm.core.memory import FrameStack
from dopamine_lm.core.policy import Policy
from dopamine_lm.envs.spec import canonical_actions
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.utils.padding import bucket

_BATCH_SIZE = 64


class SavedPolicy:
    """Takes observations as the environment gives them, and keeps the frame stack or text memory itself.

    `valid_actions` is `info["valid_actions"]` where actions are text, and `info["action_mask"]` where they are not.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._spec, self._players = policy, policy.task.spec, Players(policy)
        self._rngs = {0: np.random.default_rng(0)}

    def reset(self) -> None:
        """Begins a new episode."""
        self._players.begin_episode(0)

    def q_values(self, observation: Any, valid_actions: Any = None) -> np.ndarray:
        """Returns a float32 value for each text in the order given, or for every Discrete action. Changes no state."""
        step = self._step(observation, valid_actions)
        return _as_given(self._players.q_values(0, step), step, valid_actions)

    def act(self, observation: Any, valid_actions: Any = None) -> Any:
        """Returns the action as `env.step` takes it: the greedy one, unless the run samples by a temperature."""
        step = self._step(observation, valid_actions)
        if not (self._spec.writes_actions or step.allowed(self._spec).any()):
            raise UserError("valid_actions allows no action.")
        return step.env_action(self._spec, self._players.act({0: step}, self._rngs)[0].action)

    def inspect(self, observations: Sequence[Any], valid_actions: Any = None, actions: Any = None) -> dict[str, Any]:
        """Returns the `q_values` and the encoder's `features` of a batch. Changes no state.

        Args:
            valid_actions: one for each observation.
            actions: if given, the observations are one episode from its start, and these were taken in it.
        """
        count, task = len(observations), self._policy.task
        offers = [None] * count if valid_actions is None else list(valid_actions)
        if not count or len(offers) != count or (actions is not None and len(actions) not in (count - 1, count)):
            raise UserError("inspect needs observations, and as many valid_actions and actions, where they are given.")
        if actions is None and not (isinstance(memory := task.new_memory(), FrameStack) and len(memory.stack) == 1):
            raise UserError("This policy remembers its episode. Give one episode's observations, and its `actions`.")
        steps = list(map(self._step, observations, offers))
        size = 1 if self._policy.network.core else min(_BATCH_SIZE, bucket(count, 1))
        memories = self._memories(steps, actions)
        q_values, features = [], []
        while batch := list(itertools.islice(memories, size)):
            options = self._policy.options(batch + batch[:1] * (size - len(batch)))
            q_values += list(options["q_values"][: len(batch)])
            features += list(options["features"][: len(batch)])
            batch[-1].hidden = features[-1]  # which only a recurrent memory reads
        if self._spec.lists_actions:
            return {"q_values": list(map(_as_given, q_values, steps, offers)), "features": np.array(features)}
        return {"q_values": np.array(q_values), "features": np.array(features)}

    def _memories(self, steps: list[TimeStep], actions: Any) -> Iterator[Any]:
        memory = self._policy.task.new_memory()
        for index, step in enumerate(steps):
            memory = copy.copy(memory)
            if index and actions is not None:
                taken, offered = actions[index - 1], steps[index - 1].valid_actions
                if offered is not None and taken not in offered:
                    raise UserError(f"The action {taken!r} is not among the valid_actions of its step.")
                memory.took(self._spec.action_index(taken) if offered is None else offered.index(taken))
            memory.see(step)
            yield memory

    def _step(self, observation: Any, valid_actions: Any) -> TimeStep:
        spec = self._spec
        if spec.writes_actions and valid_actions is not None:
            raise UserError("This policy writes its actions, and cannot keep to valid_actions. Leave them out.")
        if spec.lists_actions:
            return TimeStep(spec.observation(observation), valid_actions=canonical_actions(valid_actions))
        return TimeStep(spec.observation(observation), spec.action_mask(observation, valid_actions))


def _as_given(q_values: np.ndarray, step: TimeStep, valid_actions: Any) -> np.ndarray:
    if step.valid_actions is None:
        return q_values
    places = {action: place for place, action in enumerate(step.valid_actions)}
    return q_values[[places[action] for action in valid_actions]]
