"""Q-learning on pixels and language. The names in `__all__` are the public Python surface."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dopamine_lm.api import evaluate as evaluate
    from dopamine_lm.api import load_gin_configs as load_gin_configs
    from dopamine_lm.api import load_policy as load_policy
    from dopamine_lm.api import train as train
    from dopamine_lm.api import tune as tune
    from dopamine_lm.core.agent import DQNAgent as DQNAgent
    from dopamine_lm.core.runner import Runner as Runner
    from dopamine_lm.core.runner import create_runner as create_runner
    from dopamine_lm.envs.factory import create_environment as create_environment
    from dopamine_lm.errors import StopTraining as StopTraining
    from dopamine_lm.learning.losses import Loss as Loss
    from dopamine_lm.networks.q_network import Encoder as Encoder
    from dopamine_lm.networks.q_network import TextEncoder as TextEncoder
    from dopamine_lm.replay.batches import Batch as Batch
    from dopamine_lm.results.sources import load_metrics as load_metrics
    from dopamine_lm.serving.client import PolicyClient as PolicyClient
    from dopamine_lm.writing.rewards.classifier import ClassifierReward as ClassifierReward

__version__ = "0.3.0"

# Imported on first use, because TensorFlow takes seconds to load.
_HOMES = {
    "Batch": "replay.batches",
    "ClassifierReward": "writing.rewards.classifier",
    "DQNAgent": "core.agent",
    "Encoder": "networks.q_network",
    "Loss": "learning.losses",
    "PolicyClient": "serving.client",
    "Runner": "core.runner",
    "StopTraining": "errors",
    "TextEncoder": "networks.q_network",
    "create_environment": "envs.factory",
    "create_runner": "core.runner",
    "evaluate": "api",
    "load_gin_configs": "api",
    "load_metrics": "results.sources",
    "load_policy": "api",
    "train": "api",
    "tune": "api",
}
__all__ = list(_HOMES)

if importlib.util.find_spec(f"{__name__}.games"):
    importlib.import_module(f"{__name__}.games").register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith(("learning", "networks", "core", "writing")):
        importlib.import_module(f"{__name__}.utils.backend").require_eager_tensorflow()
    if _HOMES[name].startswith(("core", "writing")):
        importlib.import_module(f"{__name__}.plugins").load_plugins()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
