import functools
import shutil

import numpy as np
import pytest
import tiny_models
from helpers import MINILM, SHORT, collecting, files_in, q_values, rows, run_steps, seen, slow, train
from tiny_models import edit_json, edit_weights
from toy_envs import Bandit, NovelText

import dopamine_lm as dlm
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.lm.tokenizer import Tokenizer
from dopamine_lm.networks.encoders import MLP
from dopamine_lm.text import batching
from dopamine_lm.text.scratch import ScratchTransformer
from dopamine_lm.text.transformer import TransformerEncoder

PROMPTS = ("open the red door", "go north")
HUB_MODELS = (
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
)


def text_agent(encoder, create_env=lambda: Bandit(PROMPTS), learning_rate=3e-3, **arguments):
    quick = {"min_replay_history": 16, "update_period": 2, "batch_size": 8, "epsilon_decay_period": 1000}
    return collecting(create_env, lanes=2, encoder=encoder, optimizer=Adam(learning_rate), **quick, **arguments)


def transformer(*arguments, **keywords):
    return functools.partial(TransformerEncoder, *arguments, **keywords)


def assert_solves_the_bandit(agent, source, steps=300):
    run_steps(agent, source, steps)
    policy = SavedPolicy(agent.task)
    values = np.array([policy.q_values(prompt) for prompt in PROMPTS])
    assert values.dtype == np.float32
    assert values == pytest.approx(np.eye(2), abs=0.3)


ON_TOP = ("r/layer_._1/", "h_._1/", "block_._1/", "groups_._1/", "ln_f", "final_layer")
KEY_BIASES = ("key/bias:0", "k_lin/bias:0", "k/bias:0", "key_proj/bias:0", "pos_proj/bias:0")  # softmax cancels them
QUICK_CASES = {("distilbert", 0)}


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        (family, layers) if (family, layers) in QUICK_CASES else slow(family, layers)
        for family in tiny_models.FAMILIES
        for layers in (0, 1, "all")
    ],
)
def test_each_family_learns_and_only_the_declared_layers_change(tiny_model, family, layers):
    agent, source = text_agent(transformer(tiny_model(family), trainable_layers=layers))
    variables = agent.task.network.encoder.backbone.model.weights
    before = [variable.numpy() for variable in variables]
    assert_solves_the_bandit(agent, source, 300 if layers else 1000)
    for variable, old in zip(variables, before, strict=True):
        on_top = any(mark in variable.name for mark in ON_TOP)
        declared = (layers == "all" and "pooler" not in variable.name) or (layers == 1 and on_top)
        if not variable.name.endswith(KEY_BIASES) or not declared:
            assert (variable.numpy() != old).any() == declared, variable.name


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "policy"),
    [
        (family, policy)
        for family in tiny_models.FAMILIES
        for policy in ("mixed_bfloat16", "mixed_float16")
        if (family, policy) != ("t5", "mixed_float16")
    ],
)
def test_mixed_precision_learns(tiny_model, family, policy):
    agent, source = text_agent(transformer(tiny_model(family), trainable_layers="all", dtype_policy=policy))
    assert agent.task.network.encoder.backbone.model.compute_dtype == policy.removeprefix("mixed_")
    assert_solves_the_bandit(agent, source)
    assert (agent.learner.state()["loss_scale"] > 1) == (policy == "mixed_float16")


@pytest.mark.full
@pytest.mark.parametrize("family", tiny_models.LIKE_BERT)
def test_a_frozen_model_gives_about_the_same_features_in_each_precision(tiny_model, family):
    exact, *rounded = (
        np.array(
            [
                features
                for features, _ in TransformerEncoder(tiny_model(family), dtype_policy=policy).prepare_all(PROMPTS)
            ]
        )
        for policy in ("float32", "mixed_bfloat16", "mixed_float16")
    )
    for features in rounded:
        assert features == pytest.approx(exact, abs=0.05) and (features != exact).any()


@pytest.mark.parametrize("family", ["bert", *map(slow, ("deberta", "deberta-v2", "mpnet", "gpt2", "t5", "llama"))])
def test_texts_have_the_same_features_in_a_compiled_batch_as_alone(tiny_model, family):
    encoder = TransformerEncoder(tiny_model(family), max_length=14)
    for counts in ((0, 1, 2, 3, 4, 5, 6, 7, 3), range(8, 16)):  # the second cannot be padded to 16
        texts = ["go " * count for count in counts]
        together = [features for features, _ in encoder.prepare_all(texts)]
        assert np.array(together) == pytest.approx(np.array([encoder.prepare(text)[0] for text in texts]), abs=1e-4)
    assert encoder._embed_all._compiled.compilations == (family != "llama")


