"""Joins the HTTP thread to an agent that trains, or to a stored policy."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

from dopamine_lm.config import settings
from dopamine_lm.config.parts import bound_arguments
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.runner import Runner
from dopamine_lm.envs.external import Server
from dopamine_lm.errors import UserError
from dopamine_lm.runs.stopping import StopSignals
from dopamine_lm.serving.actors import Learning, Playing
from dopamine_lm.serving.episodes import Episodes
from dopamine_lm.serving.front import HttpFront
from dopamine_lm.serving.listener import Listener
from dopamine_lm.training.trainer import AgentTraining


class ClientCollector:
    """Takes the place of the lanes. A step gathers a batch of requests while the agent learns, and then answers it."""

    def __init__(self, learning: Learning, episodes: Episodes, front: HttpFront) -> None:
        self._learning, self._episodes, self._front = learning, episodes, front

    def step(self) -> None:
        with self._learning.agent.learning():  # the answers wait for its end, so clients cannot outrun the learner
            calls = self._front.receive()
        self._episodes.answer(calls)
        self._front.send(calls)

    def metrics(self) -> dict[str, int]:
        expired, self._episodes.expired = self._episodes.expired, 0
        return {"expired_episodes": expired}

    def state(self) -> dict[str, Any]:
        return {"open_lanes": sorted(self._learning.lanes), "expired": self._episodes.expired}

    def restore(self, state: dict[str, Any]) -> list[str]:
        self._episodes.expired = state["expired"]
        for lane in state["open_lanes"]:
            self._learning.cut(lane)
        return [f"{len(state['open_lanes'])} episodes were open, and count as cut"] if state["open_lanes"] else []


def train_on_clients(runner: Runner, listener: Listener) -> None:
    if bound_arguments(DQNAgent, "longest_random_repeat")["longest_random_repeat"] > 1:
        raise UserError("DQNAgent.longest_random_repeat needs lanes that step together. Set it to 1 for a server.")
    runner.run_served(functools.partial(_training, listener), lambda: Server().declared_env())


def serve_policy(policy: Policy, listener: Listener) -> None:
    limits, playing = Server(), Playing(policy, epsilon=0.0, keeps_results=False)
    settings.report_idle_bindings()
    episodes = Episodes(policy.task.spec, playing, playing, limits, ())
    front = HttpFront(listener, limits, lambda: {"training": False, "open_episodes": len(episodes)})
    with StopSignals() as signals, front.running():
        _announce(listener, limits)
        while not signals.received:
            calls = front.receive()
            episodes.answer(calls)
            front.send(calls)
    raise signals.pop_exception()


def _training(
    listener: Listener, dqn: DQNAgent, clip_rewards: bool, info_keys: Sequence[str], resources: contextlib.ExitStack
) -> AgentTraining:
    agent, limits = dqn.online(clip_rewards, call_sizes=[1, 2, 4, 8]), Server()
    learning, playing = Learning(agent, info_keys), Playing(dqn.policy, dqn.epsilon_eval, keeps_results=True)
    if learning.most_lanes < limits.max_episodes:
        reason = f"DQNAgent.replay_capacity has room for {learning.most_lanes} open episodes"
        if not learning.most_lanes:
            raise UserError(f"{reason}. Raise it.")
        settings.report_ignored("Server", ["max_episodes"], reason)
        limits.max_episodes = learning.most_lanes
    episodes = Episodes(agent.task.spec, learning, playing, limits, info_keys)
    front = HttpFront(
        listener, limits, lambda: {"training": True, "open_episodes": len(episodes), "steps": agent.steps}
    )
    resources.enter_context(front.running())
    _announce(listener, limits)

    def evaluation(*_: Any) -> Evaluation:
        results, playing.results = playing.results, []
        return Evaluation(results, {}, {})

    collector = ClientCollector(learning, episodes, front)
    return AgentTraining(agent, collector, evaluation, more_metrics=collector.metrics)


def _announce(listener: Listener, limits: Server) -> None:
    print(f"Listening on {listener.url}, for up to {limits.max_episodes} open episodes.", file=sys.stderr, flush=True)
