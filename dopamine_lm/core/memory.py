"""An episode's memory, which turns its steps into the state that the policy acts on."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.stores import Stack


class Memory(Protocol):
    stack: Stack  # the state: encoded observations, oldest first. Replay stores the last one.
    allowed: np.ndarray  # a bool for each action of the newest step

    def see(self, step: TimeStep) -> None:
        """Takes in the next observation. It only rebinds attributes, so a shallow copy can look ahead."""

    def took(self, action: int) -> None: ...

    def state(self) -> Any:
        """Returns what a checkpoint needs beside the stack and the mask, which replay has."""

    def restore(self, stack: Stack, mask: np.ndarray, state: Any) -> None: ...


class FrameStack:
    """Holds an episode's last observations. `encode` is the frozen part of the encoder, which runs once for each."""

    def __init__(self, blanks: Stack, all_allowed: np.ndarray, encode: Callable[[Any], Any] | None) -> None:
        self.stack, self.allowed = blanks, all_allowed
        self._all_allowed, self._encode = all_allowed, encode

    def see(self, step: TimeStep) -> None:
        self.stack = (*self.stack[1:], self._encode(step.observation) if self._encode else step.observation)
        self.allowed = self._all_allowed if step.action_mask is None else step.action_mask

    def took(self, action: int) -> None:
        """A frame stack holds no actions."""

    def state(self) -> None:
        """Replay has the whole stack."""

    def restore(self, stack: Stack, mask: np.ndarray, state: None) -> None:
        self.stack, self.allowed = stack, mask
