import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tiny_models
import toy_envs  # noqa: F401  (registers them)

from dopamine_lm.config import state


@pytest.fixture(autouse=True)
def empty_gin_config():
    with state.isolated():
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns the folder of a small random model of a family."""
    root = tmp_path_factory.mktemp("models")

    def folder_of(family):
        if not (root / family).exists():
            tiny_models.save(family, root / family)
        return str(root / family)

    return folder_of
