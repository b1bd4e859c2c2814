"""How a reward function gets its arguments, and what ClassifierReward scores."""

import asyncio
import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from tiny_models import edit_weights

import dopamine_lm as dlm
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.lm.chats import Conversation
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.samples import SampleLog
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.rewards.functions import Reward

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

ROW = {"prompt": "1", "answer": "3"}
COMPLETION = "2"


def digits(*lists):
    return [int("".join(texts[0] for texts in lists))]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completions, answer, **kwargs: digits(kwargs["prompts"], completions, answer), 123),
        (lambda answer, completions: digits(completions, answer), 23),
        (lambda completions, prompts: digits(prompts, completions), 12),
        (lambda *, completions, prompts: digits(prompts, completions), 12),
        (lambda completions: digits(completions), 2),
        (lambda questions, completions, answer: digits(questions, completions, answer), 123),
        (lambda questions, replies: digits(questions, replies), 12),
        (lambda *lists: digits(*lists), 12),
    ],
)
def test_arguments_go_by_name_and_two_of_other_names_by_position(function, expected):
    assert Reward(function, ["answer"])([ROW], [COMPLETION]) == [expected]


def test_a_column_that_is_named_in_the_completions_place_is_reported():
    with pytest.warns(RunWarning, match="replies and answer get the prompts and the completions"):
        Reward(lambda replies, answer: [0], ["answer"])


def test_a_weighted_sum_gives_each_function_the_columns_that_it_takes():
    def all_columns(prompts, completions, **columns):
        return np.array([[len(columns["Target Word"][0])], [columns["n"][1] is None]])

    terms = [(2, lambda _, texts: map(len, texts)), (-1, lambda _, __, target_word: [len(w) for w in target_word])]
    table = [{"prompt": "a", "Target Word": "xyz", "n": 1}, {"prompt": "b", "Target Word": "x"}]
    assert Reward([*terms, (0.5, all_columns)], ["Target Word", "n"])(table, ["12", "1"]) == [4 - 3 + 1.5, 2 - 1 + 0.5]


@pytest.mark.full
def test_the_sentiment_classifier_as_a_reward():
    positive = dlm.ClassifierReward(label="positive")
    good, bad = positive(["The film was", "The film was"], [" wonderful.", " a dull and tiresome waste of an evening."])
    assert good > 0.9 > 0.1 > bad and positive(["The film was"], [" wonderful."]) == pytest.approx([good], abs=1e-5)
    with pytest.raises(UserError, match="has: negative, positive"):
        dlm.ClassifierReward(label="joy")
    with pytest.raises(UserError, match="lacks"):
        dlm.ClassifierReward("distilbert/distilbert-base-uncased")


@pytest.mark.parametrize(
    ("problem_type", "expected"),
    [
        (None, 1 / (1 + np.exp(-2))),
        ("multi_label_classification", 1 / (1 + np.exp(7))),
        ("regression", -7),
    ],
)
def test_logits_become_the_score_that_the_model_was_trained_for(edited_model, problem_type, expected):
    folder = edited_model("bert-classifier", problem_type=problem_type)
    constant = {"classifier/kernel:0": np.zeros((16, 2), np.float32), "classifier/bias:0": np.float32([-7, -9])}
    edit_weights(folder, lambda weights: weights | constant)
    assert dlm.ClassifierReward(folder, "negative")(["go"], [" north"]) == pytest.approx([expected], rel=1e-4)


def test_a_cross_encoder_reads_a_pair_with_its_token_types(edited_model):
    reward = dlm.ClassifierReward(edited_model("bert-classifier", sentence_transformers={}))
    tokens = np.array([[4, 5, 7]])  # this tokenizer puts nothing around a pair
    types = np.array([[0, 0, 1]])
    expected = tf.nn.softmax(reward._backbone.model(tokens, token_type_ids=types).logits)[0, 1]
    scores = reward(["go north", "go"], ["red", "north red"])
    assert scores[0] == pytest.approx(float(expected), abs=1e-5) != scores[1]