@pytest.mark.full
def test_a_loss_scale_that_overflows_backs_off(tiny_model):
    agent, source = text_agent(transformer(tiny_model("bert"), trainable_layers=1, dtype_policy="mixed_float16"))
    agent.learner.restore({**agent.learner.state(), "loss_scale": 2.0**30})
    assert_solves_the_bandit(agent, source, 400)
    assert agent.learner.state()["loss_scale"] < 2.0**25


@pytest.mark.full
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("name", HUB_MODELS)
def test_real_models_learn_frozen(name, policy):
    # The features are centred, so the mean reward is the bias's to learn, by 0.001 an update.
    # That takes long enough for epsilon to decay, after which the wrong actions' values would get no data.
    encoder = transformer(name, dtype_policy=policy)
    assert_solves_the_bandit(*text_agent(encoder, learning_rate=1e-3, epsilon_train=1.0), 2500)


@pytest.mark.full
def test_minilm_has_its_pretrained_weights():
    encoder = TransformerEncoder(MINILM)
    texts = ("A dog runs in the park.", "A puppy is running outside.", "Interest rates rose again.")
    dog, puppy, rates = (vector / np.linalg.norm(vector) for vector, _ in map(encoder.prepare, texts))
    assert dog @ puppy > 0.4 > 0.15 > dog @ rates


@pytest.mark.full
def test_the_scratch_transformer_learns():
    assert_solves_the_bandit(*text_agent(functools.partial(ScratchTransformer, 1, 16)))


@pytest.mark.parametrize("family", ["scratch", "bert", *map(slow, ("gpt2", "t5", "distilbert", "roberta"))])
def test_padding_does_not_change_q(tiny_model, family):
    encoder = ScratchTransformer if family == "scratch" else transformer(tiny_model(family), trainable_layers=1)
    agent, _ = text_agent(encoder)
    short, long = ([seen(agent.task.new_memory(), TimeStep(text))] for text in ("go north", "open the blue door " * 9))
    alone = q_values(agent, short)
    beside = q_values(agent, short, long)
    assert beside[0] == pytest.approx(alone[0], abs=1e-5)


@pytest.mark.parametrize(("family", "layers"), [("roberta", 0), ("gpt2", 0), slow("gpt2", 1), slow("scratch", None)])
def test_any_text_has_a_finite_q_and_a_long_one_keeps_its_end(tiny_model, family, layers):
    encoder = ScratchTransformer if family == "scratch" else transformer(tiny_model(family), trainable_layers=layers)
    long = "red " * 5000
    agent, source = text_agent(encoder, lambda: Bandit((long, long)))
    policy = SavedPolicy(agent.task)
    assert np.isfinite([policy.q_values(text) for text in ("", " ", long, "北へ行く 🙂", "\ud800")]).all()
    assert (policy.q_values("blue " + long) == policy.q_values(long)).all()
    assert (policy.q_values(long + "blue") != policy.q_values(long)).any()
    source.step()
    assert agent.tally.pop_total("truncated_texts") == 6  # two lanes: a reset, a step and a reset


@pytest.mark.full
def test_lengths_cause_few_compilations():
    agent, source = text_agent(functools.partial(ScratchTransformer, 1, 8, 1), lambda: NovelText(longest=60))
    run_steps(agent, source, 200)
    assert agent.learner._update.compilations <= 3  # 16, 32 and 64 tokens


@pytest.mark.full
def test_a_frozen_model_encodes_each_text_once_even_across_a_resume(tiny_model, tmp_path, monkeypatch):
    encoded = []
    tokenize = Tokenizer.tokenize
    monkeypatch.setattr(Tokenizer, "tokenize", lambda self, text: encoded.append(text) or tokenize(self, text))
    settings = {
        **SHORT,
        "create_environment.name": "toy/Bandit-v0",
        "create_environment.kwargs": {"observations": PROMPTS},
        "TransformerEncoder.model_name": tiny_model("bert"),
    }
    train(tmp_path, settings)
    train(tmp_path, {**settings, "Runner.num_iterations": 3})
    assert sorted(filter(None, encoded)) == sorted(PROMPTS)  # the empty text only shows the network its input
    assert rows(tmp_path)[-1]["cache_hits"] >= 200
    assert not any(b"backbone/" in content for content in files_in(tmp_path).values())


