"""The agent that scores listed actions from tokens."""

import functools

import numpy as np
import pytest
from helpers import CHECKOUT, SHORT, bindings, collecting, q_values, rows, seen, train
from run_contents import assert_same_run
from toy_envs import Bandit, Menu

import dopamine_lm as dlm
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.text.reader.network import Reader
from dopamine_lm.text.reader.tokens import TOKEN_WIDTH
from dopamine_lm.utils.padding import PADDING


@pytest.fixture
def reading(tiny_model):
    def agent_of(create_env=Menu, family="bert", settings=None, **arguments):
        dlm.load_gin_configs([], bindings({"TransformerEncoder.model_name": tiny_model(family), **(settings or {})}))
        quick = {"encoder": functools.partial(Reader, width=8), "jit_compile": False, "min_replay_history": 10**9}
        return collecting(create_env, **quick | arguments)[0]

    return agent_of


def state(agent, text, *actions):
    return [seen(agent.task.new_memory(), TimeStep(text, valid_actions=actions))]


def test_equal_words_are_tied_within_a_state_and_never_across_states(reading):
    agent = reading(family="gpt2")  # it adds no special token
    states = [state(agent, "red door red", "open door"), state(agent, "red blue", "door", "blue red")]
    batch = agent.task.new_store().batch(states)
    red, door, red_again, other_red, blue = batch.words[batch.owners != PADDING]
    assert red == red_again and len({red, door, other_red, blue}) == 4
    is_real = batch.action_owners != PADDING
    assert batch.action_words[is_real].tolist() == [PADDING, door, PADDING, blue, other_red]
    assert batch.action_owners[is_real].tolist() == [0, 0, 64, 65, 65]


@pytest.mark.parametrize("family", ["gpt2", pytest.param("bert", marks=pytest.mark.full)])
def test_a_value_depends_on_word_order_and_not_on_the_rest_of_the_batch(reading, family):
    agent = reading(family=family)
    short = state(agent, "red door blue", "go red", "go blue")
    long = state(agent, "open the blue door\n\n" * 300, *(f"go {'red ' * count}" for count in range(1, 30)), "")
    ended = state(agent, "")
    alone = q_values(agent, short)[0, :2]
    beside = q_values(agent, long, ended, short, long)
    assert np.isfinite(beside).all() and beside[2, :2] == pytest.approx(alone, abs=1e-5)
    assert np.abs(q_values(agent, state(agent, "blue door red", "go red", "go blue"))[0, :2] - alone).min() > 1e-4


@pytest.mark.full
def test_a_text_takes_the_stated_memory_and_too_much_is_refused_before_training(reading, monkeypatch):
    cues = ("red " * 30, "blue " * 30)
    (first,) = state(reading(), cues[0], "go")
    assert first.observations[0].features.nbytes == 32 * 516 == 32 * 4 * (1 + TOKEN_WIDTH)
    monkeypatch.setattr("dopamine_lm.utils.machine_memory.machine_bytes", lambda: 10**9)
    reading(functools.partial(Menu, cues), replay_capacity=10_000)
    with pytest.raises(UserError, match=r"A replay of 100,000 observations needs about .*replay_capacity"):
        reading(functools.partial(Menu, cues), replay_capacity=100_000)


def test_what_it_cannot_read_is_refused(reading):
    with pytest.raises(UserError, match="Reader needs text observations"):
        reading(Bandit)
    with pytest.raises(UserError, match="trainable_layers = 0"):
        reading(settings={"TransformerEncoder.trainable_layers": 1})


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*(exact copies|vocabulary lacks)")
def test_a_run_continues_exactly_and_loads(tmp_path, tiny_model):
    settings = SHORT | {"create_environment.name": "toy/Menu-v0", "TransformerEncoder.model_name": tiny_model("bert")}
    settings |= {"Runner.training_steps": 102, "Reader.width": 8}
    train(tmp_path / "whole", settings, ["text/reader.gin"])
    train(tmp_path / "parts", settings | {"Runner.num_iterations": 1}, ["text/reader.gin"])
    train(tmp_path / "parts", settings, ["text/reader.gin"])
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert dlm.load_policy(tmp_path / "parts").act("red", ["go red", "go blue"]).startswith("go")


@pytest.mark.full
def test_the_config_follows_the_order_of_words_that_it_never_saw(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    settings = {"create_environment.name": "benchmarks.word_order:WordOrder-v0", "Runner.evaluation_episodes": 96}
    settings |= {"create_environment.eval_kwargs": {"split": "dev"}, "Runner.num_iterations": 1}
    train(tmp_path, settings | {"Runner.training_steps": 3008}, ["text/reader.gin"])
    assert rows(tmp_path)[-1]["eval_return"] >= 0.9
