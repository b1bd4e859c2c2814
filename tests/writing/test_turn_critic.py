"""Learning across turns: the critic of dialogue/online.gin, and the policy that follows it."""

import json
import re

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from helpers import CHECKOUT, bindings, flags, rows, train

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.core.health import Evidence, diagnose
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.lm.chats import as_reply
from dopamine_lm.networks.distributions import Values
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.health import checks_of_dialogues
from dopamine_lm.writing.lora.advantage import TurnValueLoss, preferences, rarities
from dopamine_lm.writing.lora.store import Turn
from dopamine_lm.writing.lora.turn_critic import Summaries
from dopamine_lm.writing.reading import Reading

ONLINE = ["dialogue/online.gin"]
SMALL = [*ONLINE, "dialogue/small_decoder.gin"]
MAZE = {"create_environment.name": "dopamine_lm/WrittenMaze-v0", "Dialogue.max_turns": 0}
TINY = {
    "TransformerEncoder.model_name": "random:16x1",
    "Decoding.max_new_tokens": 1,
    "DQNAgent.jit_compile": False,
}


class Letters(gymnasium.Env):
    """The second turn pays if the first reply was a letter."""

    observation_space = action_space = gymnasium.spaces.Text(100)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.said = []
        return "write", {}

    def step(self, action):
        self.said.append(action)
        ended = len(self.said) == 2
        return "again", self.prize * (ended and self.said[0].isalpha()), ended, False, {}


def agent_with(episodes, changes=None):
    """Each episode is a list of rewards. Its turns' replies are the tokens 1, 2 and so on."""
    dlm.load_gin_configs(ONLINE, bindings(TINY | (changes or {})))
    agent = dlm.DQNAgent(Letters())
    agent.start_online()
    for rewards in episodes:
        agent.begin(0, TimeStep("write"))
        for turn, reward in enumerate(rewards, 1):
            reply = Completion(agent.recorder.memories[0].tokens, text="a", tokens=[turn], message=as_reply("a"))
            ended = turn == len(rewards)
            agent.observe(0, reply, TimeStep("again", reward=reward, terminal=ended, last=ended))
    return agent


def test_the_critics_loss_on_paper():
    def values(q_values, state_values):
        return Values(tf.constant(q_values)[:, None], state_values=tf.constant(state_values), unit=2.0)

    def online(turns, training):
        assert turns.judge.tolist() == [1, 0]  # the twins that do not judge these turns
        return values([1.0, 4.0], [1.0, 5.0])

    def target(turns):
        assert turns.judge.tolist() == [1, 0]
        return values([0.0, 0.0], [6.0, 9.0]) if turns.parts == "next" else values([3.0, 1.0], [9.0, 9.0])

    turns = Summaries("now", np.array([0, 1]))
    after = Summaries("next", np.array([0, 1]))
    batch = dlm.Batch(turns, None, None, tf.constant([2.0, 2.0]), tf.constant([0.5, 0]), after, None, tf.ones(2))
    _, errors, _ = TurnValueLoss(0.75)(online, target, batch, None)
    # Q misses 2 + 0.5 * 6 by 2 units, and 2 by 1. V is 1 unit below the lagging Q, and 2 above it.
    assert errors.numpy().tolist() == [2**2 + 0.75 * 1**2, 1**2 + 0.25 * 2**2]


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_preferences_on_paper_at_any_size_of_reward(size):
    advantages = size * np.array([2.0, 4, 6, 8, 5])  # whose mean is 5, and deviation 2
    assert preferences(advantages, np.zeros(5), beta=4) == pytest.approx([-6, -2, 2, 4, 0], abs=1e-9)
    assert preferences(np.zeros(5), advantages, beta=4) == pytest.approx([-2, -1, 1, 2, 0], abs=1e-9)


