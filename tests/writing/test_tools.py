"""Tools and environments that were written for TRL."""

import asyncio
import functools
import json
import signal
import sqlite3
import sys
import time

import gin
import pytest
from helpers import bindings, collect, rows, source_of
from lm.test_decoder import user
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.core.health import Evidence
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.lm.chats import new_call
from dopamine_lm.lm.replies import written_calls
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.health import checks_of_prompts
from dopamine_lm.writing.tools.toolbox import Toolbox, run_calls
from writing.scripted import SMALL, scripted, turns_in

LORA = ["generation/lora.gin"]
PROMPTS = [{"prompt": user("Double 21."), "answer": "42"}]


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number


def is_right(completions, answer, **kwargs):
    return [messages[-1]["content"] == wanted for messages, wanted in zip(completions, answer, strict=True)]


gin.external_configurable(double, "scripted_double")
gin.external_configurable(is_right, "scripted_is_right")


def calling(name, **arguments):
    return written_calls([new_call(name, arguments)], are_tagged=True)


def uses_double(prompt):
    return "42" if "<tool_response>42<" in prompt else calling("double", number=21)


def stepped(files=LORA, changes=None, **generation):
    """Returns a source after its first batch, and that batch's first sample."""
    dlm.load_gin_configs(files, bindings(SMALL | {"DQNAgent.min_replay_history": 99} | (changes or {})))
    source = source_of(generation=functools.partial(Generation, **generation))
    source._generation.tool_use.log = None  # its folder is gone
    source.step()
    return source, source.pop_samples()[0]


