"""One step of an environment, after it has been checked and cast."""

import hashlib
import types
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dopamine_lm.envs.observations import Observation, as_bytes

Info = Mapping[str, object]


class TimeStep(NamedTuple):
    """What the agent sees after an action, or at an episode's start. A is the number of actions."""

    observation: Observation
    action_mask: np.ndarray | None = None  # [A] bool. None allows every action.
    valid_actions: tuple[str, ...] | None = None  # where actions are listed as text, in canonical order
    reward: float = 0.0
    terminal: bool = False  # nothing to bootstrap from: a true ending or a lost life, but not a time limit
    last: bool = False  # the lane must be reset
    info: Info = types.MappingProxyType({})
    raw_observation: Observation = None  # as the environment gave it

    def fingerprint(self) -> str:
        """Returns a short hash of the observation, the available actions and the reward."""
        content = as_bytes(self.observation)
        mask = b"" if self.action_mask is None else self.action_mask.tobytes()
        offer = b"" if self.valid_actions is None else ascii(self.valid_actions).encode()
        reward = repr(self.reward).encode()
        return hashlib.blake2b(content + mask + offer + reward, digest_size=8).hexdigest()

    @property
    def clipped_reward(self) -> float:
        """The reward, cut to [-1, 1]."""
        return max(-1.0, min(1.0, self.reward))
