"""Chats in logs, in prompt files and from environments."""

import json

import gymnasium
import pandas
import pytest
from helpers import bindings, source_of, train
from lm.test_chats import ADD, ADDS_A_BLOCK, CALL, WRITTEN
from lm.test_decoder import chat, user

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm.chats import Conversation, as_reply
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.prompts import read_prompts
from writing.scripted import SMALL, scripted, turns_in
from writing.test_dialogue import written

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "3"}
UNTRAINED = SMALL | {"DQNAgent.min_replay_history": 99}


def turns_of(source):
    return turns_in(source.agent.replay, source.agent.task.model.tokenizer)


def logged_turns(tmp_path, records, config="dialogue/cloning.gin", changes=None):
    dlm.load_gin_configs(config, bindings(SMALL | (changes or {})))
    return [turn[:2] for turn in turns_of(source_of(dataset=written(tmp_path / "logs.jsonl", records)))]


class Desk(gymnasium.Env):
    """Answers the first reply with a tool's result, and ends at the second."""

    observation_space = gymnasium.spaces.Sequence(gymnasium.spaces.Dict(content=gymnasium.spaces.Text(99)))
    action_space = gymnasium.spaces.Text(999)
    first = "Add."
    heard = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.turns = 0
        return self.first, {}

    def step(self, action):
        self.turns += 1
        self.heard.append(action)
        return [RESULT], 0.0, self.turns == 2, False, {}


def played_turns(changes=None, **arguments):
    dlm.load_gin_configs("dialogue/online.gin", bindings(UNTRAINED | {"Runner.num_envs": 1} | (changes or {})))
    source = source_of(create_environment_fn=Desk, **arguments)
    source.step()
    source.step()
    return [turn[:2] for turn in turns_of(source)]


@pytest.mark.parametrize("config", ["dialogue/cloning.gin", "generation/lora.gin"])
def test_a_reply_of_weight_0_is_context_and_a_record_whose_label_is_false_is_left_out(tmp_path, config):
    messages = [*user("a"), as_reply("b") | {"weight": 0}, *user("c"), as_reply("d") | {"weight": 1}]
    records = [{"messages": messages}, {"prompt": user("e"), "completion": "f", "label": False}]
    records += [{"prompt": user("g"), "completion": "h", "label": True}]
    first, second = logged_turns(tmp_path, records, config)
    assert first == ("[user]a<|end|>[assistant]b<|end|>[user]c<|end|>[assistant]", "d<|end|>")
    assert second[1] == "h<|end|>" and "1 records are left out" in str(Dataset(tmp_path / "logs.jsonl"))


def test_logs_with_calls_and_an_environment_of_messages_give_the_same_tokens(tmp_path, monkeypatch):
    messages = [SYSTEM, *user("Add."), as_reply("") | {"tool_calls": [CALL]}, RESULT, as_reply("3")]
    records = [{"messages": messages, "tools": [ADD]}]
    logged = logged_turns(tmp_path, records)
    assert logged == logged_turns(tmp_path, records, "generation/lora.gin")
    scripted(monkeypatch, lambda prompt: "3" if "<tool_response>" in prompt else WRITTEN)
    monkeypatch.setattr(Desk, "first", {"messages": user("Add."), "tools": [ADD]})
    assert played_turns({"Chat.system_prompt": SYSTEM["content"], "Decoding.max_new_tokens": 99}) == logged


@pytest.mark.full
def test_a_run_from_a_clone_reads_its_system_prompt_and_its_own_stop_string(tmp_path, monkeypatch):
    messages = [SYSTEM, *user("Add."), as_reply("<calc>1+2 </calc>"), RESULT, as_reply("3")]
    stops = {"Decoding.stop_strings": ["</calc>"]}
    logged = logged_turns(tmp_path, [{"messages": messages}], changes=stops)
    (tmp_path / "own.jinja").write_text(SMALL["Chat.template"])
    cloning = {"Runner.dataset": str(tmp_path / "logs.jsonl"), "Chat.template": str(tmp_path / "own.jinja")}
    train(tmp_path / "clone", SMALL | stops | cloning | {"Runner.training_steps": 1}, ["dialogue/cloning.gin"])
    (tmp_path / "own.jinja").unlink()

    scripted(monkeypatch, lambda prompt: "3" if "[tool]" in prompt else "<calc>1+2 </calc> and more")
    played = played_turns(stops | {"Chat.template": None}, init_from=tmp_path / "clone")
    assert [prompt for prompt, _ in played] == [prompt for prompt, _ in logged]
    assert Desk.heard[-2:] == ["<calc>1+2", "3"]

    assert (
        main(
            [
                "export",
                f"--base_dir={tmp_path / 'clone'}",
                f"--output={tmp_path / 'model'}",
                "--gin_bindings=Decoding.temperature = 0.7",
            ]
        )
        == 0
    )
    config = json.loads((tmp_path / "model/generation_config.json").read_text())
    assert config.items() >= {"do_sample": True, "temperature": 0.7, "top_k": 0, "stop_strings": ["</calc>"]}.items()
    assert SYSTEM["content"] in (tmp_path / "model/chat_template.jinja").read_text()


