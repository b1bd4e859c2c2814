"""What `load_policy` returns for a run on an environment: a policy that acts on one observation at a time."""

from typing import Any

import numpy as np

from dopamine_lm.acting.players import Players
from dopamine_lm.acting.policy import Policy
from dopamine_lm.envs.spec import canonical_actions
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError


class SavedPolicy:
    """Takes observations as the environment gives them, and keeps the frame stack or text memory itself.

    `valid_actions` is `info["valid_actions"]` where actions are text, and `info["action_mask"]` where they are not.
    """

    def __init__(self, policy: Policy) -> None:
        self._spec, self._players = policy.task.spec, Players(policy)
        self._rngs = {0: np.random.default_rng(0)}

    def reset(self) -> None:
        """Begins a new episode."""
        self._players.begin_episode(0)

    def q_values(self, observation: Any, valid_actions: Any = None) -> np.ndarray:
        """Returns a float32 value for each text in the order given, or for every Discrete action. Changes no state."""
        step = self._step(observation, valid_actions)
        q_values = self._players.q_values(0, step)
        if step.valid_actions is None:
            return q_values
        places = {action: place for place, action in enumerate(step.valid_actions)}
        return q_values[[places[action] for action in valid_actions]]

    def act(self, observation: Any, valid_actions: Any = None) -> Any:
        """Returns the action as `env.step` takes it: the greedy one, unless the run samples by a temperature."""
        step = self._step(observation, valid_actions)
        if not (self._spec.writes_actions or step.allowed(self._spec).any()):
            raise UserError("valid_actions allows no action.")
        return step.env_action(self._spec, self._players.act({0: step}, self._rngs)[0].action)

    def _step(self, observation: Any, valid_actions: Any) -> TimeStep:
        spec = self._spec
        if spec.writes_actions and valid_actions is not None:
            raise UserError("This policy writes its actions, and cannot keep to valid_actions. Leave them out.")
        if spec.lists_actions:
            return TimeStep(spec.observation(observation), valid_actions=canonical_actions(valid_actions))
        return TimeStep(spec.observation(observation), spec.action_mask(observation, valid_actions))
