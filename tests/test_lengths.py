"""Long prompts and logged replies: what the model and the memory hold is whole, and past that the opening stays."""

import json

import numpy as np
import pytest
from helpers import bindings, live_slots, slow
from test_decoder import user
from test_lora import BRIEF, LORA, tune
from tiny_models import WORDS, edit_json

import dopamine_lm as dlm
from dopamine_lm.data.dataset import Dataset
from dopamine_lm.errors import RunWarning
from dopamine_lm.tasks.generation import Generation
from dopamine_lm.tasks.language import decoding_and_model
from dopamine_lm.training import offline, tuning
from dopamine_lm.utils import machine_memory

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
    return decoding_and_model(uses_lora=True)[1]


def words(tokens):
    return " ".join(WORDS[token] for token in tokens)


def filled(path, records):
    """Returns the agent of an offline run under the loaded configuration."""
    path.write_text("\n".join(map(json.dumps, records)))
    dataset = Dataset(path, held_out_fraction=0)
    if tuning.uses_lora() and "messages" in records[0]:
        setup = offline.setup_for_steps(dataset, None, dlm.DQNAgent, False)
    else:
        setup = offline.setup_for_tokens(dataset, Generation, 2, False)
    return offline.build_training(dataset, setup, 1, None).agent


def learned(agent):
    """The prompt and the completion of each turn that replay holds."""
    turns = agent.replay.transitions(live_slots(agent.replay), 1, 1).observations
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
    tokens, is_cut = model_of(roomy).tokenize(chat)
    assert words(tokens) == f"{HEAD} {'red ' * 3000}{TAIL}" and not is_cut
    memory(4)
    model = model_of(roomy)
    tokens, is_cut = model.tokenize(chat)
    assert is_cut and words(tokens) == f"{HEAD} {'red ' * (1536 - 2 - 11)}{TAIL}"
    assert "DQNAgent.batch_size for more, or set TransformerEncoder.max_length" in model.cut_message("Prompts")
    for changes in ({"DQNAgent.batch_size": 1}, {"TransformerEncoder.max_length": 4000}):
        assert not model_of(roomy, changes).tokenize(chat)[1]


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
    tokens, is_cut = model_of(tiny_model("llama")).tokenize(prompt)
    assert is_cut and words(tokens) == expected


def test_the_settings_can_ask_for_a_short_prompt_that_loses_its_beginning(roomy):
    model = model_of(roomy, {"Truncation.default_length": 8, "Truncation.keeps_opening": False})
    assert words(model.tokenize(SYSTEM + user("red " * 9 + "south"))[0]) == f"red red south {TAIL}"


def test_sampling_reads_more_than_an_update_holds_in_smaller_batches_and_says_when_it_cuts(roomy, memory, monkeypatch):
    memory(4)
    configure(roomy)
    sampler, rows = tuning.untrained_sampler(16), []
    monkeypatch.setattr(sampler.policy, "write", lambda batch, rngs, request: rows.append(len(batch)))
    completions = sampler.complete([user("red " * 2000)] * 16 + [user("red")] * 16, 0)
    assert len(completions[0].prompt) == 2005 > sampler.model.max_prompt_tokens and rows == [4, 4, 4, 4, 16]
    with pytest.warns(RunWarning, match="lose their middle, to fit in 4064 tokens .* Truncation.default_length"):
        sampler.complete([user("red " * 5000)], 0)


@pytest.mark.full
def test_the_system_message_of_a_long_chat_is_learned_from(roomy, tmp_path):
    """The two prompts differ in one word, 600 tokens before their end."""
    prompts = [
        {"prompt": [{"role": "system", "content": word}, *user("door " * 600)], "wanted": word}
        for word in ("red", "blue")
    ]
    sampler = tune(tmp_path / "run", roomy, BRIEF | {"DQNAgent.batch_size": 2}, prompts)._sampler
    completions = sampler.complete([row["prompt"] for row in prompts], 0, temperature=0, keeps_prefixes=True)
    assert [words(each.prompt[:3]) for each in completions] == ["[START] go red", "[START] go blue"]
    assert completions[0].log_likelihood != completions[1].log_likelihood


@pytest.mark.filterwarnings("ignore:Decoding.max_new_tokens is 32")
@pytest.mark.parametrize("config", ["generation/lora.gin", slow("dialogue/cloning.gin")])
def test_logged_replies_that_differ_in_their_last_word_are_learned_whole(roomy, tmp_path, config):
    replies = {"door " * 58 + "red": 1, "door " * 58 + "blue": 0}
    records = [
        {"messages": user("go") + assistant(text)}
        if "dialogue" in config
        else {"prompt": user("go"), "completion": text}
        for text in replies
    ]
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