def test_an_environment_gets_the_reply_without_its_reasoning(monkeypatch):
    scripted(monkeypatch, lambda prompt: "<think>\nwhy\n</think>\n\nup")
    played = played_turns({"Chat.template": ADDS_A_BLOCK})
    assert Desk.heard[-2:] == ["up", "up"] and "why" in played[0][1] and "why" not in played[1][0]


def test_a_memory_with_tools_is_restored_and_keeps_its_system_message():
    dlm.load_gin_configs("dialogue/online.gin", bindings(SMALL | {"Dialogue.max_turns": 0}))
    task = dlm.DQNAgent(Desk()).task
    memory = task.new_memory()
    memory.see(TimeStep({"messages": [SYSTEM, *user("a")], "tools": [ADD]}))
    memory.took("b")
    memory.see(TimeStep("c"))
    restored = task.new_memory()
    restored.restore((), None, json.loads(json.dumps(memory.state())))
    assert restored.chat == Conversation([SYSTEM, *user("c")], [ADD])
    assert restored.tokens.tolist() == memory.tokens.tolist()


PUBLIC = [
    {"conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
    {"Instruction": "Add.", "Input": "1, 2", "Output": "3"},
    {"question": "Add.\n\n1, 2", "answer": "3"},
]


@pytest.mark.parametrize("record", PUBLIC)
def test_public_formats_are_logs_and_prompts(tmp_path, record):
    (episode,) = Dataset(written(tmp_path / "a.jsonl", [record])).kept_episodes()
    assert (episode.chat, episode.actions, episode.unread_fields) == (chat("Add.\n\n1, 2"), ["3"], set())
    (row,) = read_prompts(tmp_path / "a.jsonl", "prompt")
    assert (row["prompt"], row["answer"]) == (episode.chat, "3")


def test_a_pair_of_preferences_gets_advice(tmp_path):
    with pytest.raises(UserError, match=r"line 1: .*chosen and rejected.*reward 1 or 0"):
        Dataset(written(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}]))


def test_a_chat_file_under_any_name_gives_the_same_prompts(tmp_path):
    records = [{"prompt": user(text), "answer": "1"} for text in ('It\'s "a", b', "c\nd")]
    frame = pandas.DataFrame(records)
    frame.to_csv(tmp_path / "literal.csv", index=False)
    as_json = frame.assign(prompt=frame["prompt"].map(json.dumps))
    as_json.to_csv(tmp_path / "json.csv", index=False)
    as_json.to_csv(tmp_path / "excel.txt", index=False, sep="\t")
    written(tmp_path / "prompts.jsonl.txt", records)
    written(tmp_path / "lines.txt", records)
    for path in tmp_path.iterdir():
        assert read_prompts(path, "prompt") == read_prompts(records, "prompt"), path.name


@pytest.mark.parametrize("content", ["What is 1 + 1?\t2\nWhat is 2 + 2?\t4\n", "prompt,answer\nHello,1\n"])
def test_a_text_file_that_looks_like_a_table_gets_a_message(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match="looks like a table"):
        read_prompts(tmp_path / "a.txt", "prompt")


def test_a_system_prompt_that_no_chat_would_get_is_reported():
    dlm.load_gin_configs("generation/lora.gin", bindings(SMALL | {"Chat.system_prompt": "Be brief."}))
    with pytest.warns(RunWarning, match="Chat.(system_prompt|template) .* has no effect: the prompts are strings"):
        source_of(generation=lambda: Generation(["a"], lambda prompts, completions: [0] * len(prompts)))


def test_a_prompts_tools_and_arguments_are_its_chats():
    (row,) = read_prompts([{"prompt": user("a"), "tools": [ADD], "chat_template_kwargs": {"b": 1}}], "prompt")
    assert row["prompt"] == Conversation(user("a"), [ADD], {"b": 1})
