"""A server without HTTP, whose requests a test hands over itself."""

import copy
import json

import numpy as np
from gymnasium import spaces
from helpers import all_transitions

import dopamine_lm as dlm
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.replay.chunks import live_chunks
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import parsed
from dopamine_lm.serving.server import ClientSource
from dopamine_lm.serving.settings import Server

NUMBER = spaces.Box(-np.inf, np.inf, (1,))
TEXT = spaces.Text(20)


class Served:
    def __init__(self, observation_space=NUMBER, action_space=None, limits=None, **arguments):
        env = ExternalEnv(observation_space, action_space or spaces.Discrete(3))
        self.agent = dlm.DQNAgent(env, **{"replay_capacity": 400, "gamma": 0.5, "epsilon_eval": 0.0, **arguments})
        self.agent.start_online()
        self.first_state = copy.deepcopy(self.agent.state())
        self.limits = limits or Server()
        self.begin_anew()

    def begin_anew(self):
        """Empties replay and forgets the steps. It keeps the network, which is slow to compile."""
        self.agent.start_online()
        self.agent.restore(copy.deepcopy(self.first_state), live_chunks(self.agent.replay, ()))
        self.source = ClientSource(self.agent, self.limits, ["won"])
        self.playing = self.source.playing
        self.learning = self.source.learning
        self.episodes = self.source.open_episodes

    def restart(self):
        agent_state, source_state = copy.deepcopy([self.agent.state(), self.source.state()])
        chunks = live_chunks(self.agent.replay, ())
        self.begin_anew()
        self.agent.restore(agent_state, chunks)
        self.source.restore_state(source_state)

    def batch(self, *requests):
        calls = [parsed(route, json.dumps(body).encode()) for route, body in requests]
        self.episodes.answer(calls)
        return [call.answer for call in calls]

    def __call__(self, route, episode="a", **body):
        (answer,) = self.batch((route, {"episode": episode, **body}))
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def rewards(self):
        return sorted(all_transitions(self.agent).rewards.tolist())
