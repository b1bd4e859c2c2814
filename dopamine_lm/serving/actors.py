"""The two ways to play a client's episode: as experience for the agent, or with a policy that does not learn."""

import abc
import itertools
from collections.abc import Sequence

import numpy as np

from dopamine_lm.core.memory import Memories, Memory
from dopamine_lm.core.policy import EpsilonGreedy, Exploration, Options
from dopamine_lm.core.sources import AgentSource
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import Action, Reply
from dopamine_lm.envs.lanes import EpisodeResult
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.samplers import RolloutSampler

_RENEWALS = 8  # how often the open episodes are looked at, while replay's ring goes round once


class Actor(abc.ABC):
    """Gives each open episode a lane, and answers its steps."""

    def __init__(self, task: Task, memories: Memories) -> None:
        self.task = task
        self.memories = memories
        self.lanes: set[int] = set()  # those in use

    def begin(self, name: str, first: TimeStep) -> int:
        """Returns the episode's lane."""
        lane = next(lane for lane in itertools.count() if lane not in self.lanes)
        self._begin(lane, name, first)
        self.lanes.add(lane)
        return lane

    def act(self, lanes: list[int]) -> Sequence[Action]:
        memories = self.task.policy.padded([self.memories[lane] for lane in lanes])
        return self._act(lanes, memories)[: len(lanes)]

    def logged(self, lane: int, action: int | str) -> Action:
        """Returns a client's own action as `act` would have."""
        return self.task.policy.adopt(self.memories[lane], action)

    def cut(self, lane: int) -> None:
        self.lanes.discard(lane)

    @abc.abstractmethod
    def observe(self, lane: int, action: Action, step: TimeStep) -> None: ...

    @abc.abstractmethod
    def end(self, lane: int, result: EpisodeResult) -> None: ...

    @abc.abstractmethod
    def _begin(self, lane: int, name: str, first: TimeStep) -> None: ...

    @abc.abstractmethod
    def _act(self, lanes: list[int], memories: list[Memory]) -> Sequence[Action]: ...


class Learning(Actor):
    """Plays the episodes that a source's agent learns from."""

    def __init__(self, source: AgentSource, info_keys: Sequence[str]) -> None:
        agent = source.agent
        super().__init__(agent.task, agent.recorder.memories)
        agent.learner.skips_overflows = True
        if isinstance(agent.replay.sampler, RolloutSampler):
            agent.replay.sampler.skips_overwritten = True
        self._source = source
        self._agent = agent
        self._info_keys = info_keys
        self._turns: dict[int, tuple[str, int, TimeStep]] = {}  # by lane: the episode, its turn, and the newest step
        self._rows_between_renewals = agent.replay.capacity // _RENEWALS
        self._renewed_at = 0
        # So that a step in every lane, and a copy of every stack, are a small part of the ring.
        self.most_lanes = self._rows_between_renewals // (agent.task.stack_size + agent.replay.window_length)

    def observe(self, lane: int, action: Action, step: TimeStep) -> None:
        self._renew()
        self._agent.observe(lane, action, step)
        if isinstance(action, Reply):
            name, turn, before = self._turns[lane]
            sample = action.as_sample(before.observation, step.reward)
            self._source.log_reply(action, {"episode": name, "turn": turn, **sample})
            self._turns[lane] = (name, turn + 1, step)

    def end(self, lane: int, result: EpisodeResult) -> None:
        self._source.episodes.add_episode(result.figures(self._info_keys))
        self.lanes.remove(lane)

    def cut(self, lane: int) -> None:
        self._agent.recorder.cut(lane)
        super().cut(lane)

    def _begin(self, lane: int, name: str, first: TimeStep) -> None:
        self._turns[lane] = (name, 1, first)
        self._renew()
        self._agent.begin(lane, first)

    def _act(self, lanes: list[int], memories: list[Memory]) -> Sequence[Action]:
        agent = self._agent
        exploration = _InLanes(agent.explorer, lanes, len(self.memories))
        noise_seed = int(agent.rng.integers(2**30))  # new for each batch, because several can come at one step count
        return agent.policy.act(memories, exploration, agent.rng, agent.steps, noise_seed)

    def _renew(self) -> None:
        """Keeps fast clients from overwriting the rows that a slow client's next step will follow."""
        rows = self._agent.replay.live_rows("steps").stop
        if rows - self._renewed_at >= self._rows_between_renewals:
            self._renewed_at = rows
            for lane in self.lanes:
                self._agent.recorder.renew(lane, self._rows_between_renewals)


class Playing(Actor):
    """Plays the episodes that nothing learns from."""

    def __init__(self, task: Task, epsilon: float, keeps_results: bool) -> None:
        super().__init__(task, task.private_memories())
        self.results: list[EpisodeResult] = []
        self._keeps_results = keeps_results
        self._exploration = EpsilonGreedy(lambda step: epsilon, task.settings.temperature)
        self._rng = np.random.default_rng()

    def observe(self, lane: int, action: Action, step: TimeStep) -> None:
        if not step.last:
            self.memories.advance(lane, action, step)

    def logged(self, lane: int, action: int | str) -> Action:
        return action  # only replay needs more of it

    def end(self, lane: int, result: EpisodeResult) -> None:
        if self._keeps_results:
            self.results.append(result)
        self.cut(lane)

    def _begin(self, lane: int, name: str, first: TimeStep) -> None:
        self.memories.begin(lane, first)

    def _act(self, lanes: list[int], memories: list[Memory]) -> Sequence[Action]:
        return self.task.policy.act(memories, self._exploration, self._rng)


class _InLanes:
    """Shows a batch to an exploration rule with each episode at its lane's place, as in any run."""

    def __init__(self, rule: Exploration, lanes: list[int], count: int) -> None:
        self._rule = rule
        self._lanes = lanes
        self._rows = np.zeros(count, int)  # a lane that is not asking sees the first row, and is not heard
        self._rows[lanes] = range(len(lanes))

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        by_lane = Options(options.allowed[self._rows], options.step, lambda name: options[name][self._rows])
        padding = self._lanes[:1] * (len(options.allowed) - len(self._lanes))
        return np.asarray(self._rule.choose(by_lane, rng))[self._lanes + padding]
