import collections
import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import all_transitions, collecting
from toy_envs import Bandit, Endless, Faulty, Scripted

import dopamine_lm as dlm
from dopamine_lm.core.evaluation import play_episodes
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError
from dopamine_lm.games import maze


def one_after_another(*envs):
    return iter(envs).__next__


def test_replay_and_the_step_count_hold_real_transitions_only():
    agent, source = collecting(one_after_another(Scripted([1] * 2), Scripted([1] * 3)), lanes=2)
    for _ in range(6):
        source.step()
    batch = all_transitions(agent)
    assert agent.steps == len(batch.rewards) == batch.rewards.sum() == 12
    assert (batch.next_observations == batch.observations + 1).all()
    assert source.episodes.count("return") == (batch.discounts == 0).sum() == 5


def test_rewards_of_any_type_are_cast():
    agent, source = collecting(lambda: Scripted([2, True, np.int64(3), np.float64(0.5), np.array([4.0])]))
    for _ in range(5):
        source.step()
    batch = all_transitions(agent)
    assert batch.rewards.tolist() == [2, 1, 3, 0.5, 4]
    assert batch.rewards.dtype == batch.observations.dtype == np.float32


def test_clipping_is_for_the_learner_and_not_for_the_log():
    agent, source = collecting(lambda: Scripted([5, 30]), clip_rewards=True)
    source.step()
    source.step()
    assert all_transitions(agent).rewards.tolist() == [1, 1]
    assert source.episodes.pop_means()["return"] == 35


def test_an_info_dict_that_the_env_reuses_is_read_as_each_episode_left_it():
    class Reusing(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(Scripted([1]))
            self.info = {}

        def reset(self, *, seed=None, options=None):
            self.info["seed"] = seed
            return self.env.reset(seed=seed)[0], self.info

        def step(self, action):
            return *self.env.step(action)[:4], self.info

    agent, _ = collecting(Reusing)
    played = play_episodes(agent.task, Lanes(Reusing, 1, 9), range(3), 0.0)
    assert [episode.last_info["seed"] for episode in played] == [0, 1, 2]


def test_an_observation_buffer_that_the_env_reuses_is_copied():
    buffer = np.zeros(1, np.float32)
    step = Lanes(lambda: Bandit([buffer, buffer]), 1, 10).reset(0, 0)
    buffer += 1
    assert step.observation == 0


def test_evaluation_gives_each_lane_a_quota():
    agent, _ = collecting(Endless)
    lanes = Lanes(one_after_another(Endless(ends_after=1), Endless(ends_after=10)), 2, 100)
    assert np.mean([outcome.score for outcome in play_episodes(agent.task, lanes, range(4), 0.0)]) == 5.5


def test_evaluation_stops_at_the_cap():
    agent, _ = collecting(Endless)
    assert [outcome.length for outcome in play_episodes(agent.task, Lanes(Endless, 2, 7), range(3), 0.0)] == [7] * 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan_reward", "reward is NaN"),
        ("no_reward", "should be one number.*, and is None"),
        ("nan_observation", "holds NaN"),
        ("new_shape", r"shape \(2,\), and its space has \(1,\)"),
        ("text", "does not fit"),
        ("old_gym", "terminated, truncated"),
        ("empty_mask", "allows nothing"),
        ("short_mask", "for each of 2 actions"),
        ("ragged_mask", "for each of 2 actions"),
        ("ended_array", "terminated should be True or False, and is array"),
        ("ended_dict", "terminated should be True or False"),
        ("cut_text", "truncated should be True or False, and is 'False'"),
        ("huge_reward", "that a float can hold"),
        ("huge_observation", "does not fit"),
        ("raises", "ZeroDivisionError"),
    ],
)
def test_a_fault_names_the_env_the_lane_and_the_step(fault, cause):
    lanes = Lanes(one_after_another(Endless(), Faulty(fault)), 2, 100)
    lanes.reset(0, 0)
    lanes.reset(1, 9)
    with pytest.raises(
        (UserError, EnvironmentCrash), match=rf"Faulty, lane 1, step 6 \(step 3 .*seed 9\).*{cause}"
    ) as caught:
        for _ in range(3):
            lanes.step([0, 0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (fault == "raises")


def test_a_close_that_raises_is_named_and_hides_no_other_error():
    closed = []

    class Stuck(Endless):
        def close(self):
            closed.append(self)
            raise OSError("stuck")

    with pytest.raises(EnvironmentCrash, match=r"Stuck, lane 0, step 0.*close raised OSError"):
        Lanes(Stuck, 2, 9).close()
    assert len(closed) == 2
    warning = pytest.warns(RunWarning, match="close raised")
    with warning, pytest.raises(KeyError), contextlib.closing(Lanes(Stuck, 1, 9)):
        raise KeyError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"name": "Breakot"}, "Did you mean 'Breakout'"),
        ({"name": "Joust"}, "two players"),
        ({"name": "no_such_module:Env-v0"}, "no module 'no_such_module'"),
        ({"name": "Pendulum-v1"}, "Pendulum-v1 has a continuous action space"),
        ({"name": "MountainCarContinuous-v0"}, "continuous action space.*Did you mean 'MountainCar-v0'"),
        ({"name": "Pong", "kwargs": {"sticky": False}}, "sticky_actions"),
        ({"name": "Freeway", "kwargs": {"mode": 99}}, r"has no mode 99. It has: \[0, 1"),
        ({"name": "CartPole-v1", "kwargs": {"gravty": 1}}, "gravty"),
        ({"name": "toy/Bandit-v0", "kwargs": {"action_space": spaces.MultiBinary(2)}}, "MultiBinary.*Discrete"),
        ({"name": "toy/Bandit-v0", "kwargs": {"observation_space": spaces.Sequence(spaces.Discrete(2))}}, "Sequence"),
        ({"name": "toy/Bandit-v0", "kwargs": {"action_space": spaces.MultiDiscrete([9] * 9)}}, "387,420,489 comb"),
        ({"name": "pettingzoo.classic:tictactoe_v3"}, "multi-agent.*Wrap it"),
        ({}, "create_environment.name"),
    ],
)
def test_an_unusable_environment_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        Lanes(lambda: dlm.create_environment(**arguments), 1, 10)


def test_the_mazes_optimum_is_the_published_one():
    env = gymnasium.make("dopamine_lm/Maze-v0")

    def best_return(seed):
        paths = collections.deque([[]])
        seen = set()
        while True:
            path = paths.popleft()
            for action in range(4):
                env.reset(seed=seed)
                steps = [env.step(move) for move in [*path, action]]
                if steps[-1][2]:
                    return sum(step[1] for step in steps)
                if steps[-1][0] not in seen:
                    seen.add(steps[-1][0])
                    paths.append([*path, action])

    assert len({env.reset(seed=seed)[0] for seed in range(1000, 1025)}) == len(maze.STARTS) == 25
    assert np.mean([best_return(seed) for seed in range(25)]) == pytest.approx(-6.84)


def test_a_wall_leaves_you_in_place_until_the_hundredth_move():
    env = gymnasium.make("dopamine_lm/Maze-v0")
    text, _ = env.reset(seed=0)
    assert text == "The goal is at row 8, column 6. You are at row 1, column 1. Walls: up, down, left."
    assert [env.step(0)[:4] for _ in range(100)] == [(text, -1, False, False)] * 99 + [(text, -1, False, True)]
