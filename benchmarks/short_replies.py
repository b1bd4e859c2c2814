"""Tunes a chat model with generation/lora.gin as it is shipped, on minus the length of a reply in characters.

python benchmarks/short_replies.py RUN_FOLDER [SEED]

It prints each evaluation, and replies to held-out questions before and after.
"""

import json
import sys
from pathlib import Path

import dopamine_lm as dlm

THINGS = Path(__file__).parents[1] / "dopamine_lm/envs/games/twenty_questions.csv"
QUESTIONS = ("What colour is a {}?", "Where can I find a {}?", "Is a {} heavy?", "What is a {} good for?")


def shortness(completions, **kwargs) -> list[int]:
    return [-len(completion[0]["content"]) for completion in completions]


def main(folder: str, seed: str = "0") -> None:
    things = [line.split(",")[0] for line in THINGS.read_text().splitlines()[1:]]
    prompts = [[{"role": "user", "content": question.format(thing)}] for thing in things for question in QUESTIONS]
    dlm.tune(folder, None, prompts, shortness, seed=int(seed), gin_files="generation/lora.gin")
    print(dlm.load_metrics(folder)[["steps", "untuned_return", "eval_return", "eval_kl", "eval_perplexity"]])
    samples = [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]
    for step in (0, samples[-1]["step"]):
        evaluated = [sample for sample in samples if sample["phase"] == "eval" and sample["step"] == step]
        empty = sum(not sample["completion"].strip() for sample in evaluated)
        print(f"After {step} completions, {empty} of {len(evaluated)} replies are empty:")
        for sample in evaluated[:12]:
            print(f"  {sample['prompt'][0]['content']} -> {sample['completion']!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
