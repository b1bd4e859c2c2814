"""A folder that PyTorch's current transformers saved gives its numbers here, or is refused by the entry's name."""

import json
import os
import subprocess

import numpy as np
import pytest
import tensorflow as tf
import tiny_models
from helpers import TESTS, stepped_logits
from pytorch_reference import CASES, CHAT, DECODED, REAL_TEXTS, SIZES, TINY_TEXTS
from writing.test_lora import BRIEF, adapted_logits, tune

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import UserError
from dopamine_lm.lm.backbone import open_backbone
from dopamine_lm.lm.causal_backbone import CausalBackbone
from dopamine_lm.lm.chats import Conversation
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import find_model

pytestmark = pytest.mark.full

REFUSED = {
    ("roberta", "pad_token_id"): "pad_token_id = 0",
    ("bert", "position_embedding_type"): "position_embedding_type = 'relative_key'",
    ("electra", "position_embedding_type"): "position_embedding_type = 'relative_key'",
    ("deberta", "talking_head"): "talking_head = True",
    ("gpt2", "scale_attn_weights"): "scale_attn_weights = False",
    ("gpt2", "scale_attn_by_inverse_layer_idx"): "scale_attn_by_inverse_layer_idx = True",
    ("gpt2", "tie_word_embeddings"): "lm_head of its own",
    ("gpt2", "OWN_HEAD"): "lm_head of its own",
    ("llama", "{'rope_type': 'yarn', 'factor': 4.0}"): "rotary positions .*yarn",
    ("gemma3_text", "use_bidirectional_attention"): "use_bidirectional_attention = True",
    ("bloom", "apply_residual_connection_post_layernorm"): "post_layernorm = True",
    ("bert", "gelu_pytorch_tanh"): "hidden_act = 'gelu_pytorch_tanh'",
}


def require_same(name, use, change, folder):
    expected = json.loads((folder / "expected.json").read_text())
    texts = TINY_TEXTS if name in SIZES else REAL_TEXTS
    if use == "classify":
        logits = np.array(expected["logits"])
        score = logits[0] if len(logits) == 1 else tf.nn.softmax(logits).numpy()[0]
        by_problem = {"regression": logits[0], "multi_label_classification": 1 / (1 + np.exp(-logits[0]))}
        reward = dlm.ClassifierReward(folder, "LABEL_0", as_pair=True if name in SIZES else None)
        assert reward(texts[:1], texts[1:]) == pytest.approx([by_problem.get(change.get("problem_type"), score)], 1e-3)
        return
    backbone = open_backbone(find_model(str(folder), None, Use[use.upper()]), None, "float32")
    tokens = backbone.tokenizer.tokenize(texts[1] if name in SIZES else "".join(texts))[0]
    assert tokens.tolist() == expected["tokens"]
    if use == "encode":
        padded = np.pad(tokens, (0, 3))[None]
        outputs = backbone.hidden_states(padded, tf.sequence_mask([len(tokens)], padded.size))[0, : len(tokens)]
    else:
        decoder = decoder_of(backbone)
        outputs = decoder.logits(decoder.read(tf.constant(tokens[None]), tf.constant([DECODED]))[0])[:, :999]
    is_own = isinstance(backbone, CausalBackbone)
    assert outputs.numpy() == pytest.approx(np.array(expected["outputs"]), abs=1e-3 if is_own else 2e-3)
    if is_own and use != "encode":
        stepped = stepped_logits(decoder, [tokens, tokens[:2]], DECODED)[0, :, :999]
        assert stepped == pytest.approx(np.array(expected["outputs"]), abs=1e-3)
    if expected["chat"]:
        assert backbone.tokenizer.tokenize(Conversation(CHAT))[0].tolist() == expected["chat"]


def test_each_folder_gives_pytorchs_numbers_or_is_refused(tmp_path, subtests):
    python = os.environ.get("PYTORCH_PYTHON") or pytest.fail("Set PYTORCH_PYTHON, as .ci/full does.")
    subprocess.run([python, TESTS / "pytorch_reference.py", tmp_path], check=True)
    for number, (name, use, change) in enumerate(CASES):
        messages = [REFUSED[name, each] for each in (*change, *map(str, change.values())) if (name, each) in REFUSED]
        messages = [message for message in messages if not (use == "adapt" and "lm_head" in message)]
        messages += ["is_decoder = True"] * ((name, use, change) == ("t5", "encode", {"is_decoder": True}))
        with subtests.test(f"{name}, {use}, {change}"):
            if messages:
                with pytest.raises(UserError, match=messages[0]):
                    require_same(name, use, change, tmp_path / str(number))
            else:
                require_same(name, use, change, tmp_path / str(number))


def test_pytorch_reads_an_exported_folder_and_gives_the_tuned_models_logits(tmp_path, tiny_model, subtests):
    python = os.environ.get("PYTORCH_PYTHON") or pytest.fail("Set PYTORCH_PYTHON, as .ci/full does.")
    sources = {family: tiny_model(family) for family in (*tiny_models.DECODERS, "gpt2")}
    sources |= {name: name for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")}
    arguments = []
    expected = []
    for number, (name, source) in enumerate(sources.items()):
        run = tmp_path / f"run_{number}"
        output = tmp_path / str(number)
        model = tune(run, source, BRIEF, ["go north"], lambda prompts, completions: list(map(len, completions)))
        assert main(["export", f"--base_dir={run}", f"--output={output}"]) == 0
        tokens = model._sampler.task.model.tokenize(TINY_TEXTS[1] if name in SIZES else "".join(REAL_TEXTS))[0].tolist()
        tuned, untuned = (each[-1 - len(DECODED) :, :999] for each in adapted_logits(model, tokens + DECODED))
        assert np.abs(tuned - untuned).max() > 0.05
        arguments = [*arguments, name, output]
        expected = [*expected, (name, output, tuned)]
    subprocess.run([python, TESTS / "pytorch_reference.py", "--read", *arguments], check=True)
    for name, output, tuned in expected:
        with subtests.test(name):
            theirs = json.loads(output.with_suffix(".json").read_text())
            assert np.array(theirs["outputs"]) == pytest.approx(tuned, abs=1e-3)
            assert bool(theirs["chat"]) == ("gpt2" not in name)
