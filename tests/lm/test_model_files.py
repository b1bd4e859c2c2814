"""What a model's JSON files say takes effect, or is refused by name. lm/test_against_pytorch.py has the numbers."""

import tracemalloc

import gin
import numpy as np
import pytest
import safetensors.numpy
from tiny_models import PIECES, WORDS, edit_json, edit_weights, save_sentencepiece_tokenizer

from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm.backbone import open_backbone
from dopamine_lm.lm.chats import as_conversation
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.export import Usage, export_merged
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.model_files import find_model
from dopamine_lm.text.transformer import TransformerEncoder

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

GO, RED, BLUE, DOOR = map(WORDS.index, ("go", "red", "blue", "door"))


def backbone(folder, use=Use.GENERATE):
    return open_backbone(find_model(str(folder), None, use), None, "float32")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "tie_word_embeddings", False),
        ("gpt2", "activation_function", "gelu_pytorch_tanh"),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "pruned_heads", {"0": [1]}),
        ("bert", "quantization_config", {"load_in_8bit": True}),
    ],
)
def test_an_entry_that_we_cannot_compute_is_refused(edited_model, family, key, value):
    with pytest.raises(UserError, match=key):
        backbone(edited_model(family, **{key: value}), Use.GENERATE if family == "gpt2" else Use.ENCODE)


@pytest.mark.parametrize("settings", [{"extra_special_tokens": ["[START]"]}, {"tokenizer_class": "TokenizersBackend"}])
def test_a_tokenizer_that_transformers_5_saved_loads(edited_model, settings):
    assert backbone(edited_model("gpt2", "tokenizer_config.json", **settings)).tokenizer.plain_tokens("go red") == [
        GO,
        RED,
    ]


def test_t5_scales_its_outputs_only_if_its_config_says_so(edited_model):
    states = np.ones((1, 16), np.float32)
    scaled, plain = (
        decoder_of(backbone(edited_model("t5-generator", scale_decoder_outputs=scales))).logits(states).numpy()
        for scales in (True, False)
    )
    assert plain == pytest.approx(scaled * 16**0.5, rel=1e-4)


@pytest.mark.parametrize(
    ("file", "entry"),
    [
        ("config.json", {"eos_token_id": [BLUE, RED]}),
        ("generation_config.json", {"eos_token_id": RED}),
        ("generation_config.json", {"eos_token_id": [BLUE, RED]}),
        ("tokenizer_config.json", {"eos_token": "red"}),
    ],
)
def test_an_end_token_ends_a_completion_wherever_it_is_named(edited_model, file, entry):
    endings = Endings(backbone(edited_model("gpt2", file, **entry)).tokenizer, ())
    assert [endings.read([GO, last]) for last in (RED, DOOR)] == [("go", True, ""), ("go door", False, "")]


def test_a_special_token_is_a_stop_string_like_any_other(edited_model):
    folder = edited_model("gpt2")
    edit_json(folder, "tokenizer_config.json", additional_special_tokens=["[START]"])
    endings = Endings(backbone(folder).tokenizer, ["[START]"])
    assert endings.read([GO, WORDS.index("[START]")]) == ("go", True, "") and endings.read([GO]) == ("go", False, "")
    assert endings.closing_tokens() == [WORDS.index("[START]")]


def test_text_that_the_model_cannot_spell_is_reported(tiny_model):
    model = LanguageModel(TransformerEncoder(tiny_model("gpt2"), use=Use.GENERATE).backbone, 2)
    model.tokenize("go north")
    with pytest.warns(RunWarning, match="lacks some of the prompt 'go {'"):
        model.tokenize("go {")
    with pytest.warns(RunWarning, match="stop_strings holds '}'"):
        Endings(model.tokenizer, ["}"])


def test_a_tied_output_layer_that_is_stored_twice_is_loaded_and_exported_once(edited_model, tmp_path):
    folder = edited_model("qwen3", tie_word_embeddings=True)
    assert "output" in backbone(folder).model.weights  # it differs from the embeddings, so PyTorch would use it
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].copy()})
    assert "output" not in backbone(folder).model.weights
    export_merged(find_model(str(folder), None, Use.ADAPT), {}, Usage(None, {}), tmp_path / "exported")
    stored, exported = (
        safetensors.numpy.load_file(each / "model.safetensors") for each in (folder, tmp_path / "exported")
    )
    del stored["lm_head.weight"]
    np.testing.assert_equal(exported, stored)


def test_an_export_holds_one_tensor_at_a_time(tmp_path):
    files = find_model("random:128x16", None, Use.ADAPT)
    tracemalloc.start()
    export_merged(files, {}, Usage(None, {}), tmp_path / "exported")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "exported/model.safetensors").stat().st_size / 4


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {"legacy": False}, "<s> a ▁ b </s> ▁ a"),
        ("llama", {}, "<s> a ▁ b </s> ▁ a"),
        ("llama", {"legacy": True}, "<s> ▁ a ▁ b </s> ▁ a"),
        ("mistral", {"legacy": False}, "<s> ▁ a ▁ b </s> ▁ ▁ a"),
    ],
)
def test_llamas_tokenizer_puts_spaces_where_transformers_5_does(edited_model, family, settings, expected):
    folder = edited_model(family)
    save_sentencepiece_tokenizer(folder, settings)
    tokenizer = backbone(folder).tokenizer

    def pieces(text):
        return " ".join(PIECES[token] for token in tokenizer.whole(as_conversation(text)))

    assert pieces("a b") == expected
    assert pieces("a b<s>") == expected.replace("b", "b < s >")


def test_llamas_tokenizer_can_be_read_as_it_was_saved(edited_model):
    folder = edited_model("llama")
    save_sentencepiece_tokenizer(folder, {"legacy": False})
    gin.bind_parameter("LlamaTokenizer.as_saved", True)
    tokens = backbone(folder).tokenizer.whole(as_conversation("b"))
    assert " ".join(PIECES[token] for token in tokens) == "<s> ▁ b </s> ▁ ▁ a"
