"""Long prompts and logged replies: what the model and the memory hold is whole, and past that the opening stays."""

import json
import warnings

import gin
import numpy as np
import pytest
from helpers import bindings, live_slots, slow, source_of, train
from lm.test_decoder import user
from tiny_models import WORDS, edit_json

import dopamine_lm as dlm
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import RunWarning
from dopamine_lm.lm.chats import Conversation, read_prompt
from dopamine_lm.utils import machine_memory
from dopamine_lm.writing.lora.conversation import DialogueMemory
from dopamine_lm.writing.partner import ModelPartner
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import PROMPTS as PROMPT_SPACES
from writing.test_lora import BRIEF, LORA, tune

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

SYSTEM = [{"role": "system", "content": "open the door"}]
HEAD = "[START] go open the door [END] [START] go"
TAIL = "[END] [START] the"


def assistant(text):
    return [{"role": "assistant", "content": text}]


def configure(model, changes=None, files=LORA):
    settings = {"TransformerEncoder.model_name": str(model), "DQNAgent.jit_compile": False} | (changes or {})
    dlm.load_gin_configs(files, bindings(settings))


def model_of(folder, changes=None):
    configure(folder, {"Decoding.max_new_tokens": 2} | (changes or {}))
    return dlm.DQNAgent(PROMPT_SPACES).task.model


def words(tokens):
    return " ".join(WORDS[token] for token in tokens)


def filled(path, records):
    """Returns the agent of an offline run under the loaded configuration."""
    path.write_text("\n".join(map(json.dumps, records)))
    gin.bind_parameter("Dataset.held_out_fraction", 0)
    return source_of(dataset=path, num_envs=2).agent


def learned(agent):
    """The prompt and the completion of each turn that replay holds."""
    stored = agent.replay.transitions(live_slots(agent.replay), 1, 1).observations
    turns = agent.task.network.frozen_stage(stored)
    return [
        (words(tokens[: places[0]]), words(tokens[places[places >= 0]]))
        for tokens, places in zip(turns.tokens, turns.places, strict=True)
    ]


@pytest.fixture
def roomy(edited_model):
    return edited_model("llama", max_position_embeddings=8192)


@pytest.fixture
def memory(monkeypatch):
    return lambda gigabytes: monkeypatch.setattr(machine_memory, "machine_bytes", lambda: int(gigabytes * 1e9))


def test_a_prompt_is_whole_as_far_as_the_memory_holds_its_update(roomy, memory):
    chat = SYSTEM + user("red " * 3000)
    memory(32)
    tokens, is_cut = model_of(roomy).tokenize(Conversation(chat))
    assert words(tokens) == f"{HEAD} {'red ' * 3000}{TAIL}" and not is_cut
    memory(4)
    model = model_of(roomy)
    tokens, is_cut = model.tokenize(Conversation(chat))
    assert is_cut and words(tokens) == f"{HEAD} {'red ' * (1536 - 2 - 11)}{TAIL}"
    assert "DQNAgent.batch_size for more, or set TransformerEncoder.max_length" in model.cut_message("Prompts")
    for changes in ({"DQNAgent.batch_size": 1}, {"TransformerEncoder.max_length": 4000}):
        assert not model_of(roomy, changes).tokenize(Conversation(chat))[1]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("north " + "red " * 99 + "south", "north " + "red " * 36 + "south"),
        (SYSTEM + user("north " + "red " * 99 + "south"), f"{HEAD} north {'red ' * 25}south {TAIL}"),
        (
            [{"role": "system", "content": "blue " * 25 + "door"}, *user("red " * 99 + "south")],
            f"[START] go {'blue ' * 25}door [END] [START] go red red red south {TAIL}",
        ),
        (
            SYSTEM + user("north") + (assistant("red") + user("blue")) * 20 + assistant("door") + user("south"),
            f"{HEAD} north {f'{TAIL} red [END] [START] go blue ' * 2}{TAIL} door [END] [START] go south {TAIL}",
        ),
    ],
)
def test_a_prompt_that_is_too_long_keeps_its_opening_and_its_end(tiny_model, prompt, expected):
    tokens, is_cut = model_of(tiny_model("llama")).tokenize(read_prompt("", prompt))
    assert is_cut and words(tokens) == expected


