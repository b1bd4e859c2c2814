"""A run repeats to the bit although a text's encoding depends on its batch. Here it does so on any processor."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SHORT, collecting, run_steps, slow, train
from run_contents import assert_same_run, run_contents
from toy_envs import Toy

from dopamine_lm.text import cache as texts
from dopamine_lm.text.cache import Overlay, TextCache
from dopamine_lm.text.hashing import HashEncoder, hash_vector

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

WORDS = 150  # more than replay and the recent texts hold together, so texts leave the cache and come back
SETTINGS = {
    **SHORT,
    "create_environment.name": "toy/Babble-v0",
    "Runner.num_envs": 4,
    "Runner.num_iterations": 3,
    "Runner.training_steps": 60,
    "DQNAgent.replay_capacity": 24,
    "DQNAgent.encoder": "@HashEncoder",
    "HashEncoder.width": 8,
}
KINDS = {
    "numbered": SETTINGS,
    "listed": {**SETTINGS, "create_environment.kwargs": {"lists_actions": True}, "Combiner.width": 8},
}


class Babble(Toy):
    """Draws its observations, and its lists of actions if it has any, from one vocabulary."""

    observation_space = spaces.Text(99)

    def __init__(self, lists_actions=False):
        self.action_space = spaces.Text(99) if lists_actions else spaces.Discrete(2)
        self.lists_actions = lists_actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._word(), self._info()

    def step(self, action):
        return self._word(), self.np_random.random(), self.np_random.random() < 0.1, False, self._info()

    def _word(self):
        return f"word {self.np_random.integers(WORDS)}"

    def _info(self):
        return {"valid_actions": [self._word(), self._word()]} if self.lists_actions else {}


def encode_by_batch(batch):
    shift = hash_vector(ascii(batch), 8) / 100
    return [(hash_vector(text, 8) + shift, False) for text in batch]


@pytest.fixture(autouse=True)
def encodings_depend_on_the_batch(monkeypatch):
    monkeypatch.setattr(HashEncoder, "prepare_all", staticmethod(encode_by_batch), raising=False)
    monkeypatch.setattr(HashEncoder, "prepares_in_batches", True, raising=False)
    monkeypatch.setattr(texts, "RECENT_TEXTS", 30)


@pytest.mark.parametrize("kind", ["numbered", slow("listed")])
def test_a_resume_is_exact_whatever_a_batch_does_to_a_text(tmp_path, kind):
    train(tmp_path / "whole", KINDS[kind])
    train(tmp_path / "resumed", {**KINDS[kind], "Runner.num_iterations": 2})
    train(tmp_path / "resumed", KINDS[kind])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["numbered", slow("listed")])
def test_evaluation_leaves_no_trace_in_the_texts_of_training(tmp_path, kind):
    train(tmp_path / "much", KINDS[kind])
    train(tmp_path / "none", {**KINDS[kind], "Runner.evaluation_episodes": 0})
    much = run_contents(tmp_path / "much")
    none = run_contents(tmp_path / "none")
    for part in ("policy", "agent", "replay"):
        np.testing.assert_equal(much[part], none[part])


@pytest.mark.full
def test_a_fork_resumes_exactly(tmp_path):
    train(tmp_path / "source", SETTINGS)
    settings = {**SETTINGS, "Runner.fork_from": str(tmp_path / "source")}
    train(tmp_path / "whole", settings, seed=1)
    train(tmp_path / "resumed", {**settings, "Runner.num_iterations": 1}, seed=1)
    train(tmp_path / "resumed", settings, seed=1)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.full
def test_a_run_on_logs_resumes_with_the_same_held_out_figures(tmp_path):
    rng = np.random.default_rng(0)
    with (tmp_path / "logs.jsonl").open("w") as logs:
        for _ in range(20):
            words = [f"word {number}" for number in rng.integers(WORDS, size=9)]
            offers = [words[3:6], words[6:], []]
            episode = {"observations": words[:3], "valid_actions": offers, "actions": [words[3], words[6]]}
            print(json.dumps({**episode, "rewards": [0, 1], "terminated": True}), file=logs)
    settings = {
        "Runner.dataset": str(tmp_path / "logs.jsonl"),
        "Runner.num_iterations": 2,
        "Runner.training_steps": 8,
        "DQNAgent.encoder": "@HashEncoder",
        "HashEncoder.width": 8,
        "Combiner.width": 8,
    }
    train(tmp_path / "whole", settings, ["offline/cql.gin"])
    train(tmp_path / "resumed", {**settings, "Runner.num_iterations": 1}, ["offline/cql.gin"])
    train(tmp_path / "resumed", settings, ["offline/cql.gin"])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize("lists_actions", [False, True])
def test_a_stray_reference_to_a_text_changes_nothing(lists_actions):
    """Such as a traceback's, or a cycle's that the garbage source has not reached."""

    def recent_texts(keeps_states):
        arguments = {"encoder": lambda: HashEncoder(8), "replay_capacity": 24, "exploration": First()}
        agent, source = collecting(lambda: Babble(lists_actions), lanes=4, **arguments)
        kept = []
        for _ in range(60):
            source.step()
            if keeps_states:
                kept += [memory.stack for memory in agent.recorder.memories]
        return agent.task.caches[0].texts.state()

    np.testing.assert_equal(recent_texts(keeps_states=True), recent_texts(keeps_states=False))


class First:
    def choose(self, options, rng):
        return options.allowed.argmax(axis=1)


def test_the_cache_holds_no_more_than_replay_and_saves_nothing_that_replay_has():
    arguments = {"encoder": lambda: HashEncoder(8), "replay_capacity": 100, "exploration": First()}
    agent, source = collecting(lambda: Babble(lists_actions=True), lanes=2, **arguments)
    run_steps(agent, source, 1000)
    cache = agent.task.caches[0].texts
    stored = agent.replay.export_rows("steps", agent.replay.live_rows("steps"))
    assert set(cache._training.held) == set(stored["texts"])
    assert len(cache._training.held_groups) <= len(stored["groups"]["lengths"]) + 2  # and the blank state's
    assert cache.state()["unheld"] is None


def test_an_overlay_encodes_a_long_list_once_and_leaves_no_trace():
    cache = TextCache(None, encode_by_batch)
    trained = cache["trained"]
    before = cache.state()
    doors = tuple(f"door {number}" for number in range(100))  # more than RECENT_TEXTS
    overlay = Overlay(cache, reads_through=True)
    cache.pop_counts()
    for step in range(20):
        with overlay:
            assert cache["trained"] is trained
            cache.group((*doors, f"key {step}"))
    assert cache.pop_counts()[1] == len(doors) + 20
    np.testing.assert_equal(cache.state(), before)
    with Overlay(cache, reads_through=False):
        assert cache["trained"] is not trained
