"""Agents that write their actions: the configs in dialogue/."""

import json
import re

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
import tiny_models
from helpers import CHECKOUT, bindings, flags, python, rows, slow, train
from lm.test_decoder import opened, user, whole_logits
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.core.sources import LaneSource
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.lm import prefix_cache
from dopamine_lm.lm.chats import Conversation
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.distributions import Values
from dopamine_lm.offline.formats import read_episodes
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.lora.conversation import DialogueMemory
from dopamine_lm.writing.lora.generator import LoraGenerator
from dopamine_lm.writing.lora.losses import ILQLLoss, TokenReturnLoss
from dopamine_lm.writing.lora.network import TurnScores
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import PROMPTS as PROMPT_SPACES
from dopamine_lm.writing.top_k.generator import TopKGenerator
from writing.test_lora import adapted_logits

ONLINE = ["dialogue/online.gin"]
BYTES = "random:16x2"
PASSWORD = {
    "create_environment.name": "Password-v0",
    "Decoding.max_new_tokens": 1,
    "Runner.num_iterations": 1,
    "Runner.training_steps": 1536,
    "Runner.evaluation_episodes": 64,
    "DQNAgent.update_horizon": 1,
    "Adam.learning_rate": 2e-3,
}
QUESTIONS = {
    "create_environment.name": "dopamine_lm/WrittenTwentyQuestions-v0",
    "TransformerEncoder.model_name": BYTES,
    "TransformerEncoder.max_length": 128,
    "Lora.blocks": 1,
    "Decoding.max_new_tokens": 4,
    "Runner.num_envs": 2,
    "Runner.num_iterations": 2,
    "Runner.training_steps": 16,
    "Runner.evaluation_episodes": 0,
    "Runner.max_steps_per_episode": 11,
    "DQNAgent.batch_size": 2,
    "DQNAgent.min_replay_history": 0,
    "DQNAgent.update_period": 2,
}
BASELINES = ("cloning", "filtered_cloning", "monte_carlo", "ilql")
GAMES = (
    *("WrittenMaze", "WrittenMazeWallsOnly", "WrittenTextNav", "WrittenTextNavPartial", "WrittenWordle"),
    *("WrittenChess", "WrittenChessEndgame", "WrittenTwentyQuestions", "GuessMyCity", "CarDealer"),
)
calls_until_failure = []


@gin.configurable
def flaky_partner(messages):
    if calls_until_failure and not calls_until_failure.pop():
        raise ConnectionError("the line is down")
    return "Yes." if len(messages[-1]["content"]) % 2 else "No."