def test_the_settings_can_ask_for_a_short_prompt_that_loses_its_beginning(roomy):
    model = model_of(roomy, {"Truncation.default_length": 8, "Truncation.keeps_opening": False})
    assert words(model.tokenize(Conversation(SYSTEM + user("red " * 9 + "south")))[0]) == f"red red south {TAIL}"


def test_sampling_reads_more_than_an_update_holds_in_smaller_batches_and_says_when_it_cuts(roomy, memory, monkeypatch):
    memory(4)
    configure(roomy)
    sampler = PromptSampler(dlm.DQNAgent(PROMPT_SPACES).task, 16)
    rows = []
    monkeypatch.setattr(sampler.task.generator, "write", lambda batch, rngs, request: rows.append(len(batch)))
    completions = sampler.complete([Conversation(user("red " * 2000))] * 16 + [Conversation(user("red"))] * 16, 0)
    assert len(completions[0].prompt) == 2005 > sampler.task.model.max_prompt_tokens and rows == [4, 4, 4, 4, 16]
    with pytest.warns(RunWarning, match="lose their middle, to fit in 4064 tokens .* Truncation.default_length"):
        sampler.complete([Conversation(user("red " * 5000))], 0)


@pytest.mark.full
def test_the_system_message_of_a_long_chat_is_learned_from(roomy, tmp_path):
    """The two prompts differ in one word, 600 tokens before their end."""
    prompts = [
        {"prompt": [{"role": "system", "content": word}, *user("door " * 600)], "wanted": word}
        for word in ("red", "blue")
    ]
    sampler = tune(tmp_path / "run", roomy, BRIEF | {"DQNAgent.batch_size": 2}, prompts)._sampler
    completions = sampler.complete([Conversation(row["prompt"]) for row in prompts], 0, temperature=0, for_replay=True)
    assert [words(each.prompt[:3]) for each in completions] == ["[START] go red", "[START] go blue"]
    assert completions[0].log_likelihood != completions[1].log_likelihood


@pytest.mark.parametrize("config", ["generation/lora.gin", slow("dialogue/cloning.gin")])
def test_logged_replies_that_differ_in_their_last_word_are_learned_whole(roomy, tmp_path, config):
    replies = {"door " * 58 + "red": 1, "door " * 58 + "blue": 0}
    records = [
        {"messages": user("go") + assistant(text)}
        if "dialogue" in config
        else {"prompt": user("go"), "completion": text}
        for text in replies
    ]
    warnings.filterwarnings("ignore", "Decoding.max_new_tokens is 32")
    configure(roomy, {"Decoding.max_new_tokens": 32}, [config])
    agent = filled(
        tmp_path / "data", [each | {"reward": replies[text]} for each, text in zip(records, replies, strict=True)]
    )
    assert [completion for _, completion in learned(agent)] == [f"{text} [END]" for text in replies]


def test_a_logged_prompt_gives_way_only_to_its_own_completion(tiny_model, tmp_path):
    lengths = [(35, 2), (35, 20), (35, 50)]
    records = [{"prompt": "go " * a, "completion": " red" * b, "reward": 0} for a, b in lengths]
    configure(tiny_model("llama"), {"Decoding.max_new_tokens": 4})
    with pytest.warns(RunWarning) as caught:
        turns = learned(filled(tmp_path / "data", records))
    assert [(len(a.split()), len(b.split())) for a, b in turns] == [(35, 3), (19, 21), (10, 30)]
    assert [str(each.message)[:33] for each in caught[-2:]] == [
        "2 logged prompts lose their middl",
        "1 logged completions lose their e",
    ]


@pytest.mark.parametrize("rewrites_prompt", [False, slow(True)])
def test_the_top_k_head_closes_a_logged_chats_reply_as_the_template_does(edited_model, tmp_path, rewrites_prompt):
    folder = edited_model("llama", eos_token_id=[WORDS.index("[PAD]"), WORDS.index("[END]")])
    edit_json(folder, "generation_config.json", eos_token_id=WORDS.index("[END]"))
    if rewrites_prompt:
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text().replace("[START] the {% endif %}", "[START] open {% endif %}"))
    configure(folder, {"Decoding.top_k": 2, "Decoding.max_new_tokens": 4}, ["offline/ilql.gin"])
    agent = filled(tmp_path / "data", [{"prompt": user("go"), "completion": "red", "reward": 1}])
    batch = agent.replay.transitions(live_slots(agent.replay), 1, 1)
    assert words(batch.observations["candidates"][np.arange(2), 0, batch.actions]) == "red [END]"


