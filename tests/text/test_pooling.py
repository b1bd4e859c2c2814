"""A text's features follow the model's sentence-transformers files. lm/ compares them with that package's."""

import json

import numpy as np
import pytest
import safetensors.numpy
from helpers import SHORT, train

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import find_model
from dopamine_lm.lm.pooling import Pooling

STATES = np.float32([[[1, 8], [3, -4], [99, 99]]])
MASK = np.array([[True, True, False]])


def with_modules(folder, pooling, *kinds):
    paths = {"Transformer": "", "Pooling": "1_Pooling", **{kind: f"2_{kind}" for kind in kinds}}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path in paths.values():
        (folder / path).mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def pooled(folder):
    return Pooling(find_model(str(folder), None, Use.ENCODE), is_own=True)(STATES, MASK).numpy()[0]


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode": ["lasttoken", "max"]}, [3, -4, 3, 8]),
        ({"pooling_mode": "weightedmean"}, [7 / 3, 0]),
        ({"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": False}, [8**0.5, 8**0.5]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, [1, 8, 2, 2]),
    ],
)
def test_each_mode_leaves_out_the_padding(edited_model, pooling, expected):
    assert pooled(with_modules(edited_model("bert"), pooling)) == pytest.approx(expected)


def test_a_dense_layer_and_a_norm_follow(edited_model):
    folder = with_modules(edited_model("bert"), {"pooling_mode": "cls"}, "Dense", "Normalize")
    (folder / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.modules.linear.Identity"}')
    with pytest.raises(UserError, match=r"needs a model\.safetensors"):
        pooled(folder)
    weights = {"linear.weight": np.float32([[3, 0], [1, 1]]), "linear.bias": np.float32([0, -5])}
    safetensors.numpy.save_file(weights, folder / "2_Dense/model.safetensors")
    assert pooled(folder) == pytest.approx([0.6, 0.8])


def test_what_we_cannot_compute_is_refused(edited_model):
    with pytest.raises(UserError, match="no pooling of its own"):
        pooled(edited_model("bert"))
    with pytest.raises(UserError, match="names no pooling that we know"):
        pooled(with_modules(edited_model("bert"), {"pooling_mode": "median"}))
    with pytest.raises(UserError, match=r"the module LSTM, which we lack.*pooling = 'mean'"):
        pooled(with_modules(edited_model("bert"), {"pooling_mode": "mean"}, "LSTM"))


@pytest.mark.full
def test_a_run_keeps_the_pooling_that_it_began_with(edited_model, tmp_path):
    folder = edited_model("bert")
    settings = SHORT | {"create_environment.name": "toy/NovelText-v0", "TransformerEncoder.model_name": str(folder)}
    settings |= {"Runner.num_iterations": 1}
    train(tmp_path / "mean", settings)
    before = dlm.load_policy(tmp_path / "mean").q_values("go north")
    with_modules(folder, {"pooling_mode": "cls"})
    assert (dlm.load_policy(tmp_path / "mean").q_values("go north") == before).all()
    train(tmp_path / "mean", settings | {"Runner.num_iterations": 2})
    for start in ("init_from", "fork_from"):
        train(tmp_path / start, settings | {f"Runner.{start}": str(tmp_path / "mean")})
        assert "pooling = 'mean'" in (tmp_path / start / "config.gin").read_text()

    train(tmp_path / "own", settings)
    assert "pooling = 'own'" in (tmp_path / "own/config.gin").read_text()
    with_modules(folder, {"pooling_mode": "max"})
    with pytest.raises(UserError, match="is not the one that"):
        dlm.load_policy(tmp_path / "own")
