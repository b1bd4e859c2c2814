"""What PyTorch's current transformers, PEFT and TRL's templates make of chats and adapters. It needs no TensorFlow.

python tests/pytorch_chats.py templates FOLDER           # saves a tokenizer for each template, and its tokens
python tests/pytorch_chats.py read BASE ADAPTER ...      # PEFT's logits, into ADAPTER.json
python tests/pytorch_chats.py write BASE ADAPTER ...     # makes such adapters first
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

TEMPLATES = (
    *("smollm2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "deepseek_r1_distill"),
    *("llama3", "llama3_1", "llama3_2", "gemma3", "mistral_7b_v0_3", "phi3"),
)
WITH_TOOLS = ("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "llama3_1", "llama3_2")
ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "</s>")
TOKENS = [4, 9, 5, 7]
ADAPTERS = [
    {"r": 16, "lora_alpha": 4, "target_modules": "all-linear"},
    {"r": 2, "lora_alpha": 8, "use_rslora": True},  # on the family's usual layers alone
]


def add(a: int, b: list[str] | None = None) -> int:
    """Adds.

    Args:
        a: A number.
        b: Some words.
    """


def cases(tool):
    """Returns by name a record, whose last message is the reply."""
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": "Where to?"}
    reply = {"role": "assistant", "content": "up"}
    function = {"name": "add", "arguments": {"a": 1, "b": ["é"]}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    result = {"role": "tool", "name": "add", "content": "3"}
    return {
        "plain": {"messages": [system, user, reply, user, reply]},
        "reasoning": {"messages": [user, reply | {"reasoning_content": "why"}]},
        "no thinking": {"messages": [user, reply], "chat_template_kwargs": {"enable_thinking": False}},
        "call": {"messages": [system, user, calling], "tools": [tool]},
        "result": {"messages": [user, calling, result, reply], "tools": [tool]},
    }


def rendered(tokenizer, messages, record, **options):
    options |= record.get("chat_template_kwargs", {}) | {"date_string": "26 Jul 2024"}
    return tokenizer.apply_chat_template(messages, tools=record.get("tools"), **options)["input_ids"]


def save_templates(root):
    import tokenizers
    import transformers

    shipped = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    tool = transformers.utils.get_json_schema(add)
    for name in TEMPLATES:
        template = (shipped / f"{name}.jinja").read_text()
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {symbol: index for index, symbol in enumerate([*alphabet, "ĊĊ"])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))  # two line breaks are one token
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        special = re.findall(r"<[|\uff5c][^<>\s]+>|<\w+_of_turn>", template)
        backend.add_special_tokens(["<s>", *ENDS, *special])
        end = next((each for each in [*ENDS, *special[::-1]] if each in template and "e" in each.lower()), "</s>")
        end = next((each for each in special if "sentence" in each), end)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=end)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(root / name)
        expected = {"tool": tool}
        for case, record in cases(tool).items():
            if "tools" not in record or name in WITH_TOOLS:
                *prompt, _ = record["messages"]
                expected[case] = {
                    "prompt": rendered(tokenizer, prompt, record, add_generation_prompt=True),
                    "whole": rendered(tokenizer, record["messages"], record),
                }
        expected["prefill"] = rendered(tokenizer, cases(tool)["plain"]["messages"], {}, continue_final_message=True)
        (root / name / "expected.json").write_text(json.dumps(expected))


def read_adapter(base, adapter):
    import peft
    import torch
    import transformers

    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), adapter
    )
    found = {"logits": model.eval()(input_ids=torch.tensor([TOKENS])).logits[0, :, :999].tolist()}
    if (adapter / "chat_template.jinja").exists():
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(adapter)
        record = cases(transformers.utils.get_json_schema(add))["result"]
        found["chat"] = rendered(tokenizer, record["messages"][:-1], record, add_generation_prompt=True)
        found["temperature"] = transformers.GenerationConfig.from_pretrained(adapter).temperature
    adapter.with_suffix(".json").write_text(json.dumps(found))


def write_adapter(base, adapter, settings):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings)).save_pretrained(adapter)


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "templates":
        save_templates(Path(paths[0]))
        sys.exit()
    for number, (base, adapter) in enumerate(zip(paths[::2], map(Path, paths[1::2]), strict=True)):
        if command == "write":
            write_adapter(base, adapter, ADAPTERS[number % len(ADAPTERS)])
        read_adapter(base, adapter)