def test_a_conversation_keeps_a_system_message_that_fills_most_of_the_model(tiny_model):
    conversation = DialogueMemory(model_of(tiny_model("llama")), None)
    with pytest.warns(RunWarning, match="misses their middle"):
        conversation.see(TimeStep([{"role": "system", "content": "blue " * 25 + "door"}, *user("red " * 99)]))
    assert words(conversation.tokens) == f"[START] go {'blue ' * 25}door [END] [START] go {'red ' * 4}{TAIL}"


def test_a_reward_model_reads_a_long_chat_whole_and_then_keeps_its_opening(edited_model):
    chats = [[{"role": "system", "content": word}, *user("door " * 600)] for word in ("red", "blue")]
    reward = dlm.ClassifierReward(edited_model("llama-classifier", max_position_embeddings=8192), "LABEL_0")
    first, second = reward(chats, [assistant("go")] * 2)
    assert first != second
    reward = dlm.ClassifierReward(edited_model("llama-classifier"), "LABEL_0")
    with pytest.warns(RunWarning, match="loses its middle.* only 40 positions"):
        first, second = reward(chats, [assistant("go")] * 2)
    assert first != second


def test_a_partner_reads_a_long_chat_whole(roomy, monkeypatch):
    partner = ModelPartner(roomy, max_new_tokens=1)
    read = []
    begin = partner._generator._read_prompts
    monkeypatch.setattr(
        partner._generator, "_read_prompts", lambda prompt, room: read.append(prompt) or begin(prompt, room)
    )
    partner(SYSTEM + user("red " * 600))
    assert words(read[0][read[0] >= 0]) == f"{HEAD} {'red ' * 600}{TAIL}"


@pytest.mark.full
def test_the_top_k_head_holds_the_longest_logged_reply_and_replay_only_the_tokens_there_are(roomy, tmp_path):
    texts = ["door " * 58 + "red", "blue"]
    configure(roomy, {"Decoding.top_k": 2}, ["generation/tune.gin", "offline/ilql.gin"])
    replay = filled(tmp_path / "data", [{"prompt": "go", "completion": text, "reward": 1} for text in texts]).replay
    batch = replay.transitions(live_slots(replay), 1, 1)
    taken = batch.observations["candidates"][np.arange(len(replay)), 0, batch.actions]
    assert words(taken) == f"{texts[0]} [END] blue [END]" and replay.capacity == 64


@pytest.mark.full
@pytest.mark.parametrize("config", ["dialogue/cloning.gin", "generation/lora.gin"])
def test_a_clone_writes_replies_as_long_as_its_logs_and_passes_that_on(tmp_path, config):
    reply = "The quick brown fox jumps over 42 lazy dogs."
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Say it:", "completion": reply}))
    model = {"TransformerEncoder.model_name": "random:64x1", "Lora.rank": 32, "DQNAgent.batch_size": 2}
    settings = model | {"Runner.dataset": str(data), "Runner.training_steps": 200, "Adam.learning_rate": 3e-3}
    settings |= {"Decoding.temperature": 0, "Runner.evaluation_episodes": 0}
    for iterations in (1, 2):
        train(tmp_path / "clone", settings | {"Runner.num_iterations": iterations}, [config])
    policy = dlm.load_policy(tmp_path / "clone")
    assert (policy.act("Say it:") if "dialogue" in config else policy.generate("Say it:")[0]) == reply
    start = bindings(model | BRIEF | {"Runner.init_from": str(tmp_path / "clone")})
    dlm.tune(
        tmp_path / "online",
        "random:64x1",
        ["a"],
        lambda prompts, completions: list(map(len, completions)),
        start,
        gin_files=LORA,
    )
    assert "Decoding.max_new_tokens = 45" in (tmp_path / "online/config.gin").read_text()
