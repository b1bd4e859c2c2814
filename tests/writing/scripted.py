"""Has the model write what a test says, and records what it has read."""

import numpy as np
from lm.test_chats import BYTES, PLAIN

from dopamine_lm.writing.lora.generator import LoraGenerator
from dopamine_lm.writing.reading import SUMMARY_PARTS, Reading

SMALL = {
    "TransformerEncoder.model_name": BYTES,
    "Chat.template": PLAIN,
    "DQNAgent.jit_compile": False,
    "DQNAgent.batch_size": 2,
    "Runner.num_envs": 2,
    "Runner.num_iterations": 1,
    "Runner.training_steps": 2,
    "Runner.evaluation_episodes": 0,
}


def scripted(monkeypatch, reply_to):
    """Returns the list that gets each prompt's text."""
    prompts = []

    def write(generator, batch, rngs, request):
        tokenizer = generator._lora.backbone.tokenizer
        for completion in batch:
            prompts.append(tokenizer.detokenize(completion.prompt.tolist(), with_special=True))
            for token in [*tokenizer.plain_tokens(reply_to(prompts[-1])), *tokenizer.end_tokens]:
                completion.tokens.append(token)
                ending = generator.endings.read(completion.tokens)
                completion.text, completion.has_ended, completion.stop = ending
                if completion.has_ended or len(completion.tokens) == request.max_new_tokens:
                    break
            states = np.zeros((len(completion.tokens) - 1, 16), np.float32)
            completion.reading = Reading(states, 0.0, np.zeros((SUMMARY_PARTS, 16), np.float32))

    monkeypatch.setattr(LoraGenerator, "write", write)
    return prompts


def turns_in(replay, tokenizer):
    """Returns each turn's prompt, reply and reward."""
    batch = replay.transitions(np.arange(len(replay)), 1, 1.0)
    turns = []
    for turn, reward in zip(batch.observations[:, 0], batch.rewards.tolist(), strict=True):
        parts = (turn.tokens[: turn.prompt_length], turn.tokens[turn.prompt_length :])
        turns.append((*(tokenizer.detokenize(part.tolist(), with_special=True) for part in parts), reward))
    return turns
