import atexit
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Most of a test's time is XLA's compiling, and tiny networks gain nothing from optimized code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")
if "TF_XLA_FLAGS" not in os.environ:  # pytest's workers, and the processes that tests start, inherit one cache
    compiled = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, compiled, ignore_errors=True)
    os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={compiled}"

import tiny_models
import toy_envs  # noqa: F401  (registers them)

from dopamine_lm.config import state


@pytest.fixture(autouse=True)
def seeded():
    """Keras's initializers draw from `random`. A test's outcome must not depend on the tests before it."""
    random.seed(0)
    np.random.seed(0)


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


@pytest.fixture
def edited_model(tiny_model, tmp_path):
    """Returns a copy of a tiny model, with these entries in one of its JSON files."""

    def copy_of(family, file="config.json", **changes):
        folder = shutil.copytree(tiny_model(family), Path(tempfile.mkdtemp(dir=tmp_path), "model"))
        tiny_models.edit_json(folder, file, **changes)
        return folder

    return copy_of


@pytest.fixture
def ray_on_loopback(monkeypatch, tmp_path_factory):
    """Every test that starts Ray needs this, so that Ray contacts nothing but itself."""
    # Ray keeps its token there, and a process remembers the first one that it saw.
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    # Even with no dashboard, that server would ask the clouds' metadata addresses where it runs.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
