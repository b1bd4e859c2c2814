"""Learning from a data set."""

import json
import math

import numpy as np
import pytest
import tensorflow as tf
import tiny_models
from helpers import (
    SHORT,
    all_transitions,
    bindings,
    collect,
    collecting,
    flags,
    live_slots,
    rows,
    slow,
    source_of,
    train,
)
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.networks.distributions import Values
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.losses import CloningLoss, CQLLoss, ImplicitQLoss, MonteCarloLoss
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.top_k.network import Prefix

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

QUICK = {"Runner.num_iterations": 2, "Runner.training_steps": 256}
METHODS = ("cloning", "filtered_cloning", "monte_carlo", "cql", "implicit")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


# One transition: action 0 of [0, 1], with action 2 forbidden, reward 1 and discount 0.5.
MASK = tf.constant([[True, True, False]])
LN3 = math.log(3)
BATCH = dlm.Batch("now", MASK, tf.constant([0]), *tf.constant([[1.0], [0.5]]), "next", MASK, tf.constant([0.5]))
NOW = tf.constant([[0.0, LN3, 99.0]])  # its softmax gives the logged action 1/4


def network(now, after=None):
    return lambda states, seed, training=False: now if states == "now" else after


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (CloningLoss, math.log(4)),
        (lambda: MonteCarloLoss(cql_weight=2), 0.5 * 1**2 + 2 * math.log(4)),
        (lambda: CQLLoss(cql_weight=2), (1 + 0.5 * 4) - 0.5 + 2 * math.log(4)),
    ],
)
def test_losses_on_paper(loss, expected):
    values = network(Values(NOW), Values(tf.constant([[2.0, 4.0, 99.0]])))
    total, errors, _ = loss()(values, values, BATCH, tf.zeros([2], tf.int64))
    assert errors.numpy() == pytest.approx([expected]) and float(total) == pytest.approx(0.5 * expected)


def test_cloning_corrects_a_prior():
    values = network(Values(NOW, log_prior=tf.math.log([[0.75, 0.25, 0.5]])))
    assert CloningLoss()(values, values, BATCH, tf.zeros([2], tf.int64))[1].numpy() == pytest.approx([math.log(2)])


@pytest.mark.parametrize(("state_value", "expectile_term"), [(1.0, 0.9 * 2**2), (5.0, 0.1 * 2**2)])
def test_implicit_q_learning_on_paper(state_value, expectile_term):
    now = Values(NOW, twins=(NOW, NOW + 1), state_values=tf.constant([state_value]), behaviour_logits=0 * NOW)
    online = network(now, Values(NOW, state_values=tf.constant([4.0])))
    target = network(Values(NOW, twins=(NOW + 7, NOW + 3)))
    _, errors, _ = ImplicitQLoss(0.9, cql_weight=0.5)(online, target, BATCH, tf.zeros([2], tf.int64))
    twin_terms = 0.5 * 3**2 + 0.5 * 2**2 + 2 * 0.5 * math.log(4)  # the target is 1 + 0.5 * 4
    assert errors.numpy() == pytest.approx([expectile_term + twin_terms + math.log(2)])


def two_doors(as_text):
    """Most take the left door for 0.4. Behind the right one, the rarer of two moves wins and the other loses."""
    start, behind, end = ("start", "behind", "end") if as_text else np.eye(3).tolist()
    left, right = ("left", "right") if as_text else (0, 1)
    offers = {"valid_actions": [[right, left]] * 3} if as_text else {}
    short = {"observations": [start, end], "actions": [left], "rewards": [0.4], "terminated": True}
    lost, won = (
        {"observations": [start, behind, end], "actions": [right, move], "rewards": [0, reward], "terminated": True}
        | offers
        for move, reward in ((left, 0), (right, 1))
    )
    return [short] * 70 + [lost] * 30 + [won] * 10


# Only bootstrapping finds the rare win; the best 5% are nothing else.
FIRST_AND_SECOND_MOVE = dict(zip(METHODS, [(0, 0), (1, 1), (0, 1), (1, 1), (1, 1)], strict=True))


