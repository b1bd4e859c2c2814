"""Teaches distilgpt2 to reply on the topic, and to keep the talk going with a question.

python examples/dialogue_replies.py RUN_FOLDER [BINDING ...]

The contexts in dialogues.jsonl are model-written.
"""

import sys
from pathlib import Path

import dopamine_lm as dlm


def asks_a_question(prompts: list[str], completions: list[str]) -> list[bool]:
    return ["?" in reply and len(reply.split()) >= 4 for reply in completions]


def keeps_to_the_topic(prompts: list[str], completions: list[str], topic: list[str]) -> list[bool]:
    return [word in reply.lower() for word, reply in zip(topic, completions, strict=True)]


if __name__ == "__main__":
    model = dlm.tune(
        sys.argv[1],
        model_name="distilbert/distilgpt2",
        prompts=Path(__file__).with_name("dialogues.jsonl"),
        reward_fn=[(0.6, asks_a_question), (0.4, keeps_to_the_topic)],
        gin_bindings=["Generation.prompt_column = 'context'", r"Decoding.stop_strings = ('\n',)", *sys.argv[2:]],
    )
    for beta in (0, None):
        print(f"beta {beta}:", model.generate(["A: Hello!\nB: Hi.\nA: I bought a piano today.\nB:"] * 3, beta, seed=0))
