"""An image's and a text's features are those of PyTorch's transformers and of sentence-transformers."""

import json
import os
import subprocess

import numpy as np
import pytest
from helpers import TESTS
from pytorch_features import POOLED, TEXTS, VISION, images

from dopamine_lm.errors import UserError
from dopamine_lm.text.transformer import TransformerEncoder

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    python = os.environ.get("PYTORCH_PYTHON") or pytest.fail("Set PYTORCH_PYTHON, as .ci/full does.")
    root = tmp_path_factory.mktemp("pytorch")
    subprocess.run([python, TESTS / "pytorch_features.py", root], check=True)
    return root


def error(found, expected):
    return np.linalg.norm(np.ravel(found) - np.ravel(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("number", range(len(VISION)))
def test_an_images_features(saved, number):
    name, change, _ = VISION[number]
    folder = saved / f"vision_{number}"
    if refused := change.keys() & {"downsample_in_bottleneck", "qkv_bias"}:
        with pytest.raises(UserError, match=f"has {refused.pop()} = "):
            TransformerEncoder(folder)
        return
    backbone = TransformerEncoder(name if "/" in name else folder).backbone
    for image, expected in zip(images(), json.loads(folder.with_suffix(".json").read_text()), strict=True):
        batch = np.atleast_3d(image)[None]
        # Pillow computes in fixed point, so a rare pixel rounds to the next byte.
        assert error(backbone._preprocess(batch), expected["pixels"]) < 2e-3
        assert error(backbone.features(batch), expected["features"]) < 5e-3


@pytest.mark.parametrize("number", range(len(POOLED)))
def test_a_texts_features(saved, number):
    name, _ = POOLED[number]
    folder = saved / f"pooled_{number}"
    found = [features for features, _ in TransformerEncoder(name if "/" in name else folder).prepare_all(TEXTS)]
    assert error(found, json.loads(folder.with_suffix(".json").read_text())) < 1e-4
