import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Most of a test's time is XLA's compiling, and tiny networks gain nothing from optimized code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")

import tiny_models
import toy_envs  # noqa: F401  (registers them)

from dopamine_lm.config import state


@pytest.fixture(autouse=True)
def empty_gin_config():
    with state.isolated():
        yield


@pytest.fixture(autouse=True)
def own_cache_of_games(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DOPAMINE_LM_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns the folder of a small random model of a family."""
    root = tmp_path_factory.mktemp("models")

    def folder_of(family):
        if not (root / family).exists():
            tiny_models.save(family, root / family)
        return str(root / family)

    return folder_of
