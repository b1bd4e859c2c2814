"""A trained network that acts on one observation at a time."""

from typing import Any

import numpy as np

from dopamine_lm.agents.actor import Actor, Stack
from dopamine_lm.agents.exploration import best_allowed
from dopamine_lm.errors import UserError


class Policy:
    """Takes observations as the environment gives them, and keeps the frame stack itself."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.reset()

    def reset(self) -> None:
        """Begins a new episode."""
        self._stack = self._actor.empty_stack

    def q_values(self, observation: Any, valid_actions: Any = None) -> np.ndarray:
        """Returns a float32 value for every action, allowed or not, and changes no state."""
        self._allowed(valid_actions)
        return self._q_values(self._pushed(observation))

    def act(self, observation: Any, valid_actions: Any = None) -> int:
        """Returns the greedy action, as `env.step` takes it. `valid_actions` is `info["action_mask"]`."""
        allowed = self._allowed(valid_actions)
        if not allowed.any():
            raise UserError("valid_actions allows no action.")
        self._stack = self._pushed(observation)
        return int(best_allowed(self._q_values(self._stack), allowed)) + self._actor.spec.first_action

    def _pushed(self, observation: Any) -> Stack:
        return self._actor.pushed(self._stack, self._actor.spec.observation(observation))

    def _q_values(self, stack: Stack) -> np.ndarray:
        return self._actor.q_values(self._actor.states([stack]))[0]

    def _allowed(self, valid_actions: Any) -> np.ndarray:
        spec = self._actor.spec
        return np.ones(spec.num_actions, bool) if valid_actions is None else spec.action_mask(valid_actions)
