"""Tuning a language model: decoding, learning, rewards and the run."""

import json
import math
import types

import numpy as np
import pytest
import tensorflow as tf
import tiny_models
from helpers import CHECKOUT, bindings, cli, flags, python, rows, slow, source_of
from run_contents import assert_same_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.writing.evaluation import distinct_share
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.generator import padded_left
from dopamine_lm.writing.source import PromptBatches

PROMPTS = [{"prompt": "go north", "wanted": "red"}, {"prompt": "open the door", "wanted": "blue"}]
SMALL = {
    "Runner.num_envs": 16,
    "Runner.num_iterations": 2,
    "Runner.training_steps": 1000,
    "Runner.evaluation_episodes": 32,
    "Decoding.max_new_tokens": 3,
    "Decoding.top_k": len(tiny_models.WORDS),
    "TokenHead.hidden_sizes": (32,),
    "DQNAgent.batch_size": 32,
    "DQNAgent.min_replay_history": 200,
    "DQNAgent.replay_capacity": 2000,
    "DQNAgent.update_period": 2,
    "DQNAgent.target_update_period": 100,
    "Adam.learning_rate": 3e-3,
}


def says_the_wanted_word(prompts, completions, wanted):
    return [word in completion.split() for word, completion in zip(wanted, completions, strict=True)]


def tune(folder, model, changes=None, prompts=PROMPTS, reward_fn=says_the_wanted_word):
    return dlm.tune(folder, model, prompts, reward_fn, bindings(SMALL | (changes or {})), seed=0)


def built(model, changes=None):
    """Returns an untrained agent and its sampler."""
    settings = {**SMALL, "TransformerEncoder.model_name": model, **(changes or {})}
    dlm.load_gin_configs("generation/tune.gin", bindings(settings))
    source = source_of(generation=lambda: Generation(PROMPTS, says_the_wanted_word), num_envs=4)
    return source.agent, source.sampler


def whole_pass(backbone, prompt, completion):
    """The log-probabilities before each token, from transformers itself, with no cache and no padding."""
    if backbone.has_encoder:
        logits = backbone.model(input_ids=prompt[None], decoder_input_ids=np.array([[1, *completion[:-1]]])).logits[0]
    else:
        logits = backbone.model(input_ids=np.array([[*prompt, *completion[:-1]]])).logits[0, len(prompt) - 1 :]
    return tf.nn.log_softmax(logits).numpy()


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "t5-generator", "flan-t5-generator"])
def test_cached_decoding_of_padded_batches_equals_the_models_whole_pass(tiny_model, family):
    changes = {"Decoding.max_new_tokens": 6, "Decoding.top_k": 4, "Decoding.temperature": 2.0}
    _, sampler = built(tiny_model(family), changes)
    model = sampler.task.model
    prompts = ["go", "open the red door", ""]
    for prompt, completion in zip(prompts, sampler.complete(prompts, 0, for_replay=True), strict=True):
        tokens = model.tokenize(prompt)[0]
        expected = whole_pass(model.backbone, tokens, completion.tokens)
        assert completion.log_likelihood == pytest.approx(expected[range(len(expected)), completion.tokens].sum(), 1e-4)
        for prefix, row in zip(completion.prefixes, expected, strict=True):
            assert prefix["log_prior"] == pytest.approx(tf.nn.log_softmax(np.sort(row)[::-1][:4] / 2).numpy(), abs=1e-4)
        assert completion.kl == pytest.approx(0, abs=1e-6)
        # What trainable layers read in an update is what they gave in acting.
        states = model.decoder.read(tf.constant(padded_left(tokens, 16)[None]), tf.constant([completion.tokens]))
        stepped = np.array([prefix["context"][: states.shape[-1]] for prefix in completion.prefixes])
        assert states[0, :-1].numpy() == pytest.approx(stepped, abs=1e-4)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("tuned")
    return folder, tune(folder, tiny_model("gpt2"))


def success(model, beta):
    repeated = PROMPTS * 32
    completions = model.generate([row["prompt"] for row in repeated], beta, seed=0)
    return np.mean(says_the_wanted_word(None, completions, [row["wanted"] for row in repeated]))