def test_a_rare_reply_counts_for_more_up_to_a_limit_and_a_logged_one_does_not():
    readings = [Reading(None, 0.0, None, -np.log(chance)) for chance in (1, 1 / 4, 1e-9)]
    turns = [Turn(None, 0, reading) for reading in (*readings, None)]
    assert np.exp(rarities(turns)) == pytest.approx([1, 2, np.exp(1.5), 1])


def test_advantages_and_their_episodes_returns_on_paper(monkeypatch):
    changes = {"DQNAgent.gamma": 0.5, "DQNAgent.update_horizon": 2, "AdvantageWeightedLoss.trace_decay": 0.25}
    agent = agent_with([[1, 2, 8]], changes)
    monkeypatch.setattr(agent.task.network, "estimate", lambda turns: [np.full(3, 4.0), np.array([1.0, 0, -1])])
    one_step = np.array([1 + 2, 2 + 2, 8])
    two_steps = np.array([1 + 1 + 1, 2 + 4, 8])
    returns = 0.75 * one_step + 0.25 * two_steps
    expected = ([1, 0, -1] + (returns - 4)) / 2
    advantages, of_episodes = agent.learner.loss.judge(agent.replay, np.arange(3))
    assert advantages == pytest.approx(expected)
    assert of_episodes == pytest.approx(two_steps + np.array([0, 1, 1 + 2]))


@pytest.mark.parametrize(("total", "adapted"), [(2, 2), (6, 4), (17, 5)])
def test_a_third_of_the_blocks_adapt_and_no_fewer_than_in_a_clone(total, adapted):
    dlm.load_gin_configs(ONLINE, bindings(TINY | {"TransformerEncoder.model_name": f"random:16x{total}"}))
    assert dlm.DQNAgent(Letters()).task.network.encoder.num_blocks == adapted


def test_a_twin_learns_nothing_from_the_episodes_that_it_judges():
    agent = agent_with([[0, index % 2] for index in range(12)])
    network = agent.task.network
    batch = agent.replay.transitions(np.arange(24), 1, 1.0)
    judges = network.summaries(batch.observations).judge.reshape(12, 2)
    assert (judges[:, 0] == judges[:, 1]).all()
    assert set(judges[::2, 0]) == set(judges[1::2, 0]) == {0, 1}  # each has lost episodes, and won ones

    slots = np.flatnonzero(judges.ravel() == 0)
    sample = agent.learner.loss._of_critic.read(agent.replay, slots, np.ones(len(slots), np.float32))
    with tf.GradientTape() as tape:
        loss, _, _ = TurnValueLoss(0.7)(network.critic, network.critic, sample.batch, None)
    of_twins = [twin.trainable_variables for twin in network.head.twins]
    judge, learner = map(tf.linalg.global_norm, tape.gradient(loss, of_twins))
    assert judge == 0 < learner


@pytest.mark.full
def test_the_size_of_the_rewards_changes_the_estimates_alone(tmp_path):
    brief = {"Runner.num_iterations": 1, "Runner.training_steps": 192, "Runner.evaluation_episodes": 16}
    samples = []
    for prize in (1, 1024):
        dlm.load_gin_configs(ONLINE, bindings(TINY | brief))
        dlm.Runner(tmp_path / str(prize), create_environment_fn=lambda prize=prize: Letters(prize)).run_experiment()
        samples.append(list(map(json.loads, (tmp_path / f"{prize}/samples.jsonl").read_text().splitlines())))
    assert samples[0][-1]["value"] != 0
    for small, large in zip(*samples, strict=True):
        assert large["completion"] == small["completion"]
        assert (large["value"], large["advantage"]) == pytest.approx((1024 * small["value"], 1024 * small["advantage"]))
    (row,) = rows(tmp_path / "1")
    assert row["train_empty_share"] == np.mean([not line["completion"] for line in samples[0]]) > 0
    assert row["eval_discounted_return"] == pytest.approx(row["eval_return"] * 1.99 / 2)
    assert row["eval_predicted_value"] > 0 and row["eval_cut_share"] > 0.9 and row["eval_empty_share"] < 0.5


