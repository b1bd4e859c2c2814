"""One step of an environment, after it has been checked and cast."""

import hashlib
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.envs.observations import Observation, as_bytes
from dopamine_lm.envs.spec import EnvSpec


class TimeStep(NamedTuple):
    observation: Observation
    action_mask: np.ndarray | None = None  # None allows every action
    valid_actions: tuple[str, ...] | None = None  # where actions are text, in canonical order
    reward: float = 0.0
    terminal: bool = False  # nothing to bootstrap from: a true ending or a lost life, but not a time limit
    last: bool = False  # the lane must be reset
    info: Mapping[str, Any] = types.MappingProxyType({})
    raw_observation: Any = None  # as the environment gave it

    def allowed(self, spec: EnvSpec) -> np.ndarray:
        count = spec.num_actions if self.valid_actions is None else len(self.valid_actions)
        return np.ones(count, bool) if self.action_mask is None else self.action_mask

    def env_action(self, spec: EnvSpec, action: Any) -> Any:
        """Returns our action, which is written or counts from 0, as `env.step` takes it."""
        if spec.writes_actions:
            return str(action)
        return spec.env_action(action) if self.valid_actions is None else self.valid_actions[action]

    def fingerprint(self) -> str:
        """Returns a short hash of the observation, the available actions and the reward."""
        content = as_bytes(self.observation)
        mask = b"" if self.action_mask is None else self.action_mask.tobytes()
        offer = b"" if self.valid_actions is None else ascii(self.valid_actions).encode()
        return hashlib.blake2b(content + mask + offer + repr(self.reward).encode(), digest_size=8).hexdigest()

    @property
    def clipped_reward(self) -> float:
        return max(-1.0, min(1.0, self.reward))
