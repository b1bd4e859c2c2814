"""generation/lora.gin: the model's own logits as Q, learning from files, and export."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tiny_models
from helpers import bindings, cli, rows, slow, train
from lm.test_decoder import opened, user, whole_logits
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm import prefix_cache
from dopamine_lm.lm.causal_model import positions_of
from dopamine_lm.lm.chats import Conversation, read_prompt
from dopamine_lm.networks.distributions import Values
from dopamine_lm.offline.formats import read_episodes
from dopamine_lm.writing.lora.losses import PathConsistencyLoss, SupervisedLoss
from dopamine_lm.writing.lora.network import TurnScores
from dopamine_lm.writing.lora.store import Turn, TurnStore
from dopamine_lm.writing.reading import SUMMARY_PARTS

LORA = ["generation/lora.gin"]
PROMPTS = [{"prompt": user("north"), "wanted": "red"}, {"prompt": user("open the door"), "wanted": "blue"}]
SMALL = {
    "Runner.num_iterations": 2,
    "Runner.training_steps": 256,
    "Runner.evaluation_episodes": 32,
    "Decoding.max_new_tokens": 3,
    "Adam.learning_rate": 3e-3,
}
BRIEF = {"Runner.num_iterations": 1, "Runner.training_steps": 16, "Runner.num_envs": 8, "Runner.evaluation_episodes": 0}


def says_the_wanted_word(completions, wanted, log_metric, **kwargs):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    log_metric("words", np.mean([len(text.split()) for text in texts]))
    return [word in text.split() for word, text in zip(wanted, texts, strict=True)]


def tune(folder, model, changes=None, prompts=PROMPTS, reward_fn=says_the_wanted_word):
    return dlm.tune(folder, model, prompts, reward_fn, bindings(SMALL | (changes or {})), seed=0, gin_files=LORA)


def learn_from(folder, model, records, changes=None):
    data = folder.with_suffix(".jsonl")
    data.write_text("\n".join(map(json.dumps, records)))
    settings = {"TransformerEncoder.model_name": model, "Runner.dataset": str(data), "Runner.training_steps": 100}
    train(folder, SMALL | settings | (changes or {}), LORA)
    return dlm.load_policy(folder)


def success(model, prompts=PROMPTS, **options):
    texts = model.generate(prompts * 32, seed=0, **options)
    return np.mean([row["wanted"] in text.split() for row, text in zip(prompts * 32, texts, strict=True)])


def adapted_logits(model, tokens):
    """The tuned model's logits after each token and the reference's, with no cache."""
    task = model._sampler.task if hasattr(model, "_sampler") else model
    lora = task.network.encoder
    tokens = tf.constant([tokens])
    positions = positions_of(tokens)
    decoder = lora.backbone.model
    states = [
        decoder.run(decoder.embed(tokens, positions), positions, adapters=each)[0]
        for each in (lora.adapters, lora.reference)
    ]
    return [decoder.logits(decoder.final_states(each)[0]).numpy() for each in states]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("lora")
    return folder, tune(folder, tiny_model("llama"), {"Lora.blocks": 1})


def test_the_losses_on_paper():
    values = tf.Variable([0.25, 1.5])
    advantage = tf.Variable([0.25, 0.5])
    batch = dlm.Batch(None, None, None, tf.constant([1.0, 0]), None, None, None, tf.constant([1.0, 0.5]))

    def online(states, training):
        scores = TurnScores(None, advantage * 1, tf.constant([-6.0, -1.0]), tf.constant([3.0, 1.0]))
        return Values((values + advantage)[:, None], state_values=values, features=scores)

    with tf.GradientTape() as tape:
        loss = PathConsistencyLoss(negative_weight=0.25)(online, None, batch, None)[0]
    assert float(loss) == (0.5**2 + 0.5 * 2**2) / 2
    assert np.array(tape.gradient(loss, [values, advantage])).tolist() == [[-0.5, 1], [-0.5, 0.25]]
    assert float(SupervisedLoss()(online, None, batch, None)[0]) == (6 + 0.5 * 1) / 4


def test_tuning_follows_each_chats_reward_and_logs_the_signs_of_gaming(tuned):
    folder, model = tuned
    assert success(model, beta=0) < 0.7 and success(model) > 0.9
    last = rows(folder)[-1]
    assert last["steps"] == 512 and last["eval_return"] > 0.9 and last["eval_kl"] > 0.5 and last["train_kl"] > 0.5
    assert last["eval_perplexity"] > 1 and 0 < last["eval_distinct_1"] < 0.2
    assert 1 <= last["train_reward/words"] <= 3 and 1 <= last["eval_reward/words"] <= 3


def test_sampling_and_learning_see_the_same_model_as_a_whole_pass(tuned):
    _, model = tuned
    sampler = model._sampler
    network = model._sampler.task.network
    completions = sampler.complete([read_prompt("", row["prompt"]) for row in PROMPTS] + ["go"], 0, max_new_tokens=5)
    written = [Turn(np.int32([*each.prompt, *each.tokens]), len(each.prompt)) for each in completions]
    values = network(
        tf.nest.map_structure(tf.constant, network.frozen_stage(TurnStore().batch([[each] for each in written])))
    )
    for row, (turn, completion) in enumerate(zip(written, completions, strict=True)):
        logits = adapted_logits(model, turn.tokens.tolist())
        log_pi, log_p = (tf.nn.log_softmax(each[turn.prompt_length - 1 : -1]).numpy() for each in logits)
        taken = range(len(log_p)), completion.tokens
        assert completion.log_likelihood == pytest.approx(log_p[taken].sum(), abs=1e-4)
        assert completion.kl == pytest.approx((np.exp(log_pi) * (log_pi - log_p)).sum(), abs=1e-4)
        advantage = float(values.q_values[row, 0] - values.state_values[row])
        assert advantage == pytest.approx(0.01 * network.scaling.rewards.unit * (log_pi - log_p)[taken].sum(), abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 0.5, 3])
def test_tokens_are_drawn_by_the_models_probabilities(tuned, temperature):
    _, model = tuned
    logits = adapted_logits(model, [4, 6])[0][-1]
    drawn = model._sampler.complete(["go south"] * 1024, 0, max_new_tokens=1, temperature=temperature)
    shares = np.bincount([each.tokens[0] for each in drawn], minlength=len(logits)) / len(drawn)
    assert shares == pytest.approx(tf.nn.softmax(logits / (temperature or 1e-6)).numpy(), abs=0.05)


def test_one_prompt_is_one_row_and_may_run_past_the_runs_limit(tuned, monkeypatch):
    _, model = tuned
    policy = model._sampler.task.generator
    shapes = []
    choose, loop = policy._traced(("adapters",), has_opening=False)
    monkeypatch.setattr(
        policy, "_traced", lambda *_, **__: [lambda *given: shapes.append(len(given[1])) or choose(*given), loop]
    )
    texts = [model.generate(user("north"), seed=seed, temperature=5, max_new_tokens=9)[0] for seed in range(12)]
    assert set(shapes) == {1} and 3 < max(len(text.split()) for text in texts) <= 9
    with pytest.raises(UserError, match="leaves no room for a prompt"):
        model.generate("go", max_new_tokens=tiny_models.POSITIONS)
    with pytest.warns(RunWarning, match="spells a special token"):
        model.generate("go [END]")


def test_checkpoints_hold_nothing_of_the_frozen_weights_or_the_prompts_states(tuned):
    names = safetensors.numpy.load_file(max(tuned[0].glob("checkpoints/*/policy.safetensors")))
    prefixes = {"/".join(name.split("/")[:3]) for name in names if not name.startswith("head/")}
    assert prefixes == {"backbone/adapters/1", "backbone/reference/1", "scaling/rewards"}
    assert all(name.endswith((".a", ".b")) for name in names if name.startswith("backbone"))
    reply_bytes = (2 + SUMMARY_PARTS) * 16 * 4  # three tokens at most, in a model of width 16
    assert max(path.stat().st_size for path in tuned[0].glob("checkpoints/replay/*")) < (100 + reply_bytes / 2) * 256


@pytest.mark.full
def test_a_run_continues_exactly_whatever_its_cache_holds(tuned, tiny_model, tmp_path, monkeypatch):
    tune(tmp_path, tiny_model("llama"), {"Lora.blocks": 1, "Runner.num_iterations": 1})
    monkeypatch.setattr(prefix_cache, "_MOST_BYTES", 5000)
    tune(tmp_path, tiny_model("llama"), {"Lora.blocks": 1})
    assert_same_run(tmp_path, tuned[0])


def test_an_exported_folder_gives_the_tuned_logits_and_keeps_its_template(tuned, tmp_path, capsys):
    folder, model = tuned
    command = ["export", f"--base_dir={folder}", f"--output={tmp_path / 'model'}"]
    assert main(command) == 0
    exported = opened(tmp_path / "model")
    logits, untuned = adapted_logits(model, [4, 5, 7])
    assert whole_logits(exported, [4], [5, 7]) == pytest.approx(logits, abs=1e-4) != untuned
    assert exported.tokenizer.tokenize(Conversation(user("north")))[0].tolist() == [3, 4, 5, 2, 3, 10]
    assert main(command) == 1 and "exists already" in capsys.readouterr().err


@pytest.mark.full
def test_the_command_generates_from_a_chat(tuned):
    folder, model = tuned
    command = ["generate", f"--base_dir={folder}", "--prompt=north", "--temperature=0", "--max_new_tokens=2"]
    expected = model.generate(user("north"), temperature=0, max_new_tokens=2)
    assert [json.loads(cli(*command, "--chat").stdout)["completion"]] == expected
    assert "Add --chat" in cli(*command).stderr


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(slow(family, {"Runner.num_iterations": 4}) for family in tiny_models.DECODERS[1:]),
        slow("llama", {"TransformerEncoder.dtype_policy": "mixed_bfloat16", "DQNAgent.batches_per_update": 2}),
        slow("llama", {"DQNAgent.jit_compile": False, "DQNAgent.sampler": "@PrioritizedSampler", "Decoding.top_k": 10}),
    ],
)
def test_each_family_learns(tiny_model, tmp_path, family, changes):
    model = tune(tmp_path, tiny_model(family), changes)
    assert success(model) > 0.85 > 0.7 > success(model, beta=0)


@pytest.mark.full
def test_logged_rewards_lead_to_the_policy_that_the_kl_weight_defines(tiny_model, tmp_path):
    """With one token, the optimum is p * exp(reward / kl_weight), normalized."""
    words = dict(enumerate(tiny_models.WORDS[4:], start=4))
    records = [{"prompt": "go", "completion": f" {word}", "reward": word == "red"} for word in words.values()]
    changes = {
        "Decoding.max_new_tokens": 1,
        "Lora.kl_weight": 1,
        "PathConsistencyLoss.negative_weight": 1,
        "Dataset.held_out_fraction": 0,
        "DQNAgent.batch_size": 32,
        "Runner.training_steps": 500,
    }
    tuned, untuned = adapted_logits(learn_from(tmp_path / "run", tiny_model("llama"), records, changes), [4])
    gains = (tuned - untuned)[0, list(words)]
    assert gains - gains[0] == pytest.approx([float(word == "red") for word in words.values()], abs=0.1)


@pytest.mark.full
def test_a_supervised_run_learns_each_reply_and_becomes_the_next_runs_reference(tiny_model, tmp_path):
    chat = [*user("north"), {"role": "assistant", "content": "red door"}, *user("south")]
    records = [
        {"messages": [*chat, {"role": "assistant", "content": "blue"}]},
        {"prompt": "open", "completion": " the red door go north"},
        {"prompt": user("blue"), "completion": [{"role": "assistant", "content": "south"}]},
    ]
    first = learn_from(tmp_path / "first", tiny_model("llama"), records * 10)
    replies = first.generate([chat[:1], chat, "open", user("blue")], temperature=0, max_new_tokens=8)
    assert replies == ["red door", "blue", "the red door go north", "south"]
    last = rows(tmp_path / "first")[-1]
    assert last["eval_loss"] < 0.5 and "eval_agreement" not in last

    start = BRIEF | {"Runner.init_from": str(tmp_path / "first")}
    second = tune(tmp_path / "second", tiny_model("llama"), start)
    supervised = adapted_logits(first, [4, 5])[0]
    tuned, reference = adapted_logits(second, [4, 5])
    assert (reference == supervised).all() and (tuned != supervised).any()
    for model, changes, message in (
        ("llama", {"Lora.rank": 2}, "no less of Lora.rank"),
        ("qwen2", {}, "adapters are for"),
    ):
        with pytest.raises(UserError, match=message):
            tune(tmp_path / model, tiny_model(model), start | changes)


@pytest.mark.full
def test_collected_chats_train_the_adapters_and_the_top_k_head(tiny_model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    data = tmp_path / "data.jsonl"
    prompts.write_text(json.dumps(user("north")))
    settings = {
        "TransformerEncoder.model_name": tiny_model("llama"),
        "Generation.prompts": str(prompts),
        "Generation.reward_fn": "@ClassifierReward",
        "ClassifierReward.model_name": tiny_model("llama-classifier"),
        "Decoding.max_new_tokens": 3,
    }
    given = [f"--gin_bindings={each}" for each in bindings(settings)]
    assert main(["collect", "--gin_files=generation/lora.gin", *given, "--episodes=200", f"--output={data}"]) == 0
    # The tiny tokenizer writes this token as a text that it then reads as three unknown ones.
    data.write_text("".join(line for line in data.read_text().splitlines(keepends=True) if "[PAD]" not in line))
    logged = [episode.rewards[0] for episode in read_episodes(data)]
    records = map(json.loads, data.read_text().splitlines())  # the defaults are for rewards from 0 to 1
    data.write_text("\n".join(json.dumps(each | {"reward": each["reward"] - min(logged)}) for each in records))
    settings |= {"Runner.dataset": str(data), "Runner.num_iterations": 1, "Runner.evaluation_episodes": 64}
    train(tmp_path / "lora", settings | {"Runner.training_steps": 300}, LORA)
    train(tmp_path / "ilql", settings | {"Decoding.top_k": 12}, ["generation/tune.gin", "offline/ilql.gin"])
    for name in ("lora", "ilql"):
        assert rows(tmp_path / name)[-1]["eval_return"] > np.mean(logged) + 0.5 * np.std(logged)


@pytest.mark.full
def test_unscored_completions_are_left_out_and_a_curriculum_sees_the_batch(tiny_model, tmp_path):
    seen = []

    def only_red(wanted, trainer_state, **kwargs):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return [1.0 if word == "red" else None for word in wanted]

    prompts = [{"prompt": "go", "wanted": "red"}, {"prompt": "open", "wanted": "blue"}]
    with pytest.warns(RunWarning, match="every reward function returned None"):
        tune(tmp_path, tiny_model("gpt2"), BRIEF | {"Runner.evaluation_episodes": 4}, prompts, only_red)
    (row,) = rows(tmp_path)
    assert row["train_return"] == row["eval_return"] == 1 and row["eval_episodes"] == 2
    assert 0 < row["train_episodes"] < row["steps"] == 16 and seen[2:] == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("t5-generator", {}, "'t5', which cannot take LoRA adapters.*llama"),
        ("llama", {"Lora.blocks": 3}, "Lora.blocks is 3, .* has 2"),
        ("llama", {"Lora.rank": 17}, "only 16 wide"),
        ("llama", {"TransformerEncoder.trainable_layers": 1}, "Set Lora.blocks"),
        ("llama", {"DQNAgent.loss": "@CloningLoss"}, "CloningLoss cannot train Lora"),
        ("llama", {"DQNAgent.loss": "@SupervisedLoss"}, "needs a Runner.dataset"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny_model, tmp_path, family, changes, message):
    with pytest.raises(UserError, match=message):
        tune(tmp_path, tiny_model(family), changes)


REPLY = [{"role": "assistant", "content": "red"}]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"messages": user("go")}], "line 1: the chat has no reply"),
        ([{"messages": (user("go") + REPLY) * 2, "reward": 1}], "line 1: the reward could belong to any of 2 replies"),
        ([{"prompt": "go", "completion": REPLY}], "completion should be a string"),
        ([{"prompt": "a", "completion": "b", "reward": 1}, {"prompt": "a", "completion": "b"}], "2: .* no reward"),
        ([{"observations": ["a", "b"], "actions": ["c"], "rewards": [1], "terminated": True}], "configs in dialogue/"),
    ],
)
def test_records_that_cannot_be_learned_from_are_named(tiny_model, tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        learn_from(tmp_path / "run", tiny_model("llama"), records)
