"""What both sides of benchmarks/against_grpo.py share: the model, the adapters, the prompts and the rewards."""

import json
import random
import re
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
BLOCKS = 4
NEW_TOKENS = 16
BATCH = 32
EVALUATED = 128


def chat(question: str) -> list[dict]:
    return [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": question}]


def sums() -> list[list[dict]]:
    """a + b and b + a are one group, so that neither is evaluated after the other was trained on."""
    pairs = [sorted({(a, b), (b, a)}) for a in range(1, 31) for b in range(1, a + 1)]
    return [[{"prompt": chat(f"What is {a} + {b}?"), "answer": str(a + b)} for a, b in pair] for pair in pairs]


def is_the_sum(completions, answer, **kwargs) -> list[float]:
    """1 if the last number written is the sum."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


def questions() -> list[list[dict]]:
    """The questions about one thing are a group."""
    table = (Path(__file__).parents[2] / "dopamine_lm/games/twenty_questions.csv").read_text()
    things = [line.split(",")[0] for line in table.splitlines()[1:]]
    aspects = ("colour", "size", "shape", "sound", "smell", "purpose", "home", "opposite")
    question = 'Name the {} of "{}". Reply as JSON: {{"answer": "..."}}'
    return [[{"prompt": chat(question.format(aspect, thing))} for aspect in aspects] for thing in things]


def is_json(completions, **kwargs) -> list[float]:
    """1 for nothing but {"answer": "a word"}. Short of that, a quarter each for a brace, the key, and a brace first."""

    def score(text: str) -> float:
        try:
            ((key, word),) = json.loads(text).items()
            if key == "answer" and word.isalpha():
                return 1.0
        except (ValueError, AttributeError):
            pass
        return (("{" in text) + ('"answer":' in text) + text.startswith("{")) / 4

    return [score(completion[0]["content"]) for completion in completions]


TASKS = {"sums": (sums, is_the_sum), "json": (questions, is_json)}


def prompts(task: str, split: str) -> tuple[list[dict], list[dict]]:
    """Returns the training prompts, and EVALUATED prompts of the split 'dev' or 'test', which are 15% each."""
    groups = TASKS[task][0]()
    random.Random(0).shuffle(groups)
    size = int(0.15 * len(groups))
    held_out = [row for group in (groups[:size] if split == "dev" else groups[size : 2 * size]) for row in group]
    return [row for group in groups[2 * size :] for row in group], (held_out * EVALUATED)[:EVALUATED]
