"""Dopamine, which steps one environment only: `dopamine_agents.py WORK tf|jax`."""

import os
import sys
import types
from unittest import mock

import work

# Dopamine 4.1.2 does not import beside today's libraries. Its DQN and Rainbow use none of what is stood in for.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
for module in ("baselines", "baselines.common", "tensorflow_probability", "tensorflow_probability.substrates"):
    sys.modules[module] = mock.MagicMock()

import tensorflow as tf  # noqa: E402

tf.estimator = types.SimpleNamespace(SessionRunHook=object)

import gin  # noqa: E402
from dopamine.discrete_domains import atari_lib  # noqa: E402


def make_agent(name: str, flavour: str, num_actions: int, job: work.Work) -> object:
    rainbow = name == "pong_rainbow"
    settings = {
        "num_actions": num_actions,
        "update_horizon": 3 if rainbow else 1,
        "min_replay_history": job.random_steps,
        "update_period": work.UPDATE_PERIOD,
        "target_update_period": job.target_update_period,
        "epsilon_train": work.EPSILON,
        "epsilon_decay_period": 1,
    }
    if flavour == "jax":
        from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent
        from dopamine.jax.agents.rainbow.rainbow_agent import JaxRainbowAgent

        gin.parse_config(
            [f"ReplayBuffer.max_capacity = {work.REPLAY_CAPACITY}", f"ReplayBuffer.batch_size = {work.BATCH_SIZE}"]
        )
        gin.parse_config(f"PrioritizedSamplingDistribution.max_capacity = {work.REPLAY_CAPACITY}")
        return (
            JaxRainbowAgent(**settings) if rainbow else JaxDQNAgent(optimizer="rmsprop", loss_type="huber", **settings)
        )

    tf.compat.v1.disable_v2_behavior()
    from dopamine.tf.agents.dqn.dqn_agent import DQNAgent
    from dopamine.tf.agents.rainbow.rainbow_agent import RainbowAgent

    for buffer in ("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer"):
        gin.parse_config(
            [f"{buffer}.replay_capacity = {work.REPLAY_CAPACITY}", f"{buffer}.batch_size = {work.BATCH_SIZE}"]
        )
    session = tf.compat.v1.Session()
    agent = (RainbowAgent if rainbow else DQNAgent)(session, **settings)
    session.run(tf.compat.v1.global_variables_initializer())
    return agent


def speed(name: str, flavour: str) -> None:
    job = work.WORK[name]
    env = atari_lib.create_atari_environment("Pong")
    agent = make_agent(name, flavour, env.action_space.n, job)
    stopwatch = work.Stopwatch(job)
    steps = 0
    action = agent.begin_episode(env.reset())
    while not stopwatch.finished(steps):
        observation, reward, done, _ = env.step(action)
        steps += 1
        if done:
            agent.end_episode(reward)
            action = agent.begin_episode(env.reset())
        else:
            action = agent.step(reward, observation)


if __name__ == "__main__":
    speed(*sys.argv[1:])
