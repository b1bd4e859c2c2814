"""Products of two-digit numbers, with a calculator. It needs neither TensorFlow nor PyTorch."""

import random

PAIRS = [(a, b) for a in range(10, 100) for b in range(10, 100)]
TRAINING = [(a, b) for a, b in PAIRS if (a + b) % 5]
EVALUATED = 128
LOGGED = 200


def multiply(a: int, b: int):
    """Multiplies.

    Args:
        a: A factor.
        b: A factor.
    """
    return int(a) * int(b)


def is_right(completions, answer, **kwargs):
    return [
        float(messages[-1]["role"] == "assistant" and messages[-1]["content"].strip() == wanted)
        for messages, wanted in zip(completions, answer, strict=True)
    ]


def unseen(split: str) -> list[tuple[int, int]]:
    """No pair of 'dev' or 'test' is in training, in either order."""
    remainder = {"dev": 5, "test": 0}[split]
    return random.Random(0).sample([(a, b) for a, b in PAIRS if (a + b) % 10 == remainder], EVALUATED)


def rows(pairs: list[tuple[int, int]]) -> list[dict]:
    return [{"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)} for a, b in pairs]


def logs(seed: int) -> list[dict]:
    """Every logged answer is right, and every fifth came from the calculator."""
    from transformers.utils import get_json_schema

    pairs = random.Random(seed).sample(TRAINING, LOGGED)
    records = []
    for index, ((a, b), row) in enumerate(zip(pairs, rows(pairs), strict=True)):
        messages = row["prompt"]
        if index % 5 == 0:
            call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "multiply", "content": row["answer"]})
        messages.append({"role": "assistant", "content": row["answer"]})
        records.append({"messages": messages, "tools": [get_json_schema(multiply)]})
    return records
