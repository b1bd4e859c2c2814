"""Teaches FLAN-T5 to write a sentence that has a given word and is about eight words long. Two rules are the reward.

python examples/short_answers.py RUN_FOLDER [BINDING ...]
"""

import re
import sys

import dopamine_lm as dlm

WORDS = "river winter garden train letter music window doctor island bread".split()  # noqa: SIM905
WORDS += "teacher morning forest market horse bridge candle village ocean ticket".split()  # noqa: SIM905
REQUESTS = ("Write a sentence about the {}.", "Say something about a {}.", "Tell a story about the {}.")


def has_the_word(prompts: list[str], completions: list[str], word: list[str]) -> list[bool]:
    return [wanted in re.findall(r"\w+", text.lower()) for wanted, text in zip(word, completions, strict=True)]


def distance_from_eight_words(prompts: list[str], completions: list[str]) -> list[int]:
    return [abs(len(text.split()) - 8) for text in completions]


if __name__ == "__main__":
    model = dlm.tune(
        sys.argv[1],
        model_name="google/flan-t5-small",
        prompts=[{"prompt": request.format(word), "word": word} for word in WORDS for request in REQUESTS],
        reward_fn=[(1.0, has_the_word), (-0.1, distance_from_eight_words)],
        gin_bindings=sys.argv[2:],
    )
    for beta in (0, None):
        print(f"beta {beta}:", model.generate(["Write a sentence about the mountain."] * 3, beta, seed=0))
