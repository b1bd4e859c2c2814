"""A server without HTTP, whose requests a test hands over itself."""

import copy
import json

import numpy as np
from gymnasium import spaces
from helpers import all_transitions

import dopamine_lm as dlm
from dopamine_lm.envs.external import ExternalEnv, Server
from dopamine_lm.replay.chunks import live_chunks
from dopamine_lm.serving.actors import Learning, Playing
from dopamine_lm.serving.episodes import Episodes
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import parsed
from dopamine_lm.serving.server import ClientCollector

NUMBER, TEXT = spaces.Box(-np.inf, np.inf, (1,)), spaces.Text(20)


class Served:
    def __init__(self, observation_space=NUMBER, action_space=None, limits=None, **arguments):
        env = ExternalEnv(observation_space, action_space or spaces.Discrete(3))
        self.dqn = dlm.DQNAgent(env, **{"replay_capacity": 400, "gamma": 0.5, **arguments})
        self.limits = limits or Server()
        self.begin_anew()

    def begin_anew(self):
        """Empties replay, and keeps the network."""
        self.agent = self.dqn.online()
        self.playing = Playing(self.dqn.policy, 0.0, keeps_results=True)
        self.learning = Learning(self.agent, ["won"])
        self.episodes = Episodes(self.dqn.task.spec, self.learning, self.playing, self.limits, ["won"])
        self.collector = ClientCollector(self.learning, self.episodes, None)

    def restart(self):
        agent_state, collector_state = copy.deepcopy([self.agent.state(), self.collector.state()])
        chunks = live_chunks(self.agent.replay, ())
        self.begin_anew()
        self.agent.restore(agent_state, chunks)
        self.collector.restore(collector_state)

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