@pytest.mark.full
def test_a_run_that_starts_from_another_warms_up_also_after_a_stop(tmp_path):
    def warm_up(name, iterations, start=None):
        brief = {"Runner.num_iterations": iterations, "Runner.training_steps": 16, "Runner.evaluation_episodes": 0}
        dlm.load_gin_configs(ONLINE, bindings(TINY | brief | {"Runner.init_from": start}))
        dlm.Runner(tmp_path / name, create_environment_fn=Letters).run_experiment()
        return int(re.search(r"CosineDecay.warm_up = (\d+)", (tmp_path / name / "config.gin").read_text())[1])

    first = str(tmp_path / "first")
    assert [warm_up("first", 1), warm_up("second", 1, first), warm_up("second", 2, first)] == [0, 512, 512]


def test_a_run_whose_replies_are_mostly_empty_says_so():
    def said(share):
        no_episodes = {"train_episodes": 0, "train_length": None, "train_return": None, "eval_episodes": 0}
        run = Evidence([{"updates": 100, "steps": 100, "train_empty_share": share, **no_episodes}], 100)
        return diagnose(run, checks_of_dialogues()).get("empty", "")

    assert said(0.8).startswith("80% of the replies are empty") and not said(0.2)


@pytest.fixture(scope="module")
def random_play(tmp_path_factory):
    path = tmp_path_factory.mktemp("maze") / "random.jsonl"
    assert main(["collect", *flags(MAZE), "--scripted", "--epsilon=1", "--episodes=100", f"--output={path}"]) == 0
    return {"Runner.dataset": str(path), "Runner.num_iterations": 1, "Runner.evaluation_episodes": 0}


@pytest.mark.full
def test_the_maze_is_learned_by_playing_from_a_clone_of_random_play(random_play, tmp_path):
    briefly = {"Runner.training_steps": 500, "LinearDecay.period": 500}
    train(tmp_path / "clone", MAZE | random_play | briefly, ["dialogue/cloning.gin", "dialogue/small_decoder.gin"])
    settings = {"Runner.init_from": str(tmp_path / "clone"), "Runner.num_iterations": 8}
    train(tmp_path / "run", MAZE | settings | {"Runner.evaluation_episodes": 25}, SMALL)
    last = rows(tmp_path / "run")[-1]
    assert last["untuned_return"] < -60 and last["eval_return"] > -12
    assert last["eval_empty_share"] < 0.02 and last["eval_cut_share"] == 0


@pytest.mark.full
def test_a_run_goes_from_logs_to_play_without_a_fall(random_play, tmp_path):
    train(
        tmp_path / "logs", MAZE | random_play | {"Runner.training_steps": 1000, "Runner.evaluation_episodes": 25}, SMALL
    )
    from_logs = rows(tmp_path / "logs")[-1]["eval_return"]
    assert from_logs > -30  # the logs have -85
    brief = {"Runner.num_iterations": 3, "Runner.training_steps": 480, "Runner.evaluation_episodes": 25}
    for start in ("init_from", "fork_from"):
        train(tmp_path / start, MAZE | brief | {f"Runner.{start}": str(tmp_path / "logs")}, SMALL)
        assert min(row["eval_return"] for row in rows(tmp_path / start)) > 1.5 * from_logs


@pytest.mark.full
def test_a_pretrained_model_learns_a_game_that_pays_at_its_end(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    settings = {
        "create_environment.name": "benchmarks.four_questions:FourQuestions-v0",
        "create_environment.kwargs": {"game": "waiter", "questions": 2},
        "Decoding.max_new_tokens": 4,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 768,
        "Runner.evaluation_episodes": 32,
    }
    train(tmp_path, settings, ONLINE)
    (row,) = rows(tmp_path)
    assert row["untuned_return"] < 0.4 and row["eval_return"] > 0.8
