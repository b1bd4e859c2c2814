"""Dopamine's agent protocol, both ways round."""

import os
import signal

import gymnasium
import numpy as np
import pytest
from helpers import SHORT, TESTS, all_transitions, bindings, rows
from run_contents import assert_same_run, run_contents
from toy_envs import Alarm, Bandit, Endless, Scripted

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs import bundles, files

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")


class Recorder:
    """Notes every call, and plays one action."""

    def __init__(self, action=0):
        self.action = action
        self.calls = []

    def begin_episode(self, observation):
        self.calls.append(("begin", self.eval_mode, observation))
        return self.action

    def step(self, reward, observation):
        self.calls.append(("step", reward, observation))
        return self.action

    def end_episode(self, reward):
        self.calls.append(("end", reward))


class Tabular:
    def __init__(self, sess, environment, summary_writer=None):
        self.values = {}
        self.rng = np.random.default_rng(0)

    def begin_episode(self, observation):
        greedy = max((0, 1), key=lambda action: self.values.get((observation, action), 0))
        self.pair = (observation, greedy if self.eval_mode else int(self.rng.integers(2)))
        return np.int64(self.pair[1])

    def step(self, reward, observation):
        raise AssertionError("A bandit's episodes have one step.")

    def end_episode(self, reward):
        if not self.eval_mode:
            self.values[self.pair] = self.values.get(self.pair, 0) + reward

    def bundle_and_checkpoint(self, directory, iteration):
        return {"values": self.values, "rng": self.rng.bit_generator.state, "where": (directory, iteration)}

    def unbundle(self, directory, iteration, bundle):
        self.values = bundle["values"]
        self.rng.bit_generator.state = bundle["rng"]
        return bundle["where"] == (directory, iteration) and os.path.isdir(directory)


def run_foreign(folder, create_agent, create_env=Scripted, **arguments):
    arguments = {"num_iterations": 1, "training_steps": 3, "evaluation_episodes": 1, **arguments}
    dlm.Runner(folder, create_agent, create_env, **arguments).run_experiment()


def two_states():
    return Alarm(Bandit([0, 1], gymnasium.spaces.Discrete(2)))


def test_a_foreign_agent_is_called_as_in_dopamine(tmp_path):
    agent = Recorder()
    run_foreign(tmp_path, lambda *_, summary_writer: agent, lambda: Scripted([5, -0.5]), clip_rewards=True)
    training = [("begin", False, [0]), ("step", 1, [1]), ("end", -0.5), ("begin", False, [100]), ("step", 1, [101])]
    assert agent.calls == [*training, ("end", -0.5), ("begin", True, [0]), ("step", 1, [1]), ("end", -0.5)]
    assert {"steps": 4, "train_episodes": 2, "train_return": 4.5, "eval_return": 4.5}.items() <= rows(tmp_path)[
        0
    ].items()
    with pytest.raises(UserError, match="your own Recorder"):
        dlm.load_policy(tmp_path)
    with pytest.raises(UserError, match="the agent: was Recorder, now our DQNAgent"):
        run_foreign(tmp_path, None)
    with pytest.warns(RunWarning, match="Recorder had no bundle_and_checkpoint"):
        run_foreign(tmp_path, lambda *_, summary_writer: agent, clip_rewards=True, create_env=lambda: Scripted())


def test_a_foreign_agent_learns_and_continues_from_its_bundle(tmp_path):
    arguments = {"num_iterations": 3, "training_steps": 20, "evaluation_episodes": 0, "evaluation_steps": 4}
    run_foreign(tmp_path / "whole", Tabular, two_states, **arguments)
    Alarm.countdown = 30
    with pytest.raises(KeyboardInterrupt):
        run_foreign(tmp_path / "stopped", Tabular, two_states, **arguments)
    assert len(rows(tmp_path / "stopped")) == 1
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="will not restart the run from zero"):
        patch.setattr(Tabular, "unbundle", lambda *arguments: False)
        run_foreign(tmp_path / "stopped", Tabular, two_states, **arguments)
    run_foreign(tmp_path / "stopped", Tabular, two_states, **arguments)
    whole, stopped = (
        dlm.load_metrics(tmp_path / name).drop(columns="steps_per_second") for name in ("whole", "stopped")
    )
    assert whole.equals(stopped) and (whole.eval_return[2], whole.eval_episodes[2]) == (1, 4)


@pytest.mark.parametrize(
    ("agent", "arguments", "message"),
    [
        (object(), {}, "has no begin_episode or step or end_episode"),
        (Recorder(2), {}, "Recorder's choice: 2 is not an action; they are the numbers 0 to 1"),
        (Recorder(None), {}, "Recorder's choice: None is not an action"),
        (Recorder(), {"init_from": TESTS / "fixtures/format_1"}, "init_from cannot set the weights"),
    ],
)
def test_a_foreign_agent_that_does_not_fit_is_named(tmp_path, agent, arguments, message):
    with pytest.raises(UserError, match=message):
        run_foreign(tmp_path, lambda *_, summary_writer: agent, **arguments)


