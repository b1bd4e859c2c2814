"""The episode memory of a recurrent network."""

import copy
from typing import Any

import numpy as np

from dopamine_lm.core.memory import Memory
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION
from dopamine_lm.replay.stores import Stack


class RecurrentState:
    """Holds the newest observation, with the action and the hidden state that came before it.

    The policy sets `hidden` as it acts. Logged episodes pass no policy, so their stored states stay zero.
    """

    def __init__(self, frames: Memory, units: int) -> None:
        self.hidden, self.stack, self.allowed = np.zeros(units, np.float32), frames.stack, frames.allowed
        self._frames, self._previous_action = frames, EPISODE_START

    def see(self, step: TimeStep) -> None:
        frames = copy.copy(self._frames)
        frames.see(step)
        self.allowed = frames.allowed
        self.stack = (
            {"observation": frames.stack[-1], "hidden": self.hidden, "previous_action": self._previous_action},
        )

    def took(self, action: int) -> None:
        self._previous_action = FIRST_ACTION + action

    def state(self) -> None:
        """Replay has the newest step, from which the policy makes the next hidden state."""

    def restore(self, stack: Stack, mask: np.ndarray, state: Any) -> None:
        self.stack, self.allowed = stack[-1:], mask
