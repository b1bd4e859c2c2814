"""Sampling with Lora does each piece of work once, and gives what a whole pass does."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import bindings, slow

import dopamine_lm as dlm
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.lm.chats import Conversation
from dopamine_lm.lm.prefix_cache import CHUNK_LENGTH, Cuts
from dopamine_lm.writing import generator
from dopamine_lm.writing.lora.store import Turn, TurnStore
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import PROMPTS
from writing.test_lora import adapted_logits

OPENING = "Every prompt begins alike. " * 6
ALIKE = [OPENING + own for own in ("One.", "Two, two.", "Three.")]


def tuned_agent(changes):
    settings = {"TransformerEncoder.model_name": "random:16x2", "Lora.blocks": 1, "DQNAgent.jit_compile": False}
    dlm.load_gin_configs("generation/lora.gin", bindings(settings | changes))
    agent = dlm.DQNAgent(PROMPTS)
    rng = np.random.default_rng(0)
    for variable in agent.task.network.encoder.adapters.values():
        variable.assign(rng.normal(0, 0.3, variable.shape))
    return agent


@pytest.mark.full
def test_a_shared_opening_is_read_once_and_learning_reads_nothing_again(monkeypatch):
    agent = tuned_agent({"Decoding.max_new_tokens": 4})
    agent.start_online()
    frozen = agent.task.network.encoder.frozen
    read_chunk = frozen._read_chunk
    read = []
    monkeypatch.setattr(frozen, "_read_chunk", lambda tokens, *rest: read.extend(tokens) or read_chunk(tokens, *rest))
    for completion in PromptSampler(agent.task, 4).complete(ALIKE, 0, for_replay=True):
        agent.observe(0, completion, TimeStep("", reward=1.0, terminal=True, last=True))
    agent.learn()
    assert agent.learner.updates == 1
    assert len(OPENING) > 2.5 * CHUNK_LENGTH and len(read) == sum(map(len, ALIKE)) - 2 * (2 * CHUNK_LENGTH)


@pytest.mark.parametrize("is_sampled", [True, slow(False)])
def test_turns_that_share_an_opening_get_the_probabilities_of_a_whole_pass(is_sampled):
    task = tuned_agent({"Decoding.max_new_tokens": 4}).task
    completions = PromptSampler(task, 4).complete(ALIKE, 0, for_replay=True)
    turns = [Turn.of(each.prompt, each.tokens, each.reading if is_sampled else None) for each in completions]
    encoded = task.network.frozen_stage(TurnStore().batch([[turn] for turn in turns]))
    assert encoded.opening.shape[1] == 2 * CHUNK_LENGTH
    scores = task.network(tf.nest.map_structure(tf.constant, encoded)).features
    for row, (turn, completion) in enumerate(zip(turns, completions, strict=True)):
        logits = adapted_logits(task, turn.tokens.tolist())
        log_pi, log_p = (tf.nn.log_softmax(each[turn.prompt_length - 1 : -1]).numpy() for each in logits)
        taken = range(len(log_p)), completion.tokens
        assert float(scores.log_policy[row]) == pytest.approx(log_pi[taken].sum(), abs=1e-4)
        assert completion.reading.surprise == pytest.approx(-log_pi[taken].sum(), abs=1e-4)
        assert encoded.log_reference[row] == pytest.approx(log_p[taken].sum(), abs=1e-4)
        assert completion.kl == pytest.approx((np.exp(log_pi) * (log_pi - log_p)).sum(), rel=1e-3)
        assert encoded.summary[row] == pytest.approx(completion.reading.summary, abs=1e-4)


@pytest.mark.full
def test_rows_that_have_ended_leave_the_batch_and_change_no_text(monkeypatch):
    task = tuned_agent({"Decoding.max_new_tokens": 160, "Decoding.stop_strings": list("abcd")}).task
    sampler = PromptSampler(task, 8)
    prompts = [f"{OPENING}{index}" for index in range(8)]
    only_rows = generator._only_rows
    counts = []
    monkeypatch.setattr(generator, "_only_rows", lambda carry, rows: counts.append(len(rows)) or only_rows(carry, rows))
    monkeypatch.setattr(generator, "_NARROWS_AFTER", 1)
    narrowed = sampler.complete(prompts, 0)
    monkeypatch.setattr(generator, "_NARROWS_AFTER", 999)
    whole = sampler.complete(prompts, 0)
    assert counts and counts == sorted(set(counts), reverse=True) and counts[0] < 8
    assert [each.tokens for each in narrowed] == [each.tokens for each in whole]
    assert [each.kl for each in narrowed] == pytest.approx([each.kl for each in whole], rel=1e-3)


def test_a_chat_is_cut_after_its_first_message_and_before_each_reply(tiny_model):
    tokenizer = tuned_agent({"TransformerEncoder.model_name": tiny_model("llama")}).task.model.tokenizer
    roles = ["user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": "red door"} for role in roles]
    first_message = len(tokenizer.whole(Conversation(messages[:1]), to_reply=False))
    prompts = [len(tokenizer.whole(Conversation(messages[:count]))) for count in (1, 3, 5)]
    assert Cuts(tokenizer)(tokenizer.whole(Conversation(messages))) == [first_message, *prompts]
