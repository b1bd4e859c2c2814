"""Joins the HTTP thread to an agent that trains, or to a stored policy."""

import contextlib
import functools
import sys
from collections.abc import Sequence

from dopamine_lm.config import settings
from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.runner import ONLY_WITH_LANES, Runner
from dopamine_lm.core.sources import AgentSource
from dopamine_lm.core.task import NoTask, Task
from dopamine_lm.envs.spec import CHATS, stored_spec
from dopamine_lm.errors import Unbound, UserError
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.stopping import StopSignals
from dopamine_lm.serving.actors import Learning, Playing
from dopamine_lm.serving.episodes import Episodes
from dopamine_lm.serving.front import HttpFront
from dopamine_lm.serving.listener import Listener
from dopamine_lm.serving.settings import Server


class ClientSource(AgentSource):
    """Takes the place of the lanes. A step gathers a batch of requests while the agent learns, and then answers it."""

    front: HttpFront

    def __init__(self, agent: DQNAgent, limits: Server, info_keys: Sequence[str]) -> None:
        super().__init__(agent)
        self.learning = Learning(self, info_keys)
        self.playing = Playing(agent.task, agent.epsilon_eval, keeps_results=True)
        self.open_episodes = Episodes(agent.task.spec, self.learning, self.playing, limits, info_keys)

    def step(self) -> None:
        with self.agent.learning():  # the answers wait for its end, so clients cannot outrun the learner
            calls = self.front.receive()
        self.open_episodes.answer(calls)
        self.front.send(calls)

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        """Returns the episodes that clients have played without training, since the last call."""
        results = self.playing.results
        self.playing.results = []
        return Evaluation(results, {}, {})

    def status(self) -> dict[str, int]:
        return {"training": True, "open_episodes": len(self.open_episodes), "steps": self.steps}

    def pop_metrics(self) -> Metrics:
        expired = self.open_episodes.expired
        self.open_episodes.expired = 0
        return super().pop_metrics() | {"expired_episodes": expired}

    def state(self) -> State:
        return {"open_lanes": sorted(self.learning.lanes), "expired": self.open_episodes.expired}

    def restore_state(self, state: State) -> list[str]:
        self.open_episodes.expired = state["expired"]
        for lane in state["open_lanes"]:
            self.learning.cut(lane)
        return [f"{len(state['open_lanes'])} episodes were open, and count as cut"] if state["open_lanes"] else []


def train_on_clients(runner: Runner, listener: Listener) -> None:
    """Trains on what clients send. The environment, if there is one, gives only its spaces."""
    runner.run_on(functools.partial(_build_source, listener))


def serve_policy(task: Task, listener: Listener) -> None:
    limits = Server()
    playing = Playing(task, epsilon=0.0, keeps_results=False)
    settings.report_idle_bindings()
    episodes = Episodes(task.spec, playing, playing, limits, ())
    front = HttpFront(
        listener, limits, lambda: {"training": False, "open_episodes": len(episodes)}, playing.task.chat_model
    )
    with StopSignals() as signals, front.running():
        _announce(listener, limits)
        while not signals.received:
            calls = front.receive()
            episodes.answer(calls)
            front.send(calls)
    raise signals.pop_exception()


def _build_source(listener: Listener, run: Runner) -> ClientSource:
    if run.other_source:
        raise UserError("A server learns from its clients, and takes no Runner.generation or Runner.dataset.")
    settings.report_ignored("Runner", ONLY_WITH_LANES, "clients play the episodes")
    limits = Server()
    agent = _new_agent(run, limits)
    if agent.longest_random_repeat > 1:
        raise UserError("DQNAgent.longest_random_repeat needs lanes that step together. Set it to 1 for a server.")
    agent.start_online(run.clip_rewards, call_sizes=[1, 2, 4, 8])
    source = ClientSource(agent, limits, run.log_info_keys)
    most_lanes = source.learning.most_lanes
    if most_lanes < limits.max_episodes:
        reason = f"DQNAgent.replay_capacity has room for {most_lanes} open episodes"
        if not most_lanes:
            raise UserError(f"{reason}. Raise it.")
        settings.report_ignored("Server", ["max_episodes"], reason)
        limits.max_episodes = most_lanes
    source.front = HttpFront(listener, limits, source.status, source.playing.task.chat_model)
    run.resources.enter_context(source.front.running())
    _announce(listener, limits)
    return source


def _new_agent(run: Runner, limits: Server) -> DQNAgent:
    try:
        return DQNAgent(limits.declared_env() or run.resources.enter_context(run.create_environment_fn()))
    except Unbound:
        with contextlib.suppress(
            NoTask
        ):  # an earlier run may have stored the spaces, and a model that writes needs none
            return DQNAgent(stored_spec.get() or CHATS)
        raise


def _announce(listener: Listener, limits: Server) -> None:
    print(f"Listening on {listener.url}, for up to {limits.max_episodes} open episodes.", file=sys.stderr, flush=True)