@pytest.mark.parametrize(
    ("method", "as_text"),
    [
        case
        for method in METHODS
        for case in (
            (method, False) if method in ("cql", "filtered_cloning") else slow(method, False),
            slow(method, True),
        )
    ],
)
def test_each_method_learns_what_it_should(tmp_path, method, as_text):
    data = two_doors(as_text)
    settings = {**QUICK, "Runner.dataset": write(tmp_path / "data", data), "Adam.learning_rate": 3e-3}
    settings |= {"DQNAgent.encoder": "@HashEncoder", "Combiner.width": 16} if as_text else {"MLP.hidden_sizes": (16,)}
    settings |= {"DQNAgent.target_update_period": 32} if method in ("cql", "implicit") else {}
    settings |= {"Dataset.best_fraction": 0.05} if method == "filtered_cloning" else {}
    train(tmp_path / "run", settings, [f"offline/{method}.gin"])
    policy = dlm.load_policy(tmp_path / "run")
    offer = ["left", "right"] if as_text else None
    moves = []
    for observation in data[-1]["observations"][:2]:
        moves.append(int(policy.q_values(observation, offer).argmax()))
        policy.act(observation, offer and ["right"])
    assert tuple(moves) == FIRST_AND_SECOND_MOVE[method]
    last = rows(tmp_path / "run")[-1]
    assert (last["steps"], last["updates"], last["eval_return"]) == (512, 512, None)
    if method == "cloning":  # of the 15 held-out moves, 4 go right at the start and 1 behind the door
        drawn = [(policy.reset(), policy.act(data[0]["observations"][0], offer))[1] for _ in range(300)]
        assert drawn.count(data[0]["actions"][0]) / 300 == pytest.approx(7 / 11, abs=0.12)
        again = dlm.evaluate(tmp_path / "run")
        assert last["eval_agreement"] == again["agreement"] == 10 / 15 and last["eval_loss"] == again["loss"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Taxi-v4", {"stack_size": 2}), ("Blackjack-v1", {}), ("dopamine_lm/TextNav-v0", {"encoder": "hash"})],
)
def test_a_collected_episode_reaches_replay_as_it_would_online(tmp_path, name, arguments):
    from dopamine_lm.text.hashing import HashEncoder

    arguments = {"update_horizon": 3, **{key: HashEncoder if v == "hash" else v for key, v in arguments.items()}}
    collect(tmp_path / "data", 1, *flags({"create_environment.name": name, "Runner.max_steps_per_episode": 9}))
    logged = json.loads((tmp_path / "data").read_text())

    def create_env():
        env = dlm.create_environment(name)
        reset = env.reset
        first_seed = derive_seed(0, "collect")
        env.reset = lambda seed: reset(seed=first_seed)
        return env

    online, source = collecting(create_env, max_steps=9, **arguments)
    for action in logged["actions"]:
        offered = source.lanes.newest[0].valid_actions
        ours = offered.index(action) if offered else action
        online.observe(0, ours, source.lanes.step([ours])[0])
    offline = source_of(
        create_agent_fn=lambda sess, env, summary_writer: dlm.DQNAgent(env, **arguments),
        create_environment_fn=create_env,
        dataset=tmp_path / "data",
    ).agent
    pairs = zip(*(tf.nest.flatten(all_transitions(agent)) for agent in (online, offline)), strict=True)
    assert len(online.replay) == len(logged["actions"]) and all(np.array_equal(*pair) for pair in pairs)


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """Settings for a run on random play, and that run."""
    folder = tmp_path_factory.mktemp("cartpole")
    collect(folder / "data", 30, "--gin_files=classic/dqn.gin")
    settings = {**QUICK, "create_environment.name": "CartPole-v1", "MLP.hidden_sizes": (16,)}
    settings |= {"Runner.dataset": str(folder / "data"), "Runner.evaluation_episodes": 2}
    train(folder / "run", settings, ["offline/implicit.gin"])
    return settings, folder / "run"


@pytest.mark.full
def test_a_run_continues_exactly_and_only_with_its_data(cartpole, tmp_path):
    settings, whole = cartpole
    train(tmp_path / "run", settings | {"Runner.num_iterations": 1}, ["offline/implicit.gin"])
    (tmp_path / "other").write_text((whole.parent / "data").read_text().split("\n", 1)[1])
    with pytest.raises(UserError, match="made with another data set"):
        dlm.train(tmp_path / "run", (), bindings({"Runner.dataset": str(tmp_path / "other")}))
    with pytest.raises(UserError, match=r"Runner\.dataset: was '.*', now None"):
        dlm.train(tmp_path / "run", (), "Runner.dataset = None")
    (tmp_path / "moved").write_bytes((whole.parent / "data").read_bytes())
    dlm.train(tmp_path / "run", (), bindings({"Runner.num_iterations": 2, "Runner.dataset": str(tmp_path / "moved")}))
    assert_same_run(tmp_path / "run", whole)
    assert rows(whole)[-1]["eval_episodes"] == 2


def test_an_online_run_starts_from_an_offline_one_and_a_run_collects(cartpole, tmp_path):
    _, offline = cartpole
    settings = {**SHORT, "create_environment.name": "CartPole-v1", "MLP.hidden_sizes": (16,)}
    train(tmp_path / "run", settings | {"Runner.init_from": str(offline), "DQNAgent.min_replay_history": 999})
    before, after = (RunFolder(run).checkpoints.policy("latest")[1] for run in (offline, tmp_path / "run"))
    layers = [name for name in after if not name.startswith("scaling/")]  # the statistics go on adapting
    assert len(layers) == 6 and all(np.array_equal(after[name], before[name]) for name in layers)
    collect(tmp_path / "data", 1, f"--base_dir={offline}")
    logged = json.loads((tmp_path / "data").read_text())
    policy = dlm.load_policy(offline)
    assert logged["actions"] == [policy.act(observation) for observation in logged["observations"][:-1]]


