"""Q-learning on pixels and language. The names in `__all__` are the public Python surface."""

import importlib
from typing import TYPE_CHECKING, Any

from dopamine_lm.envs import games as _games

if TYPE_CHECKING:
    from dopamine_lm.api import evaluate, load_gin_configs, load_policy, train, tune
    from dopamine_lm.envs.factory import create_environment
    from dopamine_lm.errors import StopTraining
    from dopamine_lm.learning.losses import Loss
    from dopamine_lm.networks.q_network import Encoder, TextEncoder
    from dopamine_lm.replay.windows import Batch
    from dopamine_lm.results.sources import load_metrics
    from dopamine_lm.serving.client import PolicyClient
    from dopamine_lm.tasks.classifier_reward import ClassifierReward
    from dopamine_lm.training.dqn_agent import DQNAgent
    from dopamine_lm.training.runner import Runner, create_runner

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ClassifierReward",
    "DQNAgent",
    "Encoder",
    "Loss",
    "PolicyClient",
    "Runner",
    "StopTraining",
    "TextEncoder",
    "create_environment",
    "create_runner",
    "evaluate",
    "load_gin_configs",
    "load_metrics",
    "load_policy",
    "train",
    "tune",
]

# Imported on first use, because TensorFlow takes seconds to load.
_HOMES = {
    "Batch": "replay.windows",
    "ClassifierReward": "tasks.classifier_reward",
    "DQNAgent": "training.dqn_agent",
    "Encoder": "networks.q_network",
    "Loss": "learning.losses",
    "PolicyClient": "serving.client",
    "Runner": "training.runner",
    "StopTraining": "errors",
    "TextEncoder": "networks.q_network",
    "create_environment": "envs.factory",
    "create_runner": "training.runner",
    "evaluate": "api",
    "load_gin_configs": "api",
    "load_metrics": "results.sources",
    "load_policy": "api",
    "train": "api",
    "tune": "api",
}

_games.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith(("learning", "networks", "tasks", "training")):
        importlib.import_module(f"{__name__}.utils.backend").require_eager_tensorflow()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