@pytest.mark.parametrize("config", ["generation/lora.gin", "dialogue/online.gin"])
def test_only_replies_are_learned_and_the_reward_reads_the_whole_conversation(monkeypatch, config):
    scripted(monkeypatch, uses_double)
    source, sample = stepped(config, prompts=PROMPTS, reward_fn=is_right, tools=[double])
    assert sample["messages"] == [
        {"role": "assistant", "content": "", "tool_calls": [new_call("double", {"number": 21})]},
        {"role": "tool", "name": "double", "content": "42"},
        {"role": "assistant", "content": "42"},
    ]
    task = source.agent.task
    prompts, replies, learned = zip(*turns_in(source.agent.replay, task.model.tokenizer)[:2], strict=True)
    assert replies == (calling("double", number=21) + "<|end|>", "42<|end|>") and learned == (0, 1)
    assert prompts[1] == prompts[0] + replies[0] + "[user]<tool_response>42</tool_response><|end|>[assistant]"
    assert "Doubles a number." in prompts[0] and task.decoding.max_new_tokens == 128


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('<tool_call>{"name": "double"', "The call cannot be read"),
        (calling("triple", number=1), "Tool triple not found"),
        (calling("double", n=1), "unexpected keyword argument"),
        (calling("double", number=None), "unsupported operand"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_until_the_rounds_are_used_up(monkeypatch, text, error):
    prompts = scripted(monkeypatch, lambda prompt: text)
    limit = {"Generation.max_tool_calling_iterations": 2}
    source, sample = stepped(LORA, limit, prompts=PROMPTS, reward_fn=is_right, tools=[double])
    assert [message["role"] for message in sample["messages"]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert prompts[-1].count(error) == 2
    assert source.pop_metrics()["train_tool_error_share"] == 1


def test_a_reply_that_is_cut_ends_the_conversation(monkeypatch):
    scripted(monkeypatch, uses_double)
    _, sample = stepped(LORA, {"Decoding.max_new_tokens": 20}, prompts=PROMPTS, reward_fn=is_right, tools=[double])
    assert [message["content"] for message in sample["messages"]] == ['<tool_call>{"name":']


def test_a_tool_that_hangs_or_exits_is_an_error_and_async_ones_run_together():
    database = sqlite3.connect(":memory:")  # which only its own thread may use
    both = asyncio.Barrier(2)

    def hangs():
        """Swallows what it can."""
        while True:
            try:
                time.sleep(60)
            except Exception:
                continue

    def exits():
        """As the model's own code may."""
        sys.exit("bye")

    def reads():
        """Has an alarm of its own."""
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return database.execute("select 7").fetchone()[0]

    async def meets():
        """Waits for its twin."""
        await both.wait()
        return [{"type": "text", "text": "met"}]

    async def sleeps():
        """Never returns."""
        await asyncio.sleep(60)

    toolbox = Toolbox([hangs, exits, reads, meets, sleeps])
    handler = signal.getsignal(signal.SIGALRM)
    names = ["meets", "hangs", "exits", "reads", "sleeps", "meets"]
    results = run_calls([(toolbox, new_call(name, {})) for name in names], timeout=1)
    late = "{'error': 'The tool did not return within 1 seconds.'}"
    assert [result.content for result in results] == ["met", late, "{'error': 'bye'}", "7", late, "met"]
    assert signal.getsignal(signal.SIGALRM) == handler


class Counter:
    def reset(self, target=2, **row):
        self.count = 0
        self.target = target
        return f" Count to {target}."

    def increment(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return float(self.count == self.target)

    @property
    def broken(self):
        raise AssertionError


class Silent:
    def reset(self, prompt):
        pass

    async def get_reward(self):
        return 5.0


def counts(prompt):
    return "Done." if "<tool_response>" in prompt or "increment" not in prompt else calling("increment", step=2)


@pytest.mark.full
def test_each_conversation_has_an_environment_whose_reward_is_added(monkeypatch):
    scripted(monkeypatch, counts)

    def tenfold(environments, prompts, **kwargs):
        assert prompts == [user("Go. Count to 2.")] * 2 and environments[0] is not environments[1]
        return [10 * each.count for each in environments]

    _, sample = stepped(prompts=[{"prompt": "Go.", "target": 2}], reward_fn=tenfold, environment_factory=Counter)
    assert (sample["reward"], sample["rewards/Counter"]) == (21, 1)
    _, sample = stepped(environment_factory=Counter)
    assert (sample["prompt"], sample["reward"]) == (user(" Count to 2."), 1)
    several = {"count": Counter, "rest": Silent}
    _, sample = stepped(prompts=[{"prompt": "Go.", "environment": "rest"}], environment_factory=several)
    assert (sample["reward"], sample["rewards/Counter"]) == (5, None)


def test_an_environments_rows_are_held_out_although_they_have_one_prompt():
    generation = Generation([{"target": target} for target in range(20)], environment_factory=Counter)
    assert (len(generation.train), len(generation.evaluation)) == (18, 2)


@pytest.mark.full
def test_a_resume_says_which_calls_may_run_again_and_is_exact(monkeypatch, tmp_path, recwarn):
    scripted(monkeypatch, uses_double)
    works = []

    def flaky(completions, answer, **kwargs):
        if works and not works.pop():
            raise ConnectionError
        return is_right(completions, answer)

    def tune(name, iterations, tools=(double,)):
        changes = {"Runner.num_iterations": iterations, "Runner.evaluation_episodes": 2}
        settings = bindings(SMALL | changes | {"DQNAgent.min_replay_history": 99})
        return dlm.tune(tmp_path / name, None, PROMPTS, flaky, settings, gin_files=LORA, tools=tools)

    tune("whole", 1)
    model = tune("whole", 2)
    assert not [each for each in recwarn if "side effects" in str(each.message)]
    works[:] = [False, *[True] * 4]  # the trial, the untuned model, and the first iteration's two batches
    with pytest.raises(EnvironmentCrash):
        tune("cut", 2)
    with pytest.warns(RunWarning, match="from step 2, and 2 tool calls had begun since.*side effects"):
        tune("cut", 2)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert rows(tmp_path / "cut")[-1]["eval_tool_calls"] == 1

    assert model.generate("Double 21.", tools=[double]) == ["42"]
    with pytest.warns(RunWarning, match="tuned with tools"):
        model.generate(user("Double 21."))
    monkeypatch.setattr(double, "__doc__", double.__doc__.replace("Any", "Some"))
    with pytest.raises(UserError, match="made with other tools"):
        tune("cut", 3)


@pytest.mark.full
def test_collected_conversations_give_the_tokens_and_rewards_that_playing_does(monkeypatch, tmp_path):
    scripted(monkeypatch, uses_double)
    (tmp_path / "prompts.jsonl").write_text(json.dumps(PROMPTS[0]))
    played, _ = stepped(prompts=PROMPTS, reward_fn=is_right, tools=[double])
    names = {"Generation.tools": "[@scripted_double]", "Generation.reward_fn": "@scripted_is_right"}
    settings = bindings(SMALL | names | {"Generation.prompts": str(tmp_path / "prompts.jsonl")})
    collect(tmp_path / "logs.jsonl", 2, f"--gin_files={LORA[0]}", *(f"--gin_bindings={each}" for each in settings))
    dlm.load_gin_configs("dialogue/online.gin", bindings(SMALL))
    logged = source_of(dataset=tmp_path / "logs.jsonl")
    tokenizer = played.agent.task.model.tokenizer
    assert turns_in(logged.agent.replay, tokenizer) == turns_in(played.agent.replay, tokenizer)


def test_what_cannot_work_is_refused(tmp_path, tiny_model):
    with pytest.raises(UserError, match="The tool <lambda> needs type hints"):
        Generation(PROMPTS, is_right, tools=[lambda number: number])
    with pytest.raises(UserError, match="made a dict, which has no reset"):
        Generation(PROMPTS, is_right, environment_factory=dict)
    with pytest.raises(UserError, match="Tools need a model with LoRA"):
        dlm.tune(
            tmp_path,
            tiny_model("llama"),
            PROMPTS,
            is_right,
            ["Decoding.top_k = 4", "Decoding.max_new_tokens = 4"],
            tools=[double],
        )


@pytest.mark.parametrize(("errors", "warns"), [({}, True), ({"train_tool_error_share": 0.9}, False)])
def test_a_run_in_which_no_call_succeeds_says_so(errors, warns):
    history = [{"train_tool_calls": 0.5, "train_tool_error_share": 1.0}, {"train_tool_calls": 0.0} | errors]
    (check,) = [each for each in checks_of_prompts() if each.topic == "tools"]
    assert bool(check.find(Evidence(history, 100, False, None))) == warns
