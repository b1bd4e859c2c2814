"""How a reward function gets its arguments, and what ClassifierReward scores."""

import numpy as np
import pytest
import tensorflow as tf
from tiny_models import edit_weights

import dopamine_lm as dlm
from dopamine_lm.acting.decoding import Completion
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.tasks.generation import Generation
from dopamine_lm.tasks.rewards import Reward

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

ROW, COMPLETION = {"prompt": "1", "answer": "3"}, "2"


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
    tokens, types = np.array([[4, 5, 7]]), np.array([[0, 0, 1]])  # this tokenizer puts nothing around a pair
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
