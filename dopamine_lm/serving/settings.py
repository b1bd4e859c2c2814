"""The settings of a server: the spaces of its clients' episodes, and its limits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.errors import UserError, located

_SPACES = ("Box", "Dict", "Discrete", "MultiBinary", "MultiDiscrete", "Text", "Tuple")


@configurable()
@dataclasses.dataclass
class Server:
    """The spaces and limits of `dopamine-lm serve`.

    Args:
        observation_space: such as {'type': 'Box', 'shape': (4,)}. Without the two spaces, they are the environment's.
        max_episodes: how many may be open at once.
        episode_timeout: the seconds without a request after which an episode is cut.
        max_text_length: the most characters of a text. Tokenizing a far longer one would keep all clients waiting.
    """

    observation_space: Mapping[str, Any] | None = None
    action_space: Mapping[str, Any] | None = None
    max_episodes: PositiveCount = 256
    episode_timeout: Positive = 600.0
    max_body_bytes: PositiveCount = 4_000_000
    max_text_length: PositiveCount = 32_768

    def declared_env(self) -> ExternalEnv | None:
        if self.observation_space is None and self.action_space is None:
            return None
        with located("Server.observation_space"):
            observation_space = space_of(self.observation_space)
        with located("Server.action_space"):
            return ExternalEnv(observation_space, space_of(self.action_space))


def space_of(written: Any) -> gymnasium.Space:
    """Takes a dict of a space's 'type' and the arguments of Gymnasium's class. A Box's bounds may be left out."""
    if not isinstance(written, Mapping) or str(written.get("type")) not in _SPACES:
        raise UserError(f"a space is a dict whose 'type' is one of {', '.join(_SPACES)}, and this is {written!r}")
    arguments = dict(written)
    kind = arguments.pop("type")
    try:
        if kind == "Box":
            dtype = np.dtype(arguments.get("dtype", "float32"))
            for end, widest in _widest_bounds(dtype).items():
                arguments[end] = np.array(arguments.get(end, widest), dtype)[()]
        elif kind == "Dict":
            arguments["spaces"] = {name: space_of(each) for name, each in dict(arguments["spaces"]).items()}
        elif kind == "Tuple":
            arguments["spaces"] = list(map(space_of, arguments["spaces"]))
        return getattr(spaces, kind)(**arguments)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AssertionError, OverflowError) as error:
        raise UserError(f"Gymnasium cannot make a {kind} of {written!r}: {error!r}") from None


def _widest_bounds(dtype: np.dtype) -> dict[str, float]:
    if dtype.kind == "b":
        return {"low": 0, "high": 1}
    if dtype.kind in "iu":
        return {"low": np.iinfo(dtype).min, "high": np.iinfo(dtype).max}
    return {"low": -np.inf, "high": np.inf}