@pytest.mark.full
def test_a_real_cross_encoder_gives_the_score_on_its_model_card():
    passage = "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers."
    reward = dlm.ClassifierReward("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert reward(["How many people live in Berlin?"], [passage]) == pytest.approx([8.607], abs=1e-3)


def test_a_prompt_and_its_completion_are_read_as_a_person_would(tiny_model):
    classifier = dlm.ClassifierReward(tiny_model("bert-classifier"))
    spaced, run_on = classifier(["go no", "go north"], [" rth", ""])
    assert spaced != pytest.approx(run_on, abs=1e-3)
    assert classifier(["go"], ["north"]) == pytest.approx([run_on], abs=1e-5)  # T5 begins with no space
    task = Generation(["go no"], classifier)
    sampled = [task.score(task.train, [Completion([], text="rth", separator=each)])[0] for each in (" ", "")]
    assert sampled == pytest.approx([spaced, run_on], abs=1e-5)


CHAT = [{"role": "user", "content": "1"}]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completion_ids, **kwargs: [sum(tokens) for tokens in completion_ids], 15),
        (lambda completion_ids: [len(tokens) for tokens in completion_ids], 2),
        (lambda **kwargs: [int(kwargs["completions"][0][0]["content"])], 2),
        (lambda prompts, answer, **kwargs: [int(prompts[0][-1]["content"] + answer[0])], 13),
        (lambda completions, **kwargs: [completions == [[{"role": "assistant", "content": "2"}]]], 1),
        (lambda trainer_state, **kwargs: [trainer_state.global_step / trainer_state.max_steps], 0),
    ],
)
def test_functions_written_for_trl_get_its_arguments(function, expected):
    assert Reward(function, ["answer"])([ROW | {"prompt": Conversation(CHAT)}], [COMPLETION], [[7, 8]]) == [expected]


def test_none_adds_nothing_and_a_completion_that_no_function_scores_has_no_reward():
    terms = [(2, lambda **kwargs: [1, None, None]), lambda **kwargs: np.array([0.5, 3, None])]
    assert Reward(terms, [])([ROW] * 3, ["a", "b", "c"]) == [2.5, 3, None]


def test_a_function_cannot_change_the_prompts():
    row = {"prompt": Conversation([dict(CHAT[0])])}
    Reward(lambda prompts, **kwargs: [prompts[0].append({}) or 0], [])([row], ["a"])
    assert row == {"prompt": Conversation(CHAT)}


