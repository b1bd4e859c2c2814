"""The logs that we and d3rlpy learn from, and the true returns of a policy. It needs only NumPy and Gymnasium."""

import sys
from pathlib import Path

import gymnasium
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
import own_units  # noqa: F401  (registers them)

GAMMA = 0.99
EPISODES = 300
_LAST_STEP = 600  # of an episode without a time limit, where the discount is 0.002


def _scripted(env, observation):
    return env.unwrapped.scripted_action()


def _towards_the_pole(env, observation):
    return int(observation[2] + 0.3 * observation[3] > 0)


def _with_the_swing(env, observation):
    return 2 * int(observation[5] > 0)


# For each: the environment, its rule, and the shares of random actions of which an episode has one.
PROBLEMS = {
    "inventory": ("Inventory-v0", _scripted, [0.2]),
    "cartpole": ("CartPole-v1", _towards_the_pole, [0.4, 0.6, 0.8, 1.0]),
    "bearing": ("Bearing-v0", _scripted, [0.2]),
    "acrobot": ("Acrobot-v1", _with_the_swing, [0.2, 0.4, 0.6, 0.8]),
}


def write_logs(problem, seed, path):
    name, rule, epsilons = PROBLEMS[problem]
    env = gymnasium.make(name, disable_env_checker=True)
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=100_000 * (1 + seed) + episode)
        epsilon = rng.choice(epsilons)
        terminated = truncated = False
        while not (terminated or truncated):
            action = int(rng.integers(env.action_space.n)) if rng.random() < epsilon else rule(env, observation)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated and not terminated))
            observation = following
    columns = map(np.array, zip(*rows, strict=True))
    np.savez(path, **dict(zip(("observations", "actions", "rewards", "terminals", "timeouts"), columns, strict=True)))


def true_returns(problem, act_batch, episodes=200, beyond_the_limit=True):
    """Returns the mean return, the discounted one, and the discounted one if the time limit is taken away."""
    name = PROBLEMS[problem][0]
    envs = [gymnasium.make(name, disable_env_checker=True).unwrapped for _ in range(episodes)]
    observations = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    rewards = np.zeros((_LAST_STEP, episodes))
    playing = np.arange(episodes)
    limit = gymnasium.spec(name).max_episode_steps
    for step in range(_LAST_STEP if beyond_the_limit else limit):
        has_ended = np.zeros(episodes, bool)
        for lane, action in zip(playing, act_batch(observations[playing]), strict=True):
            observations[lane], rewards[step, lane], has_ended[lane], _, _ = envs[lane].step(int(action))
        playing = playing[~has_ended[playing]]
        if not len(playing):
            break
    means = rewards.mean(axis=1)
    discounted = means * GAMMA ** np.arange(_LAST_STEP)
    return {"return": means[:limit].sum(), "discounted": discounted[:limit].sum(), "unlimited": discounted.sum()}