def test_data_larger_than_replay_capacity_is_kept_whole(cartpole, tmp_path):
    settings, _ = cartpole
    with pytest.warns(RunWarning, match="replay_capacity.*takes the data set's size"):
        changes = {"DQNAgent.replay_capacity": 10, "Runner.num_iterations": 1, "Runner.training_steps": 1}
        train(tmp_path, settings | changes, ["offline/cloning.gin"])
    replay = RunFolder(tmp_path).resume().training()["agent"]["replay"]
    everything = Dataset(settings["Runner.dataset"]).split(holds_out=False)[0].transitions
    assert (replay["first_window"], replay["window_count"]) == (0, everything)


def test_data_larger_than_the_memory_is_refused_with_the_sizes_and_the_advice_that_fits(
    cartpole, tmp_path, monkeypatch
):
    monkeypatch.setattr("dopamine_lm.replay.buffer._BYTES_PER_ROW", 10**15)
    with pytest.raises(UserError, match=r"this machine has [\d,.]+ GB\. Replay holds the whole data set"):
        train(tmp_path, cartpole[0], ["offline/cloning.gin"])


POLE = {"observations": [[0] * 4] * 2, "actions": [1], "rewards": [1], "terminated": False}


@pytest.mark.parametrize(
    ("record", "changes", "message"),
    [
        (POLE | {"actions": [2]}, {}, r"line 2: the field actions\[0\]: 2 is not an action; they are .* 0 to 1"),
        (POLE | {"valid_actions": [[0], [0]]}, {}, r"line 2: .* 1 is not among valid_actions\[0\]"),
        (POLE | {"observations": [[0] * 4, [0]]}, {}, r"line 2: the field observations\[1\]: .* shape \(1,\)"),
        (POLE | {"observations": [[0] * 4, [None] * 4]}, {}, r"observations\[1\]: .*NaN"),
        (POLE | {"observations": [[0] * 4, [10**400] * 4]}, {}, r"line 2: the field observations\[1\]"),
        ({"from_state": "a", "action": "b"}, {}, "line 2: the record has no reward"),
        (POLE, {"DQNAgent.loss": "@ImplicitQLoss"}, "Set DQNAgent.head = @ImplicitHead"),
        (POLE, {"DQNAgent.head": "@ImplicitHead"}, "cannot train an ImplicitHead"),
        (POLE, {"DQNAgent.loss": "@CloningLoss", "QHead.distribution": "@Quantiles"}, "works on plain values"),
    ],
)
def test_what_does_not_fit_is_named_before_training(tmp_path, record, changes, message):
    settings = {"create_environment.name": "CartPole-v1", "Runner.dataset": write(tmp_path / "data", [POLE, record])}
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", settings | changes, ["offline/cql.gin"])
    assert not list(tmp_path.glob("run/checkpoints/*"))


TOKENS = {**QUICK, "Runner.num_envs": 16, "Decoding.max_new_tokens": 3, "TokenHead.hidden_sizes": (16,)}


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "family"), [*((method, "gpt2") for method in ("ilql", *METHODS)), ("ilql", "t5-generator")]
)
def test_each_method_learns_tokens(tiny_model, tmp_path, config, family):
    counts = {("go", "red", 1): 30, ("go", "blue", 0): 60, ("open", "door", 1): 30, ("open", "north", 0): 60}
    data = [
        dict(zip(("prompt", "completion", "reward"), key, strict=True)) for key in counts for _ in range(counts[key])
    ]
    settings = {**TOKENS, "TransformerEncoder.model_name": tiny_model(family), "Adam.learning_rate": 1e-2}
    settings |= {"DQNAgent.target_update_period": 32} if config in ("ilql", "cql", "implicit") else {}
    settings |= {"Runner.dataset": write(tmp_path / "data", data), "Decoding.top_k": len(tiny_models.WORDS)}
    iterations = 2 if family == "gpt2" else 6  # a random T5 barely tells the two prompts apart
    settings |= {"Runner.num_iterations": iterations, "LinearDecay.period": iterations * QUICK["Runner.training_steps"]}
    train(tmp_path / "run", settings, ["generation/tune.gin"] * (config != "ilql") + [f"offline/{config}.gin"])
    completions = dlm.load_policy(tmp_path / "run").generate(["go", "open"] * 400, seed=0)
    for texts, rewarded, other in ((completions[::2], "red", "blue"), (completions[1::2], "door", "north")):
        firsts = [text.split(" ")[0] for text in texts]
        if config == "cloning":
            assert [texts.count(other) / 400, texts.count(rewarded) / 400] == pytest.approx([2 / 3, 1 / 3], abs=0.1)
        else:
            assert firsts.count(rewarded) > 340
    if config == "ilql":
        cloned = dlm.load_policy(tmp_path / "run").generate(["go"] * 400, beta=0, seed=0)
        assert [cloned.count("blue") / 400, cloned.count("red") / 400] == pytest.approx([2 / 3, 1 / 3], abs=0.1)
    again = dlm.evaluate(tmp_path / "run")
    assert again["loss"] == rows(tmp_path / "run")[-1]["eval_loss"] > 0


