"""The two ways to play a client's episode: as experience for the agent, or with a policy that does not learn."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from dopamine_lm.acting.exploration import EpsilonGreedy
from dopamine_lm.core.agent import Agent
from dopamine_lm.core.evaluation import EpisodeResult
from dopamine_lm.core.policy import Exploration, Options, Policy
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.samplers import RolloutSampler
from dopamine_lm.text.cache import Overlay
from dopamine_lm.training.cut_share import is_cut
from dopamine_lm.utils.padding import bucket
from dopamine_lm.writing.logged_replies import lost_ends_message
from dopamine_lm.writing.lora.logs import closed_tokens
from dopamine_lm.writing.lora.policy import Reply

_RENEWALS = 8  # how often the open episodes are looked at, while replay's ring goes round once


class Actor(Protocol):
    policy: Policy

    def begin(self, name: str, first: TimeStep) -> int:
        """Returns the episode's lane."""

    def observe(self, lane: int, action: Any, step: TimeStep) -> None: ...

    def act(self, lanes: list[int]) -> list[Any]: ...

    def logged(self, lane: Any, action: Any) -> Any:
        """Returns a client's own action as `act` would have."""

    def end(self, lane: int, result: EpisodeResult) -> None: ...

    def cut(self, lane: int) -> None: ...


class Learning:
    def __init__(self, agent: Agent, info_keys: Sequence[str]) -> None:
        self.agent, self.lanes, self._info_keys = agent, set[int](), info_keys
        self.policy = agent.policy
        agent.learner.skips_overflows = True
        if isinstance(agent.replay.sampler, RolloutSampler):
            agent.replay.sampler.skips_overwritten = True
        self._turns: dict[int, dict[str, Any]] = {}  # by lane, what samples.jsonl says of the turn in play
        self._rows_between_renewals, self._renewed_at = agent.replay.capacity // _RENEWALS, 0
        # So that a step in every lane, and a copy of every stack, are a small part of the ring.
        self.most_lanes = self._rows_between_renewals // (agent.task.stack_size + agent.replay.window_length)

    def begin(self, name: str, first: TimeStep) -> int:
        lane = _first_free(self.lanes)
        self._turns[lane] = {"episode": name, "turn": 1, "prompt": first.observation}
        self._renew()
        self.agent.begin(lane, first)
        self.lanes.add(lane)
        return lane

    def observe(self, lane: int, action: Any, step: TimeStep) -> None:
        self._renew()
        self.agent.observe(lane, action, step)
        if self.agent.task.spec.writes_actions:
            turn, scored = self._turns[lane], {"completion": str(action), "reward": step.reward, "kl": action.kl}
            self.agent.samples.append({"step": self.agent.steps, "phase": "train", **turn, **scored})
            if action.kl is not None:  # the model wrote it
                self.agent.tally.add("train_cut_share", is_cut(self.policy, action))
            turn |= {"turn": turn["turn"] + 1, "prompt": step.observation}

    def act(self, lanes: list[int]) -> list[Any]:
        agent = self.agent
        memories = _padded(agent.policy, [agent.recorder.memories[lane] for lane in lanes])
        exploration = _InLanes(agent.exploration, lanes, len(agent.recorder.memories))
        # A new seed for each batch, because several batches can come at one step count.
        actions, _ = agent.policy.act(memories, exploration, agent.rng, agent.steps, int(agent.rng.integers(2**30)))
        return actions[: len(lanes)]

    def logged(self, lane: int, action: Any) -> Any:
        if not self.agent.task.spec.writes_actions:
            return action
        writer, prompt = self.agent.policy.writer, self.agent.recorder.memories[lane].prompt  # type: ignore[attr-defined]
        closing, limit = writer.endings.closing_tokens(), writer.decoding.max_new_tokens
        tokens, is_cut = closed_tokens(writer.model, prompt, action, closing, limit)
        if is_cut:
            writer.model.warn_once(lost_ends_message(writer.model, "Long logged replies"))
        return Reply.of(action, tokens, kl=None)

    def end(self, lane: int, result: EpisodeResult) -> None:
        result.add_to(self.agent.episodes, self._info_keys)
        self.lanes.remove(lane)

    def cut(self, lane: int) -> None:
        self.agent.recorder.cut(lane)
        self.lanes.discard(lane)

    def _renew(self) -> None:
        """Keeps fast clients from overwriting the rows that a slow client's next step will follow."""
        if (rows := self.agent.replay.live_rows("steps").stop) - self._renewed_at >= self._rows_between_renewals:
            self._renewed_at = rows
            for lane in filter(self._has_rows, self.lanes):
                self.agent.replay.renew(lane, self._rows_between_renewals)

    def _has_rows(self, lane: int) -> bool:
        """A dialogue reaches replay with its first reward."""
        return not self.agent.task.spec.writes_actions or self._turns[lane]["turn"] > 1


class Playing:
    def __init__(self, policy: Policy, epsilon: float, keeps_results: bool) -> None:
        self.results: list[EpisodeResult] = []
        self.policy, self._keeps_results = policy, keeps_results
        self._exploration = EpsilonGreedy(lambda step: epsilon, policy.temperature)
        self._memories: dict[int, Any] = {}
        self._rng = np.random.default_rng()
        self._own_texts = Overlay(policy.task.caches, reads_through=True)

    def begin(self, name: str, first: TimeStep) -> int:
        lane, memory = _first_free(self._memories), self.policy.task.new_memory()
        with self._own_texts:
            memory.see(first)
        self._memories[lane] = memory
        return lane

    def observe(self, lane: int, action: Any, step: TimeStep) -> None:
        if not step.last:
            self._memories[lane].took(action)
            with self._own_texts:
                self._memories[lane].see(step)

    def act(self, lanes: list[int]) -> list[Any]:
        memories = _padded(self.policy, [self._memories[lane] for lane in lanes])
        rng = [self._rng] * len(memories) if self.policy.task.spec.writes_actions else self._rng
        return self.policy.act(memories, self._exploration, rng)[0][: len(lanes)]

    def logged(self, lane: int, action: Any) -> Any:
        return action

    def end(self, lane: int, result: EpisodeResult) -> None:
        self.results += [result] * self._keeps_results
        self.cut(lane)

    def cut(self, lane: int) -> None:
        del self._memories[lane]


class _InLanes:
    """Shows a batch to an exploration rule with each episode at its lane's place, as in any run."""

    def __init__(self, rule: Exploration, lanes: list[int], count: int) -> None:
        self._rule, self._lanes, self._rows = rule, lanes, np.zeros(count, int)
        self._rows[lanes] = range(len(lanes))  # a lane that is not asking sees the first row, and is not heard

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        by_lane = Options(options.allowed[self._rows], options.step, lambda name: options[name][self._rows])
        lanes = self._lanes + self._lanes[:1] * (len(options.allowed) - len(self._lanes))
        return np.asarray(self._rule.choose(by_lane, rng))[lanes]


def _padded(policy: Policy, memories: list[Any]) -> list[Any]:
    """Each size of a batch is compiled, so there are few. A language model pads its own."""
    size = len(memories) if policy.task.spec.writes_actions else bucket(len(memories), 1)
    return memories + memories[:1] * (size - len(memories))


def _first_free(lanes: Collection[int]) -> int:
    return next(lane for lane in itertools.count() if lane not in lanes)
