import gymnasium
import numpy as np
import pytest
from helpers import all_transitions, collecting
from toy_envs import Endless

import dopamine_lm as dlm
from dopamine_lm.config.statements import shipped_configs
from dopamine_lm.envs import atari
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.errors import RunWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")


def frames(env, seed, actions):
    return np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)]).astype(int)


@pytest.mark.parametrize("name", ["SpaceInvaders", "space_invaders", "ALE/SpaceInvaders-v5"])
def test_an_atari_game_is_a_plain_env_of_single_frames(name):
    env = dlm.create_environment(name)
    frame, _ = env.reset(seed=0)
    assert (frame.shape, frame.dtype, env.action_space.n) == ((84, 84), np.uint8, 6)
    with pytest.raises(ValueError, match="was given 6"):
        env.step(6)


def test_a_users_env_is_not_hidden_by_the_atari_game_of_its_name(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Hangman", gymnasium.envs.registration.EnvSpec("Hangman", Endless))
    assert isinstance(dlm.create_environment("Hangman").unwrapped, Endless)


def test_atari_has_sticky_actions_no_noop_starts_no_fire_and_raw_rewards():
    def play(game, seed, actions, **kwargs):
        env = dlm.create_environment(game, kwargs)
        env.reset(seed=seed)
        steps = [env.step(action) for action in actions]
        return np.array([step[0] for step in steps]), [step[1] for step in steps], steps[-1][4]

    moves = [1, 2, 3] * 30
    assert (play("Breakout", 0, moves)[0] == play("Breakout", 0, moves)[0]).all()
    assert (play("Breakout", 0, moves)[0] != play("Breakout", 1, moves)[0]).any()
    unsticky = [play("Breakout", seed, moves, sticky_actions=False)[0] for seed in (0, 1)]
    assert (unsticky[0] == unsticky[1]).all()
    assert play("Breakout", 0, [0] * 100)[2]["lives"] == 5  # the ball was never served
    assert max(play("SpaceInvaders", 0, [1] * 300)[1]) >= 5


@pytest.mark.parametrize("wrappers", [(), (gymnasium.Wrapper,)], ids=["vector", "wrapped"])
def test_a_lost_life_ends_the_return_and_not_the_game(wrappers):
    def create_env():
        return dlm.create_environment("Breakout", {"terminal_on_life_loss": True}, wrappers=wrappers)

    lanes = Lanes(create_env, 2, 1000)
    steps = [lanes.reset(1, 0)]
    while not steps[-1].last:
        steps.append(lanes.step([None, 1])[1])
    assert list(dict.fromkeys(step.info["lives"] for step in steps[:-1])) == [5, 4, 3, 2, 1]
    assert sum(step.terminal for step in steps) == 5

    agent, source = collecting(create_env)
    while not source.episodes.count("return"):
        source.step()
    batch = all_transitions(agent)
    assert (batch.discounts == 0).sum() == 5
    assert source.episodes.pop_means().items() >= {"return": batch.rewards.sum(), "length": agent.steps}.items()


@pytest.mark.full
@pytest.mark.parametrize("game", sorted(set(atari.games()) - {"Combat", "Joust", "MazeCraze", "Warlords"}))
def test_every_atari_game_steps(game):
    lanes = Lanes(lambda: dlm.create_environment(game), 1, 100)
    lanes.reset(0, 0)
    assert lanes.step([lanes.spec.num_actions - 1])[0].observation.shape == (84, 84)


@pytest.mark.parametrize("config", [name for name in shipped_configs() if name.startswith("atari100k/")])
def test_atari_100k_episodes_start_after_no_ops_that_their_seed_draws(config):
    dlm.load_gin_configs(config, "create_environment.name = 'RoadRunner'")
    env = dlm.create_environment()
    episodes = [frames(env, seed, [3] * 20).tobytes() for seed in (*range(6), 0)]
    assert len(set(episodes)) >= 4 and episodes[0] == episodes[-1]


@pytest.mark.parametrize(("name", "sticky"), [("BreakoutNoFrameskip-v4", False), ("Breakout-v0", True)])
def test_a_gym_era_id_is_the_game_with_that_ids_sticky_actions(name, sticky):
    moves = [1, 2, 3] * 30
    same = dlm.create_environment("Breakout", {"sticky_actions": sticky})
    assert (frames(dlm.create_environment(name), 5, moves) == frames(same, 5, moves)).all()


def test_a_gym_era_id_stays_ale_pys_for_a_program_that_preprocesses_it():
    grey = dlm.create_environment("PongNoFrameskip-v4", wrappers=[gymnasium.wrappers.GrayscaleObservation])
    assert grey.observation_space.shape == (210, 160)
    assert dlm.create_environment("PongNoFrameskip-v4", {"obs_type": "ram"}).observation_space.shape == (128,)
    with pytest.warns(RunWarning, match="none of our Atari preprocessing.*'Pong'"):
        dlm.create_environment("PongNoFrameskip-v4", wrappers=[gymnasium.Wrapper])


@pytest.mark.parametrize("side", [42, 64])
def test_the_screen_is_shrunk_to_any_size_alike_in_every_mode(side):
    env = dlm.create_environment("Freeway", {"sticky_actions": False, "screen_size": side})
    in_turn = dlm.create_environment("Freeway", {"sticky_actions": False, "screen_size": side, "mode": 0})
    seen = frames(env, 0, [1] * 5)
    assert seen.shape[1:] == env.observation_space.shape == (side, side)
    assert np.abs(seen - frames(in_turn, 0, [1] * 5)).max() <= 1


@pytest.mark.parametrize(("side", "message"), [(0, "screen_size"), (4000, "only 210 rows")])
def test_a_screen_size_that_cannot_be_is_refused(side, message):
    with pytest.raises(UserError, match=message):
        dlm.create_environment("Pong", {"screen_size": side})


@pytest.mark.full
def test_modes_difficulties_and_the_full_action_set():
    def play(**kwargs):
        return frames(dlm.create_environment("ALE/Freeway-v5", {"sticky_actions": False, **kwargs}), 0, [1] * 60)

    default = play()
    first_mode = play(mode=0)
    assert np.abs(default - first_mode).max() <= 1  # our own emulator loop and ale-py's, but for rounding
    assert np.abs(play(mode=3) - first_mode).max() > 20 < np.abs(play(difficulty=1) - first_mode).max()
    for kwargs in ({}, {"mode": 1}):
        env = atari.InColour(dlm.create_environment("Freeway", {"full_action_space": True, **kwargs}))
        assert env.action_space.n == len(env.action_names) == 18
        env.reset(seed=0)
        env.step(17)
        assert env.render().shape == (210, 160, 3)


@pytest.mark.full
def test_a_lane_in_another_mode_depends_on_its_seed_alone():
    kwargs = {"mode": 4, "noop_max": 30}
    moves = [1, 2, 3] * 20
    lanes = Lanes(lambda: dlm.create_environment("Breakout", kwargs), 2, 999)
    lanes.reset(0, 1)
    beside = [lanes.reset(1, 7).observation, *(lanes.step([1, move])[1].observation for move in moves)]
    env = dlm.create_environment("Breakout", kwargs)
    assert (frames(env, 7, moves) == beside).all() and (frames(env, 8, moves) != beside).any()