def test_async_functions_run_side_by_side_on_one_loop_even_inside_a_running_one():
    both = asyncio.Barrier(2)
    loops = set()

    async def waits_for_the_other(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(both.wait(), 20)
        return [len(text) for text in completions]

    async def as_in_a_notebook():
        return reward([ROW], ["abc"])

    reward = Reward([waits_for_the_other] * 2, [])
    assert reward([ROW], ["ab"]) == [4] and asyncio.run(as_in_a_notebook()) == [6] and len(loops) == 1


def test_an_async_function_that_raises_is_named():
    async def broken(completions):
        raise KeyError("answer")

    with pytest.raises(EnvironmentCrash, match="broken raised KeyError"):
        Reward(broken, [])([ROW], ["a"])


def test_a_decoder_scores_a_chat_through_its_template_and_an_encoder_its_words(tiny_model):
    chats = [[{"role": "user", "content": text}] for text in ("north", "open the red door")]
    replies = [[{"role": "assistant", "content": "red"}]] * 2
    reward = dlm.ClassifierReward(tiny_model("llama-classifier"))
    tokens = np.array([[3, 4, 5, 2, 3, 10, 7, 2]])  # [START] go north [END] [START] the red [END]
    expected = reward._backbone.hidden_states(tokens, tokens >= 0)[0, -1:] @ reward._backbone.model.weights["score"]
    assert reward(chats, replies)[0] == pytest.approx(float(expected[0, 0]), abs=1e-5)
    bert = dlm.ClassifierReward(tiny_model("bert-classifier"))
    assert bert(chats[:1], replies[:1]) == bert(["north"], [" red"])


def test_a_function_that_raises_is_not_called_again_with_fewer_arguments():
    calls = []

    def limited(completions, **kwargs):
        calls.append(set(kwargs))
        if len(calls) == 1:
            raise RuntimeError("rate limit")
        return [1]

    reward = Reward(limited, ["answer"])
    with pytest.raises(EnvironmentCrash, match="rate limit"):
        reward([ROW], [COMPLETION], [[7]])
    assert reward([ROW], [COMPLETION], [[7]]) == [1]
    assert len(calls) == 2 and "completion_ids" in calls[1]


def without_wraps(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def with_wraps(function):
    return functools.wraps(function)(without_wraps(function))


def with_a_handler(function, handler=lambda error: None):
    async def wrapper(*args, **kwargs):
        handler(None)
        return await asyncio.to_thread(function, *args, **kwargs)

    return wrapper


class Decorator:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def for_trl(completions, weight="9", **kwargs):
    return digits(completions, [weight])


class Judge:
    @without_wraps
    def __call__(self, questions, replies):
        return digits(questions, replies)


@pytest.mark.parametrize(
    "decorate",
    [lambda each: each, with_wraps, without_wraps, with_a_handler, Decorator, lambda each: Decorator(Decorator(each))],
)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda prompts, weight="9", **kw: digits(prompts, kw["completions"], [weight]), 129),
        (lambda weight="9", **kw: digits(kw["answer"], [weight]), 39),
        (for_trl, 29),
        (functools.partial(for_trl, weight="8"), 28),
        (lambda *args, **kwargs: for_trl(*args, **kwargs), 29),
        (lambda answer, completions: digits(completions, answer), 23),
        (lambda prompts, replies, **kw: digits(prompts, replies, kw["answer"]), 123),
        (lambda questions, replies=None, **kw: digits(questions, replies), 12),
        (lambda questions, replies: digits(questions, replies), 12),
        (lambda *args, **kwargs: digits(*args, kwargs["answer"]), 123),
        (lambda *args, **kwargs: digits(kwargs["completions"]), 2),
        (Judge(), 12),
    ],
)
def test_a_function_gets_the_same_arguments_under_any_decorator(decorate, function, expected):
    assert Reward(decorate(function), ["answer"])([ROW], [COMPLETION]) == [expected]


def test_a_decorator_that_was_written_for_trl_gets_keywords():
    @functools.wraps(for_trl)
    def doubled(prompts, completions, **kwargs):
        return [2 * each for each in for_trl(completions, **kwargs)]

    assert Reward(doubled, [])([ROW], [COMPLETION]) == [58]


def test_the_trainer_state_has_trls_fields():
    states = []
    task = Generation(list("abcde"), lambda trainer_state, **kw: states.append(trainer_state) or [0] * 3)
    vars(task.reward.progress).update(global_step=3, max_steps=6, train_batch_size=2)
    task.try_reward()
    assert (states[0].epoch, states[0].num_train_epochs, states[0].is_world_process_zero) == (1.2, 3, True)
    with pytest.warns(RunWarning, match=r"trainer_state\.log_history, which is always"):
        assert not states[0].log_history


def test_samples_hold_each_extra_and_are_strict_json(tmp_path):
    def logs(completions, log_extra, **kwargs):
        for text in completions:
            log_extra("parsed", [float(text)])
        return [1, 2]

    odd = {"gap": np.nan, "deep": {(1, 2): [np.float32("inf"), np.array([-np.inf, 1])], np.nan: {"b", "a"}}}
    task = Generation([{"prompt": "a", **odd}, {"prompt": "b"}], logs)
    completions = [Completion([], text=text) for text in ("nan", "7")]
    SampleLog(RunFolder(tmp_path), 1).append(task.samples(task.train, completions, task.score(task.train, completions)))
    lines = (tmp_path / "samples.jsonl").read_text().splitlines()
    first, second = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (first["extra/parsed"], second["extra/parsed"], first["gap"]) == (None, 7, None)
    assert first["deep"] == {"(1, 2)": [None, [None, 1]], "nan": ["a", "b"]}
