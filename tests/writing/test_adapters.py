"""PEFT folders. lm/test_chats_against_peers.py checks them against PEFT itself."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from helpers import bindings
from tiny_models import edit_json

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import find_model
from dopamine_lm.lm.peft import write_adapters
from writing.scripted import SMALL, scripted

MODEL = "random:16x6"
ADAPTERS = {"0/q.a": np.full((16, 12), 0.5, np.float32), "0/q.b": np.full((12, 16), 0.25, np.float32)}


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    scripted(monkeypatch, lambda prompt: "a")
    folder = tmp_path / "adapter"
    folder.mkdir()
    write_adapters(find_model(MODEL, None, Use.ADAPT), ADAPTERS, folder)
    return folder


def started(adapter, changes=None):
    settings = SMALL | {"TransformerEncoder.model_name": MODEL, "DQNAgent.min_replay_history": 99}
    settings |= {"Runner.init_from": str(adapter)} | (changes or {})
    model = dlm.tune(
        adapter.with_name("run"), None, ["go"], lambda p, c: [0] * len(c), bindings(settings), 0, "generation/lora.gin"
    )
    return model._sampler.task.network.encoder


def test_a_run_takes_the_rank_blocks_and_scale_of_a_peft_folder_and_outlives_it(adapter, tmp_path):
    edit_json(adapter, "adapter_config.json", lora_alpha=12)
    lora = started(adapter)
    assert lora.num_blocks == 6
    for own in (lora.adapters, lora.reference):
        assert (own["0/q.a"] @ own["0/q.b"]).numpy() == pytest.approx(np.full((16, 16), 12 * 0.5 * 0.25 / 2))
    shutil.rmtree(adapter)
    started(adapter, {"Runner.num_iterations": 2})
    assert main(["export", f"--base_dir={tmp_path / 'run'}", f"--output={adapter}", "--adapter"]) == 0
    exported = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    assert (exported["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"] == 0.125).all()


def test_a_folder_that_does_not_fit_is_named(adapter):
    with pytest.raises(UserError, match=r"no less of Lora\.rank"):
        started(adapter, {"Lora.rank": 4})
    with pytest.raises(UserError, match=r"is a PEFT folder.*'random:16x6'.*Runner\.init_from"):
        find_model(str(adapter), None, Use.ADAPT)
    edit_json(adapter, "adapter_config.json", use_dora=True)
    with pytest.raises(UserError, match="use_dora = True, and we read plain LoRA"):
        started(adapter)
    edit_json(adapter, "adapter_config.json", use_dora=False, base_model_name_or_path="other")
    with pytest.warns(RunWarning, match="adapts 'other', and"):
        started(adapter)
    shutil.rmtree(adapter.with_name("run"))
    safetensors.numpy.save_file({"base_model.model.lm_head.weight": np.eye(2)}, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"it has base_model\.model\.lm_head\.weight"):
        started(adapter)
