"""Chats under real templates, adapters in PEFT, and an export in llama.cpp."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import tiny_models
from helpers import TESTS, train
from pytorch_chats import TEMPLATES, TOKENS, add, cases
from writing.test_lora import BRIEF, LORA, adapted_logits, tune

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chat_template import Chat
from dopamine_lm.lm.chats import as_reply, calls_of, read_conversation
from dopamine_lm.lm.model_files import CHAT_MODEL
from dopamine_lm.writing.tools.toolbox import Toolbox
from lm.test_decoder import opened, user

pytestmark = pytest.mark.full

(TOOL,) = Toolbox([add]).schemas


def pytorch(*arguments):
    python = os.environ.get("PYTORCH_PYTHON") or pytest.fail("Set PYTORCH_PYTHON, as .ci/full does.")
    subprocess.run([python, *arguments], check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})


def varied(prompts, completions):
    return list(range(len(completions)))


def require_same_chats(tokenizer, name, expected):
    def text_of(tokens):
        return tokenizer.detokenize(tokens, with_special=True)

    for case, record in cases(TOOL).items():
        *messages, reply = record["messages"]
        prompt = read_conversation("", messages, record)
        if name == "mistral_7b_v0_3" and prompt.tools:
            with pytest.raises(UserError, match="we read those of Qwen and Llama 3"):
                tokenizer.template.require_readable_calls()
            continue
        ours = tokenizer.whole(prompt).tolist()
        target = tokenizer.reply_tokens(prompt, reply)
        if case in expected:
            assert text_of(ours) == text_of(expected[case]["prompt"]) and ours == expected[case]["prompt"], case
            whole = text_of(expected[case]["whole"])
            if whole.startswith(text_of(ours)) and (case != "reasoning" or "why" in whole):
                assert whole.removeprefix(text_of(ours + target)) in ("", "\n", "\n<|end|>"), case
        assert target[-1] in tokenizer.end_tokens, case
        read = tokenizer.template.read_reply(prompt, tokenizer.detokenize(target)).message
        assert (read["content"].strip(), calls_of(read)) == (reply["content"], calls_of(reply)), case
        assert read.get("reasoning_content") == reply.get("reasoning_content"), case

    prefilled = read_conversation("", cases(TOOL)["plain"]["messages"], {})
    assert tokenizer.whole(prefilled).tolist() == expected["prefill"]
    twice = as_reply("") | {"tool_calls": cases(TOOL)["call"]["messages"][-1]["tool_calls"] * 2}
    if name != "mistral_7b_v0_3":  # Llama's templates refuse two calls in a reply
        shown = text_of(tokenizer.whole(read_conversation("", [*user("Go"), twice, *user("And?")], {"tools": [TOOL]})))
        assert shown.count('"é"') == 2


@pytest.mark.filterwarnings("ignore:A chat has 'enable_thinking'")
def test_real_templates_give_pytorchs_tokens_and_a_learned_reply_is_read_back(tmp_path, subtests):
    pytorch(TESTS / "pytorch_chats.py", "templates", tmp_path)
    for name in TEMPLATES:
        with subtests.test(name):
            folder = tmp_path / f"{name}_model"
            tiny_models.save_decoder("llama", folder, vocab_size=300, eos_token_id=None)
            shutil.copytree(tmp_path / name, folder, dirs_exist_ok=True)
            expected = json.loads((folder / "expected.json").read_text())
            assert expected["tool"] == TOOL
            tokenizer = opened(folder).tokenizer
            tokenizer.chat = Chat(separates_reasoning=True)
            require_same_chats(tokenizer, name, expected)


def test_peft_gives_our_logits_from_an_adapter_also_after_init_from(tiny_model, tmp_path, subtests):
    sources = {family: tiny_model(family) for family in ("llama", "qwen3", "gemma3_text", "bloom")}
    sources |= {"smollm2": CHAT_MODEL, "gpt2": "distilbert/distilgpt2"}
    models = {}
    for name, source in sources.items():
        settings = BRIEF | {"Decoding.temperature": 0.7, "Lora.blocks": 1}
        tune(tmp_path / f"first_{name}", source, settings, ["go north"], varied)
        settings |= {"Lora.blocks": 2, "Runner.init_from": str(tmp_path / f"first_{name}")}
        models[name] = tune(tmp_path / f"second_{name}", source, settings, ["go north"], varied)
        assert main(["export", f"--base_dir={tmp_path}/second_{name}", f"--output={tmp_path / name}", "--adapter"]) == 0
    pytorch(
        TESTS / "pytorch_chats.py", "read", *(each for name in sources for each in (sources[name], tmp_path / name))
    )
    for name, model in models.items():
        with subtests.test(name):
            theirs = json.loads((tmp_path / f"{name}.json").read_text())
            tuned, reference = (each[:, :999] for each in adapted_logits(model, TOKENS))
            assert np.array(theirs["logits"]) == pytest.approx(tuned, abs=1e-3) != reference
            if name != "gpt2":
                record = cases(TOOL)["result"]
                ours = model._sampler.task.model.tokenizer.whole(read_conversation("", record["messages"][:-1], record))
                assert (theirs["chat"], theirs["temperature"]) == (ours.tolist(), 0.7)


def test_a_run_starts_from_an_adapter_that_peft_made(tiny_model, tmp_path, subtests):
    sources = [tiny_model("llama"), tiny_model("qwen3"), "distilbert/distilgpt2", tiny_model("bloom")]
    pairs = [(source, tmp_path / str(number)) for number, source in enumerate(sources)]
    pytorch(TESTS / "pytorch_chats.py", "write", *(each for pair in pairs for each in pair))
    for source, adapter in pairs:
        with subtests.test(source):
            changes = {"Runner.init_from": str(adapter), "DQNAgent.min_replay_history": 99}
            model = tune(adapter.with_suffix(".run"), source, BRIEF | changes, ["go north"], varied)
            theirs = np.array(json.loads(adapter.with_suffix(".json").read_text())["logits"])
            for ours in adapted_logits(model, TOKENS):
                assert ours[:, :999] == pytest.approx(theirs, abs=2e-3)


def test_an_export_converts_and_runs_in_llama_cpp(tmp_path):
    source = os.environ.get("LLAMA_CPP_SOURCE")
    program = os.environ.get("LLAMA_COMPLETION") or pytest.skip(
        "llama.cpp is not installed. .ci/full needs micromamba."
    )
    record = cases(TOOL)["call"]
    system, question, _ = record["messages"]
    messages = [system, question, as_reply("Purple walrus.")]
    (tmp_path / "logs.jsonl").write_text(json.dumps({"messages": messages}))
    settings = {"Runner.dataset": str(tmp_path / "logs.jsonl"), "Runner.training_steps": 24, "DQNAgent.batch_size": 1}
    train(tmp_path / "run", BRIEF | settings, LORA)
    assert dlm.load_policy(tmp_path / "run").generate([question], temperature=0) == ["Purple walrus."]

    assert main(["export", f"--base_dir={tmp_path / 'run'}", f"--output={tmp_path / 'model'}"]) == 0
    pytorch(f"{source}/convert_hf_to_gguf.py", tmp_path / "model", "--outfile", tmp_path / "model.gguf")
    command = [program, "-m", tmp_path / "model.gguf", "--jinja", "-cnv", "--single-turn", "--temp", "0", "-n", "9"]
    result = subprocess.run([*command, "-p", question["content"]], capture_output=True, text=True, input="")
    assert "Purple walrus." in result.stdout and system["content"] in result.stdout, result.stdout + result.stderr