@pytest.mark.full
def test_a_run_keeps_to_its_model_and_lets_it_move(tiny_model, tmp_path):
    shutil.copytree(tiny_model("bert"), tmp_path / "model")
    settings = {**SHORT, "create_environment.name": "dopamine_lm/Maze-v0", "Runner.num_iterations": 1}
    train(tmp_path / "run", {**settings, "TransformerEncoder.model_name": str(tmp_path / "model")})
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    settings["Runner.num_iterations"] = 2
    with pytest.raises(UserError, match=r"TransformerEncoder\.model_name: was"):
        train(tmp_path / "run", {**settings, "TransformerEncoder.model_name": tiny_model("gpt2")})
    train(tmp_path / "run", {**settings, "TransformerEncoder.model_name": str(moved)})
    assert dlm.load_policy(tmp_path / "run").q_values("go north").shape == (4,)

    edit_weights(moved, lambda weights: {name: array + 1 for name, array in weights.items()})
    with pytest.raises(UserError, match=r"is not the one that TransformerEncoder\.revision names"):
        dlm.load_policy(tmp_path / "run")


@pytest.mark.full
def test_trained_layers_are_saved(tiny_model, tmp_path):
    settings = {
        **SHORT,
        "create_environment.name": "toy/Bandit-v0",
        "create_environment.kwargs": {"observations": PROMPTS},
        "TransformerEncoder.model_name": tiny_model("distilbert"),
        "TransformerEncoder.trainable_layers": 1,
        "DQNAgent.update_period": 2,
        "Adam.learning_rate": 3e-3,
    }
    train(tmp_path, settings)
    policy = dlm.load_policy(tmp_path)
    assert np.array([policy.q_values(prompt) for prompt in PROMPTS]) == pytest.approx(np.eye(2), abs=0.3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: edit_weights(folder, lambda w: {k: w[k] for k in w if "_._1/attention/self/q" not in k}),
            "lacks 2 tensors",
        ),
        (lambda folder: edit_json(folder, model_type="falcon"), "'falcon', which is not supported.*distilbert"),
        (lambda folder: edit_json(folder, intermediate_size=64), r"dense/\w+:0 has the shape .*32.*needs .*64"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "no readable config.json"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no usable tokenizer"),
    ],
)
def test_a_faulty_model_folder_is_refused(tiny_model, tmp_path, spoil, message):
    spoil(shutil.copytree(tiny_model("bert"), tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        text_agent(transformer(tmp_path / "model"))


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("roberta", {"max_length": tiny_models.POSITIONS + 1}, "reads 40 tokens at most"),
        ("bert", {"max_length": 2}, "special tokens alone fill"),
        ("bert", {"trainable_layers": 3}, "has 2"),
        ("t5", {"dtype_policy": "mixed_float16"}, "bfloat16"),
    ],
)
def test_impossible_settings_are_refused_at_build(tiny_model, family, arguments, message):
    with pytest.raises(UserError, match=message):
        text_agent(transformer(tiny_model(family), **arguments))


def test_an_unknown_model_suggests_the_nearest():
    with pytest.raises(UserError, match=f"Did you mean '{MINILM}'"):
        TransformerEncoder("sentence-transformers/all-MiniLM-L6 v2")


def test_an_encoder_of_the_wrong_kind_is_refused():
    with pytest.raises(UserError, match="are text, which MLP cannot read"):
        text_agent(MLP)
    with pytest.raises(UserError, match="are arrays, which ScratchTransformer cannot read"):
        text_agent(ScratchTransformer, Bandit)


def test_a_text_means_the_same_in_any_batch_and_little_is_padded(monkeypatch):
    """Its last bits may differ. text/test_cache.py shows that a run does not rest on them."""
    encoder = TransformerEncoder(MINILM)
    texts = [f"{'take the apple ' * (number % 5)}go to room {number}" for number in range(40)] + ["door " * 90]
    alone = [encoder.prepare(text)[0] for text in texts]
    pad = batching._padded
    batches = []
    monkeypatch.setattr(
        batching, "_padded", lambda rows, length: batches.append((len(rows), length)) or pad(rows, length)
    )
    together = [embedding for embedding, _ in encoder.prepare_all(texts)]
    assert np.array(together) == pytest.approx(np.array(alone), abs=1e-5)
    tokens = sum(len(encoder.backbone.tokenizer.tokenize(text)[0]) for text in texts)
    assert [rows for rows, _ in batches] == [1, 8, 8, 6, 8, 8, 2]  # three by length, cut into eights for XLA
    assert sum(rows * length for rows, length in batches) < 1.25 * tokens


def test_the_new_texts_of_a_step_are_one_batch(tiny_model, monkeypatch):
    agent, source = collecting(NovelText, lanes=4, encoder=lambda: TransformerEncoder(tiny_model("bert")))
    cache = agent.task.caches[0].texts
    sizes = []
    encode_all = cache._encode_all
    monkeypatch.setattr(cache, "_encode_all", lambda texts: sizes.append(len(texts)) or encode_all(texts))
    cache.pop_counts()
    source.step()
    assert sizes[0] == 4 and cache.pop_counts() == (0, sum(sizes))  # a new episode adds its first text