def written(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def evaluated(folder, capsys, *options):
    capsys.readouterr()
    assert main(["evaluate", f"--base_dir={folder}", *options]) == 0
    return capsys.readouterr()


def conversation(model, max_length, max_turns, *texts):
    model = LanguageModel(TransformerEncoder(model, max_length=max_length, use=Use.ADAPT).backbone, 2)
    memory = DialogueMemory(model, max_turns)
    for index, text in enumerate(texts):
        memory.took(text) if index % 2 else memory.see(TimeStep(text))
    return model.tokenizer.detokenize(memory.tokens.tolist(), with_special=True)


@pytest.fixture(scope="module")
def password_run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("password")
    train(folder, PASSWORD | {"TransformerEncoder.model_name": tiny_model("llama")}, ONLINE)
    return folder


@pytest.mark.full
def test_the_first_message_gets_the_credit_for_a_reward_three_turns_later(password_run, tmp_path, capsys):
    """Each target reaches one turn ahead, so only bootstrapping can carry the reward back."""
    (row,) = rows(password_run)
    assert row["eval_return"] > 0.6 and row["train_kl"] > 0 and "epsilon" not in row
    untuned = evaluated(password_run, capsys, "--gin_bindings=Decoding.beta = 0", "--transcript")
    assert json.loads(untuned.out.splitlines()[-1])["mean_return"] < 0.35
    assert re.search(r"Step 4\n  \| door\n  > .*\n  value .+\n  advantage .+\n  reward", untuned.out + untuned.err)

    assert row["eval_predicted_value"] == pytest.approx(row["eval_discounted_return"], abs=0.25)
    lines = map(json.loads, (password_run / "samples.jsonl").read_text().splitlines())
    firsts = [line for line in lines if line["turn"] == 1 and line["step"] > 768]
    right, wrong = (
        [line["advantage"] for line in firsts if (line["completion"] == "red") == is_red] for is_red in (True, False)
    )
    assert np.mean(right) > np.mean(wrong) + 0.3

    policy = dlm.load_policy(password_run)
    assert [(policy.reset(), policy.act("open"))[1] for _ in range(20)].count("red") > 10
    with pytest.raises(UserError, match="no list of Q-values"):
        policy.q_values("door")
    assert main(["collect", f"--base_dir={password_run}", "--episodes=5", f"--output={tmp_path / 'data'}"]) == 0
    episode = next(each for each in read_episodes(tmp_path / "data") if each.actions[0] == "red")
    assert episode.rewards == [0, 0, 0, 1] and episode.valid_actions is None

    assert main(["export", f"--base_dir={password_run}", f"--output={tmp_path / 'model'}"]) == 0
    exported = opened(tmp_path / "model")
    prompt = exported.tokenizer.tokenize(Conversation(user("open")))[0].tolist()
    assert exported.tokenizer.detokenize([whole_logits(exported, prompt, [4])[0].argmax()]) == "red"


@pytest.mark.full
def test_without_bootstrapping_the_first_message_gets_no_credit(tiny_model, tmp_path):
    train(tmp_path, PASSWORD | {"TransformerEncoder.model_name": tiny_model("llama"), "DQNAgent.gamma": 0}, ONLINE)
    assert rows(tmp_path)[-1]["eval_return"] < 0.35


def test_old_turns_are_dropped_and_the_first_message_stays(tiny_model):
    texts = ["task", "a", "one", "b", "two ", "c", "three\n", "d", "four"]
    assert conversation(BYTES, 99, None, *texts) == "task\na\none\nb\ntwo\nc\nthree\nd\nfour\n"
    with pytest.warns(RunWarning, match="loses its oldest turns. TransformerEncoder.max_length is 30"):
        assert conversation(BYTES, 30, None, *texts) == "task\nc\nthree\nd\nfour\n"
    assert conversation(BYTES, 99, 1, *texts) == "task\nd\nfour\n"
    assert conversation(BYTES, 99, 0, *texts) == "four\n"
    with pytest.warns(RunWarning, match="misses their middle"):
        assert conversation(BYTES, 12, None, "task", "a", "x" * 10**5 + "end") == "task\nxend\n"
    with pytest.warns(RunWarning, match="loses its oldest turns"):
        chat = conversation(tiny_model("llama"), 18, None, "open", "red", "north", "blue", "south")
    assert chat == "[START] go open [END] [START] the blue [END] [START] go south [END] [START] the"


@pytest.mark.full
def test_a_turn_reads_only_its_new_end_and_gives_what_a_whole_pass_does(monkeypatch):
    changes = {"TransformerEncoder.max_length": 512, "Decoding.temperature": 0}
    dlm.load_gin_configs(ONLINE, bindings(QUESTIONS | changes))
    dqn = dlm.DQNAgent(dlm.create_environment())
    lora = dqn.task.network.encoder
    rng = np.random.default_rng(0)
    memories = [dqn.task.new_memory() for _ in "abc"]
    traced = lora.frozen._traced
    tokens_read = []
    monkeypatch.setattr(
        lora.frozen, "_traced", lambda past: lambda *x: tokens_read.append(x[1].size) or traced(past)(*x)
    )
    for _ in range(3):
        for variable in lora.adapters.values():  # as an update would, which outdates the adapted blocks' cache
            variable.assign(rng.normal(0, 0.3, variable.shape))
        for lane, memory in enumerate(memories):
            memory.see(TimeStep("".join(rng.choice(list("abc"), 63 + 20 * lane))))
        tokens_read.clear()
        for memory, reply in zip(memories, dqn.policy.act(memories, None, rng, noise_seed=0), strict=True):
            logits = adapted_logits(dqn.task, [*memory.tokens, *reply.tokens])
            log_pi, log_p = (tf.nn.log_softmax(each[len(memory.tokens) - 1 : -1]).numpy() for each in logits)
            assert reply.tokens == log_pi.argmax(axis=1).tolist()
            assert reply.kl == pytest.approx((np.exp(log_pi) * (log_pi - log_p)).sum(), rel=1e-3)
            memory.took(reply)
    assert sum(tokens_read) < 0.6 * sum(len(memory.tokens) for memory in memories)


@pytest.mark.parametrize(("limit", "discounts"), [(9, [0.99, 0.99, 0.99, 0]), slow(3, [0.99] * 3)])
def test_values_bootstrap_across_turns_and_a_time_limit(tiny_model, limit, discounts):
    dlm.load_gin_configs(ONLINE, bindings(PASSWORD | {"TransformerEncoder.model_name": tiny_model("llama")}))
    agent = dlm.DQNAgent(dlm.create_environment(), min_replay_history=99)
    agent.start_online()
    source = LaneSource(agent, Lanes(dlm.create_environment, 1, limit, spec=agent.task.spec))
    source.start()
    for _ in discounts:
        source.step()
    batch = agent.replay.transitions(np.arange(len(agent.replay)), 1, 0.99)
    assert batch.discounts == pytest.approx(discounts)
    turns = batch.observations[:, 0]
    after = batch.next_observations[:, 0]
    assert list(after[:2]) == list(turns[1:3]) and after[2].prompt_length > turns[2].prompt_length
    assert agent.task.network.summaries(batch.next_observations).parts[2].any()


@pytest.mark.full
def test_a_partner_that_raises_is_named_and_the_run_saves_and_continues_exactly(tmp_path, monkeypatch):
    settings = bindings(QUESTIONS | {"create_environment.name": "dopamine_lm/CarDealer-v0"})
    settings.append("create_environment.kwargs = {'partner': @flaky_partner}")
    dlm.train(tmp_path / "whole", ONLINE, settings)
    calls_until_failure[:] = [False, *[True] * 21]
    with pytest.raises(EnvironmentCrash, match=r"lane \d.*turn \d+ of the episode with seed.*partner raised.*is down"):
        dlm.train(tmp_path / "cut", ONLINE, settings)
    saved = json.loads(max((tmp_path / "cut").glob("checkpoints/*/manifest.json")).read_text())
    assert saved["steps"] == 20
    monkeypatch.setattr(prefix_cache, "_MOST_CHUNKS", 1)
    dlm.train(tmp_path / "cut", ONLINE, settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_the_offline_losses_on_paper():
    """One turn of two tokens, 1 and then 0, in a vocabulary of two. Its third place is padding."""
    scores = TurnScores(None, None, tf.constant([-3.0]), tf.constant([2.0]), tf.constant([[1, 0, -1]]))

    def values(first_twin, second_twin, state_values):
        twins = [tf.constant([[[each, each] for each in twin]], tf.float32) for twin in (first_twin, second_twin)]
        return Values(
            tf.zeros([1, 1]), twins=twins, state_values=tf.constant([state_values], tf.float32), features=scores
        )

    outputs = {"now": values([1, 2, 99], [3, 2, 99], [1, 4, 99]), "next": values([0] * 3, [0] * 3, [10, 99, 99])}
    batch = dlm.Batch("now", None, None, tf.constant([1.0]), tf.constant([0.5]), "next", None, tf.ones(1))
    inputs = (lambda name, training=False: outputs[name], lambda _: values([3, 5, 0], [7, 1, 0], [0] * 3), batch, None)
    penalty = 4 * 0.1 * np.log(2)
    cloning = 3
    # The Q targets are the next token's V, 4, and 1 + 0.5 * 10. The V targets are 3 and 1.
    q_errors = (3**2 + 1**2 + 4**2 + 4**2) / 2
    v_errors = 0.75 * 2**2 + 0.25 * 3**2
    assert float(ILQLLoss(0.75, 0.1)(*inputs)[0]) == pytest.approx((q_errors + v_errors + penalty + cloning) / 2)
    q_errors = (4**2 + 2**2 + 4**2 + 4**2) / 2  # with λ = 0.5, the first target is the mean of 4 and 6
    assert float(ILQLLoss(0.75, 0.1, 0.5)(*inputs)[0]) == pytest.approx((q_errors + v_errors + penalty + cloning) / 2)
    assert float(TokenReturnLoss(0.1)(*inputs)[0]) == pytest.approx(((0 + 4 + 1 + 1) / 2 + penalty + cloning) / 2)


@pytest.mark.parametrize(
    ("method", "lowest", "highest"),
    [
        slow("cloning", 0.1, 0.45),
        slow("filtered_cloning", 0.7, 1),
        slow("monte_carlo", 0.9, 1),
        slow("ilql", 0.9, 1),
        slow("online", 0.7, 1),  # a clone too, and no values steer it past what this tiny model can fit
    ],
)
def test_each_baseline_learns_from_chat_logs(tiny_model, tmp_path, capsys, method, lowest, highest):
    """The best third of the logs opens with 'red'. Cloning copies that share, and the others find the reason."""

    def chat(first, later):
        messages = [*user("open"), {"role": "assistant", "content": first}]
        messages += [*user("door"), {"role": "assistant", "content": later}] * 3
        return {"messages": messages, "reward": first == "red"}

    records = [chat(first, later) for first in ("red", "blue", "north") for later in ("red", "south")]
    settings = {
        "TransformerEncoder.model_name": tiny_model("llama"),
        "Runner.dataset": written(tmp_path / "chats.jsonl", records),
        "create_environment.name": "Password-v0",
        "Decoding.max_new_tokens": 2,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 800,
        "Runner.evaluation_episodes": 64,
        "Adam.learning_rate": 5e-3,
    }
    train(tmp_path / "run", settings, [f"dialogue/{method}.gin"])
    assert lowest <= rows(tmp_path / "run")[-1]["eval_return"] <= highest
    if method == "ilql":
        clone = evaluated(tmp_path / "run", capsys, "--gin_bindings=Decoding.beta = 0")
        assert 0.1 < json.loads(clone.out)["mean_return"] < 0.55
        assert main(["export", f"--base_dir={tmp_path / 'run'}", f"--output={tmp_path / 'model'}"]) == 1
        assert "dialogue/online.gin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "marks", "expected"),
    [
        ({"reward": 2}, [{}, {}], [0, 2]),
        ({"rewards": [1, 2]}, [{}, {}], [1, 2]),
        ({}, [{"Reward": 3}, {}], [3, 0]),
        ({"reward": 1}, [{"reward": 3}, {}], "more than one place"),
        ({"rewards": [1]}, [{}, {}], "should have 2 items"),
    ],
)
def test_a_chat_has_its_rewards_in_one_of_three_places(tmp_path, fields, marks, expected):
    messages = [each for mark in marks for each in (*user("go"), {"role": "assistant", "content": "red", **mark})]
    episodes = read_episodes(written(tmp_path / "chat.jsonl", [{"messages": messages, **fields}]))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            next(episodes)
    else:
        assert next(episodes).rewards == expected


@pytest.mark.full
def test_lmrl_gyms_files_train_without_an_environment_and_resume_exactly(tmp_path, capsys):
    steps = [
        {"state": "Walls: up.\n", "action": "move left\n", "reward": -1, "done": False},
        {"state": "Walls: down.\n", "action": "move up\n", "reward": 0, "done": True},
    ]
    files = ["dialogue/ilql.gin", "dialogue/small_decoder.gin"]
    settings = {"Runner.dataset": written(tmp_path / "maze.jsonl", [steps] * 10), "Runner.training_steps": 100}
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        train(tmp_path / name, settings | {"Runner.num_iterations": iterations}, files)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    policy = dlm.load_policy(tmp_path / "cut")
    assert [policy.act(step["state"]) for step in steps] == ["move left", "move up"]
    loss = json.loads(evaluated(tmp_path / "cut", capsys).out)["loss"]
    assert loss == pytest.approx(rows(tmp_path / "cut")[-1]["eval_loss"]) and loss < 0.5


@pytest.mark.full
@pytest.mark.parametrize("game", GAMES)
def test_each_game_trains_with_each_baseline_after_one_collect(tmp_path, game):
    task = {"create_environment.name": f"dopamine_lm/{game}-v0", "Runner.max_steps_per_episode": 4}
    data = tmp_path / "data"
    assert main(["collect", *flags(task), "--scripted", "--epsilon=0.3", "--episodes=4", f"--output={data}"]) == 0
    brief = {
        "Runner.dataset": str(data),
        "TransformerEncoder.model_name": "random:16x1",
        "Lora.rank": 4,
        "DQNAgent.jit_compile": False,
        "DQNAgent.batch_size": 2,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 2,
        "Runner.evaluation_episodes": 1,
    }
    for method in BASELINES:
        train(tmp_path / method, task | brief, [f"dialogue/{method}.gin", "dialogue/small_decoder.gin"])
        (row,) = rows(tmp_path / method)
        assert row["loss"] > 0 and row["eval_episodes"] == 1 and row["eval_length"] >= 1


@pytest.mark.full
def test_a_sweep_trains_agents_that_write(tmp_path):
    settings = ["--gin_files=dialogue/online.gin", *flags(QUESTIONS)]
    assert main(["sweep", f"--base_dir={tmp_path / 'sweep'}", *settings, "--seeds=0,1"]) == 0
    losses = {rows(path.parent)[-1]["loss"] for path in tmp_path.rglob("metrics.jsonl")}
    assert len(losses - {None}) == 2


@pytest.mark.full
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_a_hub_model_is_a_partner(tmp_path, model):
    settings = ["create_environment.kwargs = {'partner': @ModelPartner()}", f"ModelPartner.model_name = {model!r}"]
    settings += bindings(QUESTIONS | {"ModelPartner.max_new_tokens": 6, "Runner.training_steps": 2})
    dlm.train(tmp_path, ONLINE, settings)
    assert "ModelPartner.revision = '" in (tmp_path / "config.gin").read_text()
    dlm.load_gin_configs((), settings)
    env = dlm.create_environment()
    answers = [(env.reset(seed=0), env.step("Is it an animal?")[0])[1] for _ in range(2)]
    assert answers[0] == answers[1] and answers[0].lower().startswith(("yes", "no"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"create_environment.name": "dopamine_lm/Maze-v0"}, "Text action space.*dopamine_lm/WrittenMaze-v0"),
        ({"create_environment.name": "dopamine_lm/TextNav-v0"}, "lists its actions.*dopamine_lm/WrittenTextNav-v0"),
        ({"create_environment.kwargs": {"partner": "gpt2"}}, "@ModelPartner"),
        ({"TransformerEncoder.model_name": "random:20x2"}, "like 'random:64x2'"),
        ({"DQNAgent.loss": "@QLearningLoss"}, "cannot train Lora"),
        ({"DQNAgent.loss": "@ILQLLoss"}, "Use dialogue/ilql.gin"),
        ({"DQNAgent.loss": "@SupervisedLoss", "DQNAgent.head": "@TurnHead"}, "needs a Runner.dataset"),
        ({"DQNAgent.loss": "@PathConsistencyLoss", "DQNAgent.head": "@TurnHead"}, "is for one turn"),
        ({"DQNAgent.head": "@TurnHead"}, "with a TurnCritic. Use dialogue/online.gin"),
        ({"DQNAgent.loss": "@ILQLLoss", "DQNAgent.head": "@TokenCritic"}, "ILQLLoss needs a Runner.dataset"),
        ({"DQNAgent.memory": "@TextMemory"}, "reads its own context"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, QUESTIONS | changes, ONLINE)


def test_the_random_decoder_has_the_weights_that_stored_runs_rely_on():
    model = LanguageModel(TransformerEncoder(BYTES, use=Use.ADAPT).backbone, 2)
    assert model.tokenizer.plain_tokens("a é") == [64, 220, 127, 102]
    assert whole_logits(model.backbone, [64], [65])[0, :3] == pytest.approx([-1.2185, -1.7125, -0.6304], abs=1e-3)


def test_the_cache_of_adapted_blocks_lasts_until_an_update_and_copies_no_adapter_to_the_host(monkeypatch):
    dlm.load_gin_configs(ONLINE, bindings(QUESTIONS | {"DQNAgent.jit_compile": False}))
    lora = dlm.DQNAgent(dlm.create_environment()).task.network.encoder
    texts = [np.arange(prefix_cache.CHUNK_LENGTH)]
    below = lora.frozen.read(texts)
    adapter = lora.adapters["1/down.b"]
    monkeypatch.setattr(type(adapter), "numpy", lambda _: pytest.fail("an adapter was copied"))
    ((first,),) = lora.tops["adapters"].read(texts, below)
    assert lora.tops["adapters"].read(texts, below)[0][0] is first
    adapter.assign_add(tf.ones_like(adapter) * tf.range(16.0))
    assert (lora.tops["adapters"].read(texts, below)[0][0].states != first.states).any()


@pytest.mark.parametrize("config", ["dialogue/online.gin", "generation/lora.gin", "generation/tune.gin"])
def test_a_full_gpu_in_a_token_loop_is_reported_as_such(monkeypatch, config):
    def exhausted(*arguments):
        raise tf.errors.InternalError(None, None, "Failed copying input tensor: Dst tensor is not initialized.")

    monkeypatch.setattr(LoraGenerator, "_plan", exhausted)
    monkeypatch.setattr(TopKGenerator, "_begin", exhausted)
    dlm.load_gin_configs(config, bindings(QUESTIONS | {"DQNAgent.jit_compile": False}))
    if config in ONLINE:
        dqn = dlm.DQNAgent(dlm.create_environment())
        calls = [lambda: dqn.policy.act([dqn.task.new_memory()], None, np.random.default_rng(0))]
    else:
        sampler = PromptSampler(dlm.DQNAgent(PROMPT_SPACES).task, 1)
        calls = [lambda: sampler.complete(["go"], 0)]
        if isinstance(sampler.task.generator, TopKGenerator):
            calls.append(lambda: sampler.task.generator.follow([Completion(np.array([1]), logged=[2])], 1, True))
    for call in calls:
        with pytest.raises(UserError, match=r"Out of memory\. Lower Runner\.num_envs"):
            call()


@pytest.mark.full
def test_a_reply_fits_the_action_spaces_length():
    dlm.load_gin_configs(ONLINE, bindings(QUESTIONS | {"Decoding.max_new_tokens": 16}))
    env = dlm.create_environment()
    env.action_space = gymnasium.spaces.Text(3)
    dqn = dlm.DQNAgent(env)
    memory = dqn.task.new_memory()
    memory.see(TimeStep("go"))
    with pytest.warns(RunWarning, match="cut to 3 characters"):
        replies = dqn.policy.act([memory] * 2, None, np.random.default_rng(0))
    assert max(len(reply.text) for reply in replies) == 3


@pytest.mark.full
def test_the_daily_dialog_example_reads_the_data_sets_own_layout(edited_model, tmp_path):
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        dialogues = (
            "\ufeffGo north ? __eou__ Open the red door . __eou__ Yes . __eou__\r\n\r\nHi . __eou__ Hi . __eou__\r\n"
        )
        (tmp_path / split / f"dialogues_{split}.txt").write_bytes(dialogues.encode())
        (tmp_path / split / f"dialogues_act_{split}.txt").write_text("2 3 4 \n1 \n")
    classifier = edited_model("llama-classifier", id2label={index: f"LABEL_{index}" for index in range(4)})
    tiny_models.edit_weights(classifier, lambda weights: weights | {"score.weight": np.eye(4, 16, dtype=np.float32)})
    brief = {"Runner.num_iterations": 1, "Runner.training_steps": 32, "Runner.evaluation_episodes": 2}
    brief["TransformerEncoder.model_name"] = "distilbert/distilgpt2"
    result = python(CHECKOUT / "examples/daily_dialog.py", tmp_path / "run", tmp_path, classifier, *bindings(brief))
    assert result.returncode == 0 and "dialogue 2 lacks an intent" in result.stderr, result.stderr
    assert result.stdout.startswith("Go north ? <EOU>\n  written: ") and "  real: Yes ." in result.stdout
    assert 0 < rows(tmp_path / "run")[-1]["train_return"] < 1