def test_tuning_follows_each_prompts_reward_and_beta_is_a_dial(tuned):
    folder, model = tuned
    against, untuned, trained = (success(model, beta) for beta in (-10, 0, None))
    assert against < untuned < 0.4 and trained > 0.9
    last = rows(folder)[-1]
    assert last["eval_return"] > 0.9 and last["eval_kl"] > 0.5 and last["train_kl"] > 0.5
    assert 1 < last["eval_perplexity"] < 2 * len(tiny_models.WORDS) and 0 < last["eval_distinct_1"] < 0.2
    assert EventAccumulator(str(folder / "tensorboard")).Reload().Tags()["tensors"] == ["Eval/Samples"]


@pytest.mark.full
def test_a_seeded_completion_depends_on_no_neighbour_and_beta_0_is_the_untuned_model(tuned, tiny_model):
    _, model = tuned
    prompts = [" ".join(["go"] * count) for count in range(1, 13)]
    together = model.generate(prompts + prompts, seed=3)
    assert [model.generate([prompt], seed=3)[0] for prompt in prompts] == together[:12] != together[12:]
    assert model.generate(prompts[::-1], seed=3) == together[:12][::-1] != model.generate(prompts[::-1], seed=4)
    untuned = built(tiny_model("gpt2"))[1].complete(prompts[:8], 3)
    assert model.generate(prompts[:8], beta=0, seed=3) == [completion.text for completion in untuned]


def test_one_prompt_is_one_row_and_temperature_0_is_greedy(tuned, monkeypatch):
    _, model = tuned
    policy = model._sampler.task.generator
    rows_read = []
    compiled_for = policy._compiled_for
    monkeypatch.setattr(
        policy, "_compiled_for", lambda rows, length: rows_read.append(rows) or compiled_for(rows, length)
    )
    (greedy,) = {model.generate("go north", temperature=0, seed=seed)[0] for seed in range(8)}
    assert "red" in greedy and set(rows_read) == {1}
    assert model.generate("go north", temperature=0, max_new_tokens=1) == greedy.split()[:1]
    with pytest.raises(UserError, match="head reads 3 tokens at most"):
        model.generate("go north", max_new_tokens=4)


def test_export_names_the_config_that_can_be_exported(tuned, tmp_path, capsys):
    assert main(["export", f"--base_dir={tuned[0]}", f"--output={tmp_path / 'model'}"]) == 1
    assert "generation/lora.gin" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.full
def test_a_long_prompt_is_cut_to_the_models_positions(tuned):
    with pytest.warns(RunWarning, match="lose their middle, to fit in 37 tokens .* has only 40 positions"):
        assert len(tuned[1].generate(["go " * 5000, "\ud800"])) == 2


@pytest.mark.full
def test_the_command_generates_in_a_new_process_without_the_reward(tuned):
    folder, model = tuned
    result = cli("generate", f"--base_dir={folder}", "--prompt=go north", "--num_samples=3", "--seed=1", "--beta=5")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert lines == [{"prompt": "go north", "completion": text} for text in model.generate(["go north"] * 3, 5, 1)]


@pytest.mark.full
def test_a_run_continues_exactly_and_only_with_its_prompts(tuned, tiny_model, tmp_path):
    tune(tmp_path, tiny_model("gpt2"), {"Runner.num_iterations": 1})
    with pytest.raises(UserError, match="made with other prompts"):
        tune(tmp_path, tiny_model("gpt2"), prompts=PROMPTS[:1])
    tune(tmp_path, tiny_model("gpt2"))
    assert_same_run(tmp_path, tuned[0])


@pytest.mark.parametrize(
    ("family", "policy", "layers"),
    [
        slow(family, policy, layers)
        for family in ("gpt2", "t5-generator", "llama")
        for policy, layers in (("float32", 1), ("mixed_bfloat16", 0), ("mixed_bfloat16", "all"))
    ],
)
def test_each_kind_of_model_learns(tiny_model, tmp_path, family, policy, layers):
    changes = {"TransformerEncoder.dtype_policy": policy, "TransformerEncoder.trainable_layers": layers}
    changes |= {"DQNAgent.batch_size": 16, "DQNAgent.batches_per_update": 2, "Adam.learning_rate": 2e-3}
    if family == "t5-generator":  # untuned, it earns one reward in 60, so after two iterations it is still learning
        changes["Runner.num_iterations"] = 4
    model = tune(tmp_path, tiny_model(family), changes)
    assert success(model, None) > 0.85 > 0.5 > success(model, 0)
    assert (b"backbone/" in next(tmp_path.glob("checkpoints/*/policy.safetensors")).read_bytes()) == bool(layers)