@pytest.mark.full
def test_a_foreign_agent_plays_atari_under_a_config_of_ours_on_one_lane(tmp_path):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 8", "Runner.max_steps_per_episode = 5"]
    dlm.load_gin_configs("atari/dqn.gin", short)
    agent = Recorder()
    with pytest.warns(RunWarning, match="(num_envs|checkpoint_period) has no effect|exact copies"):
        dlm.Runner(tmp_path, lambda *_, summary_writer: agent).run_experiment()
    assert agent.calls[0][2].shape == (84, 84) and len(agent.calls) == (2 + 8) * 6
    assert "Runner.num_envs = 1\n" in (tmp_path / "config.gin").read_text()


def test_a_bundle_comes_back_as_it_was_without_pickle():
    bundle = {(1, "a"): [np.float32(2), None, b"\x00"], 3: {frozenset([4])}, "$array": np.eye(2, dtype=np.int8)}
    assert repr(bundles.decode(files.unpack(files.pack(bundles.encode(bundle, "bundle"))))) == repr(bundle)
    with pytest.raises(UserError, match=r"bundle\['a'\]\[0\] is a range"):
        bundles.encode({"a": [range(3)]}, "bundle")


def opened(folder, env, **settings):
    quick = {name: value for name, value in SHORT.items() if name.startswith("DQNAgent")}
    schedule = {"Runner.training_steps": 100, "Runner.num_iterations": 4, "Adam.learning_rate": 0.01}
    dlm.load_gin_configs([], bindings({**quick, **schedule, "MLP.hidden_sizes": (16,), **settings}))
    return dlm.Runner(folder).open_agent(env.observation_space, env.action_space)


def play_bandit(agent, env, seed):
    action = agent.begin_episode(env.reset(seed=seed)[0])
    reward = env.step(action)[1]
    agent.end_episode(reward)
    return reward


@pytest.mark.full
def test_the_users_loop_trains_logs_saves_and_continues_exactly(tmp_path):
    env = Bandit(action_space=gymnasium.spaces.Discrete(2, start=3))
    with opened(tmp_path / "whole", env) as agent:
        while not agent.finished:
            play_bandit(agent, env, agent.steps)
        agent.eval_mode = True
        assert [play_bandit(agent, env, seed) for seed in range(6)] == [1] * 6 and agent.steps == 400
        with pytest.raises(UserError, match="in use by another process"), opened(tmp_path / "whole", env):
            pass
    assert [(row["steps"], row["train_episodes"]) for row in rows(tmp_path / "whole")][-1] == (400, 100)
    assert [dlm.load_policy(tmp_path / "whole").act([cue]) for cue in (0, 1)] == [3, 4]
    with pytest.raises(UserError, match="block has ended"):
        agent.begin_episode([0])

    with pytest.raises(SystemExit), opened(tmp_path / "stopped", env) as agent:
        while agent.steps < 150:
            play_bandit(agent, env, agent.steps)
        signal.raise_signal(signal.SIGTERM)  # as while the simulator computes
    with opened(tmp_path / "stopped", env) as agent:
        assert agent.steps == 150
        while not agent.finished:
            play_bandit(agent, env, agent.steps)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_in_the_users_loop_a_cut_bootstraps_and_an_ending_does_not(tmp_path):
    with opened(tmp_path, Endless(), **{"DQNAgent.gamma": 0.5, "Runner.clip_rewards": True}) as agent:
        assert agent.begin_episode([1], action_mask=[0, 1]) == 1
        agent.step(7, [2])
        agent.end_episode(0.5, terminal=False, observation=[3])
        agent.begin_episode([4])
        agent.end_episode(-3)
        batch = all_transitions(agent._agent)
    assert (batch.rewards.tolist(), batch.discounts.tolist()) == ([1, 0.5, -1], [0.5, 0.5, 0])
    assert batch.next_observations.ravel().tolist()[:2] == [2, 3]
    assert run_contents(tmp_path)["collector"]["tally"]["return"] == [4.5, 2]


def test_a_mistake_in_the_users_loop_is_named_and_loses_nothing(tmp_path):
    with (
        pytest.raises(UserError, match=r"step 2 of the episode\): the reward is NaN"),
        opened(tmp_path, Endless()) as agent,
    ):
        with pytest.raises(UserError, match="Call begin_episode first"):
            agent.step(0, [1])
        agent.begin_episode([1])
        agent.step(0, [1])
        with pytest.raises(UserError, match="needs the last observation"):
            agent.end_episode(0, terminal=False)
        agent.step(float("nan"), [1])
    with pytest.warns(RunWarning, match="open counts as cut"), opened(tmp_path, Endless()) as agent:
        assert agent.steps == 1
    with (
        pytest.warns(RunWarning, match="num_envs .* your own loop"),
        opened(tmp_path / "b", Endless(), **{"Runner.num_envs": 4}),
    ):
        pass
