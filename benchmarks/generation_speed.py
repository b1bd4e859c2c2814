"""Times greedy generation on SmolLM2, beside PyTorch's `generate`, for one prompt and for a batch.

python benchmarks/generation_speed.py PYTHON

PYTHON is that of an environment with torch and transformers. Ours runs with its LoRA adapters, and PyTorch without.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
BATCHES = (1, 32)
ROUNDS = 3
CHATS = [[{"role": "user", "content": f"Write a long story about {count} sailors."}] for count in range(10, 42)]


def ours(dtype: str):
    import dopamine_lm as dlm

    policy = {"float32": "float32", "bfloat16": "mixed_bfloat16"}[dtype]
    settings = ["Runner.num_iterations = 1", "Runner.training_steps = 32", "Runner.evaluation_episodes = 0"]
    settings += ["Runner.num_envs = 32", "DQNAgent.min_replay_history = 100", "Decoding.max_new_tokens = 1"]
    settings += [f"TransformerEncoder.dtype_policy = {policy!r}"]
    with tempfile.TemporaryDirectory() as run:
        model = dlm.tune(run, MODEL, CHATS, lambda _, texts: [0] * len(texts), settings, 0, "generation/lora.gin")
    return lambda chats: model.generate(chats, temperature=0, max_new_tokens=NEW_TOKENS)


def pytorch(dtype: str):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    def generate(chats: list) -> list[str]:
        read = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = model.generate(**read, max_new_tokens=NEW_TOKENS, do_sample=False)[:, read.input_ids.shape[1] :]
        return tokenizer.batch_decode(written, skip_special_tokens=True)

    return generate


def measure(side: str, dtype: str) -> None:
    generate = {"ours": ours, "pytorch": pytorch}[side](dtype)
    figures = []
    for size in BATCHES:
        texts = generate(CHATS[:size])  # the first call compiles
        seconds = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            generate(CHATS[:size])
            seconds.append(time.perf_counter() - began)
        figures.append((statistics.median(seconds), texts))
    print(json.dumps(figures))


def compare(their_python: str) -> None:
    for dtype in ("float32", "bfloat16"):
        outputs = [
            subprocess.run([python, __file__, side, dtype], stdout=subprocess.PIPE, check=True).stdout
            for python, side in ((sys.executable, "ours"), (their_python, "pytorch"))
        ]
        for size, (own, texts), (theirs, their_texts) in zip(BATCHES, *map(json.loads, outputs), strict=True):
            same = sum(text == other for text, other in zip(texts, their_texts, strict=True))
            print(
                f"{dtype}, {size} prompts: {own:.2f} s against {theirs:.2f} s, {theirs / own:.2f}x; {same} texts equal"
            )


if __name__ == "__main__":
    (measure if len(sys.argv) == 3 else compare)(*sys.argv[1:])
