"""RL4LMs' dialogue task: teaches GPT-2 to reply as the people in DailyDialog (Li et al. 2017) do.

python examples/daily_dialog.py RUN_FOLDER DATA_FOLDER INTENT_MODEL [BINDING ...]

DATA_FOLDER has the data set's own files, unpacked: train/dialogues_train.txt with train/dialogues_act_train.txt, and
the same for validation. INTENT_MODEL is a classifier whose labels LABEL_0 to LABEL_3 mean inform, question, directive
and commissive. RL4LMs names rajkumarrrk/roberta-daily-dialog-intent-classifier. METEOR needs the package nltk.
"""

import sys
import types
from pathlib import Path

import numpy as np
from nltk.tokenize import wordpunct_tokenize
from nltk.translate.meteor_score import single_meteor_score

import dopamine_lm as dlm

CONTEXT_TURNS = 5
INTENTS = ("1", "2", "3", "4")
END = "<EOU>"
NO_SYNONYMS = types.SimpleNamespace(synsets=lambda word: [])  # WordNet would need a download


def read_split(folder: Path, split: str) -> list[dict]:
    """Returns a prompt for each utterance but a dialogue's first, with the real reply and its intent."""
    paths = [folder / split / f"dialogues_{kind}{split}.txt" for kind in ("", "act_")]
    dialogues, acts = ([line for line in path.read_text("utf-8-sig").split("\n") if line.strip()] for path in paths)
    if len(dialogues) != len(acts):
        sys.exit(f"{paths[0]} has {len(dialogues)} dialogues, and {paths[1]} has {len(acts)}.")
    rows = []
    for number, (dialogue, intents) in enumerate(zip(dialogues, map(str.split, acts), strict=True), start=1):
        turns = [turn.strip() for turn in dialogue.split("__eou__") if turn.strip()]
        if len(turns) != len(intents) or not set(intents) <= set(INTENTS):
            print(f"{paths[1]}: dialogue {number} lacks an intent for each turn, and is left out.", file=sys.stderr)
            continue
        for index in range(1, len(turns)):
            prompt = "".join(f"{turn} {END} " for turn in turns[max(0, index - CONTEXT_TURNS) : index]).rstrip()
            rows.append({"prompt": prompt, "reference": turns[index], "intent": INTENTS.index(intents[index])})
    return rows


def meteor(completions: list[str], reference: list[str]) -> list[float]:
    pairs = zip(map(wordpunct_tokenize, reference), map(wordpunct_tokenize, completions), strict=True)
    return [single_meteor_score(real, written, wordnet=NO_SYNONYMS) for real, written in pairs]


def intent_reward(model_name: str):
    """Gives 1 where the classifier finds the real reply's intent in the written one, after the turn before it."""
    classifier = dlm.ClassifierReward(model_name, "LABEL_0")

    def same_intent(prompts: list[str], completions: list[str], intent: list[int]) -> list[bool]:
        last_turns = [f"{prompt.split(END)[-2].strip()} {END}" for prompt in prompts]
        scores = np.array(classifier.of_each_label(last_turns, completions))
        if scores.shape[1] != len(INTENTS):
            raise ValueError(f"{model_name} has {scores.shape[1]} labels, and there are {len(INTENTS)} intents.")
        return (scores.argmax(axis=1) == intent).tolist()

    return same_intent


if __name__ == "__main__":
    run, data, intent_model, *bindings = sys.argv[1:]
    train, validation = (read_split(Path(data), split) for split in ("train", "validation"))
    settings = [
        "TransformerEncoder.model_name = 'openai-community/gpt2'",
        "TransformerEncoder.max_length = 148",  # 128 for the prompt
        "Decoding.max_new_tokens = 20",
        "Decoding.top_k = 20",
        rf"Decoding.stop_strings = ({END!r}, '\n')",
    ]
    model = dlm.tune(
        run,
        prompts=train,
        eval_prompts=validation,
        reward_fn=[(0.25, meteor), (0.75, intent_reward(intent_model))],
        gin_files=["generation/lora.gin"],
        gin_bindings=[*settings, *bindings],
    )
    for row, reply in zip(validation, model.generate(validation[:3], seed=0), strict=False):
        print(f"{row['prompt']}\n  written: {reply.strip()}\n  real: {row['reference']}")