def test_a_stop_string_or_the_end_token_ends_a_completion(tiny_model):
    _, sampler = built(tiny_model("gpt2"), {"Decoding.max_new_tokens": 30, "Decoding.stop_strings": ("red", " doo")})
    completions = sampler.complete(["go"] * 24, 0)
    assert {tiny_models.WORDS[each.tokens[-1]] for each in completions} == {"red", "door", "[END]"}
    assert not any(stop in each.text for each in completions for stop in ("red", " doo", "[END]"))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "'bert', which cannot generate text.*distilgpt2"),
        ("gpt2", {"Decoding.max_new_tokens": tiny_models.POSITIONS}, "leaves no room for a prompt"),
        ("gpt2", {"Decoding.top_k": None}, "None only with generation/lora.gin"),
        ("gpt2", {"DQNAgent.loss": "@PathConsistencyLoss"}, "trains LoRA adapters"),
        ("gpt2", {"Decoding.top_k": 99}, "the model has 12 tokens"),
        ("gpt2", {"TransformerEncoder.dtype_policy": "mixed_float16"}, "bfloat16"),
    ],
)
def test_an_impossible_model_is_refused(tiny_model, family, changes, message):
    with pytest.raises(UserError, match=message):
        built(tiny_model(family), changes)


@pytest.mark.parametrize(
    ("reward_fn", "message"),
    [
        (lambda prompts, completions: [1.0], "wrong length: 1 rewards for 3 completions"),
        (lambda prompts, completions: 1.0, "must return a list of numbers, and returned 1.0"),
        (lambda prompts, completions: ["1"] * 3, "must return a list of numbers"),
        (lambda prompts, completions: [1, math.nan, 1], "returned NaN for the prompt 'open the door'"),
        (lambda prompts, completions, topic: [], r"other columns \(wanted\).*'topic'"),
        (lambda texts: [], "must take prompts, completions"),
        ([len, 1], r"\(weight, function\) pairs"),
    ],
)
def test_a_faulty_reward_is_named_before_a_model_loads(tmp_path, reward_fn, message):
    with pytest.raises(UserError, match=message):
        tune(tmp_path, "no such model", reward_fn=reward_fn)


def test_a_reward_that_raises_keeps_its_traceback(tmp_path):
    with pytest.raises(EnvironmentCrash, match="reward function <lambda> raised") as caught:
        tune(tmp_path, "no such model", reward_fn=lambda prompts, completions: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


BRIEF = {
    "Runner.num_envs": 4,
    "Runner.num_iterations": 1,
    "Runner.training_steps": 100,
    "Runner.evaluation_episodes": 4,
    "DQNAgent.min_replay_history": 20,
}


@pytest.mark.full
@pytest.mark.parametrize("name", ["short_answers", "dialogue_replies"])
def test_the_examples_run(tmp_path, name):
    result = python(CHECKOUT / f"examples/{name}.py", tmp_path, *bindings(BRIEF))
    assert result.returncode == 0 and result.stdout.startswith("beta 0: ["), result.stderr
    assert "Warning" not in result.stderr and rows(tmp_path)[-1]["gradient_norm"] > 0


@pytest.mark.full
def test_the_sentiment_config_trains_continues_and_evaluates(tmp_path):
    assert not cli("train", f"--base_dir={tmp_path}", "--gin_files=generation/sentiment.gin", *flags(BRIEF)).returncode
    continued = cli("train", f"--base_dir={tmp_path}", *flags({"Runner.num_iterations": 2}))
    assert len(rows(tmp_path)) == 2 and "Warning" not in continued.stderr
    untuned = json.loads(cli("evaluate", f"--base_dir={tmp_path}", *flags({"Decoding.beta": 0})).stdout)
    assert untuned["kl"] == 0 and 0 < untuned["mean_return"] < 1


def test_of_many_prompts_only_those_near_a_batch_are_tokenized_and_each_is_as_likely():
    asked = []
    model = types.SimpleNamespace(tokenize=lambda prompt: (asked.append(prompt) or prompt, False))
    batches = PromptBatches([{"prompt": "a" * length} for length in (1, 1, 1, 99)] * 5000, model)
    assert not asked
    rng = np.random.default_rng(0)
    lengths = np.array([[len(row["prompt"]) for row in batches.draw(2, rng)] for _ in range(1000)])
    assert (lengths[:, 0] == lengths[:, 1]).all() and (lengths == 99).mean() == pytest.approx(0.25, abs=0.04)


def test_distinct_ngrams():
    assert [distinct_share([[1, 2, 1, 2], [2, 1]], n) for n in (1, 2, 3, 5)] == [2 / 6, 2 / 4, 1, None]