@pytest.mark.full
def test_a_dialogue_is_one_episode_and_a_logged_token_is_always_a_candidate(tiny_model, tmp_path):
    turns = {"observations": ["go", "the door", "end"], "actions": ["red blue", "north south open the"]}
    dataset = write(tmp_path / "data", [turns | {"rewards": [2, 3], "terminated": True}])
    settings = {**TOKENS, "TransformerEncoder.model_name": tiny_model("gpt2"), "Decoding.top_k": 2}
    dlm.load_gin_configs("offline/ilql.gin", bindings(settings | {"DQNAgent.update_horizon": 1}))
    with pytest.warns(RunWarning, match="1 logged completions are longer than Decoding.max_new_tokens"):
        agent = source_of(dataset=dataset, num_envs=2).agent
    batch = all_transitions(agent)
    sampler = PromptSampler(agent.task, 1)
    prefixes = Prefix(**{name: stack[:, 0] for name, stack in batch.observations.items()})
    taken = [tiny_models.WORDS[int(token)] for token in prefixes.candidates[range(6), batch.actions]]
    assert taken == ["red", "blue", "[END]", "north", "south", "open"]
    assert batch.rewards.tolist() == [0, 0, 2, 0, 0, 3] and batch.discounts.tolist() == [1] * 5 + [0]
    (sampled,) = sampler.complete(["go\nred blue\nthe door\n"], 0, for_replay=True)
    assert prefixes.context[3] == pytest.approx(sampled.prefixes[0]["context"], abs=1e-5)


def test_logged_rewards_are_clipped_for_the_learner_if_asked(tmp_path):
    episode = {"observations": [[0], [1], [2]], "actions": [0, 1], "rewards": [5, -0.5], "terminated": True}
    dataset = write(tmp_path / "data", [episode])
    for clips, expected in ((True, [1, -0.5]), (False, [5, -0.5])):
        agent = source_of(dataset=dataset, clip_rewards=clips).agent
        assert all_transitions(agent).rewards.tolist() == expected


def token_source(model, path, records):
    settings = {**TOKENS, "TransformerEncoder.model_name": model, "Decoding.top_k": 2, "DQNAgent.update_horizon": 1}
    dlm.load_gin_configs(
        "offline/ilql.gin", bindings(settings | {"DQNAgent.jit_compile": False, "Dataset.held_out_fraction": 0.5})
    )
    return source_of(dataset=write(path, records), num_envs=2)


def test_a_cut_dialogue_bootstraps_and_a_word_outside_the_vocabulary_is_reported(tiny_model, tmp_path):
    cut = {"observations": ["go", "the door"], "actions": ["{"], "rewards": [2], "terminated": False}
    with pytest.warns(RunWarning, match="vocabulary lacks some of the") as warnings:
        agent = token_source(tiny_model("gpt2"), tmp_path / "data", [cut]).agent
    assert any("logged completion '{'" in str(each.message) for each in warnings)
    batch = all_transitions(agent)
    sampler = PromptSampler(agent.task, 1)
    assert batch.rewards.tolist() == [0, 2] and batch.discounts.tolist() == [1, 1]
    (next_turn,) = sampler.complete(["go\n{\nthe door\n"], 0, for_replay=True)
    for name, expected in next_turn.prefixes[0].items():
        assert batch.next_observations[name][1, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.full
def test_a_held_out_token_is_not_made_a_candidate(tiny_model, tmp_path):
    words = [word for word in tiny_models.WORDS[4:] for _ in range(2)]
    records = [{"prompt": "go", "completion": word, "reward": 0} for word in words]
    evaluator = token_source(tiny_model("gpt2"), tmp_path / "data", records)._evaluate
    firsts = evaluator._replay.transitions(live_slots(evaluator._replay), 1, 1).observations["candidates"][::2, 0]
    assert len(firsts) == 8 and (firsts == firsts[0]).all()
    metrics = evaluator(range(1), None, lambda: None).metrics
    assert 6 / 16 <= metrics["outside_top_k"] <= 1 - metrics["agreement"]
