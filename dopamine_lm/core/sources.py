"""Gathers an agent's training experience from environment lanes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.core.agent import Agent
from dopamine_lm.core.evaluation import EpisodeResult
from dopamine_lm.envs.lanes import Episode, Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.utils.seeding import derive_seed

_PROBE_STEPS, _PROBE_TURNS = 32, 4  # a turn may be a paid call of a partner


class _Position(NamedTuple):
    """Where the lanes stand. It is noted at every step, so it refers to the lists of actions and does not copy them."""

    episodes_begun: int
    episodes: list[tuple[Episode, int, float]]  # each with its count of actions and its score
    newest: dict[int, TimeStep]


class LaneCollector:
    """The agent observes a step only once every lane has answered. So if one fails, the run can save and ask again."""

    def __init__(self, lanes: Lanes, agent: Agent, seed: int, info_keys: Sequence[str]) -> None:
        self._lanes, self._agent, self._seed, self._info_keys = lanes, agent, seed, info_keys
        self._episodes_begun = 0
        self._before_step: _Position | None = None
        self._unanswered: list[int] | None = None  # the actions of a step that failed

    @property
    def is_whole(self) -> bool:
        """Whether the run can be saved, after `step` has raised."""
        return self._unanswered is not None and self.is_in_step

    @property
    def is_in_step(self) -> bool:
        """Whether a step has begun, of which the agent has observed nothing."""
        return self._before_step is not None

    def start(self) -> None:
        for lane, first in self._reset(range(len(self._lanes))).items():
            self._agent.begin(lane, first)

    def step(self) -> None:
        """Takes one step in every lane, while the agent learns from the steps before.

        Those updates cannot be undone. So after a failure they are finished, and the actions are kept for next time.
        """
        actions = self._unanswered or self._agent.act()
        self._unanswered = None
        try:
            with self._agent.learning():
                self.begin_step()
                self.play(actions)
        except BaseException:
            if self._agent.updater.hooks_due_since is not None:  # so the updates have been finished
                self._unanswered = actions
            raise

    def begin_step(self) -> None:
        """Notes the lanes' position, which `state` gives until the agent observes the step."""
        self._before_step = self._position()

    def play(self, actions: list[Any]) -> dict[int, TimeStep]:
        with waiting_for("the environment"):
            steps = self._lanes.step(actions)
        self.observe(actions, steps)
        return steps

    def observe(self, actions: list[Any], steps: dict[int, TimeStep]) -> None:
        ended = [lane for lane, step in steps.items() if step.last]
        figures = [EpisodeResult.of(self._lanes.episodes[lane], steps[lane]).figures(self._info_keys) for lane in ended]
        firsts = self._reset(ended) if ended else {}
        self._agent.task.encode_texts(steps.values())
        self._before_step = None  # from here on, the step cannot be taken again
        for episode in figures:
            for name, value in episode.items():
                self._agent.episodes.add(name, value)
        for lane, step in steps.items():
            self._agent.observe(lane, actions[lane], step)
            if step.last:
                self._agent.begin(lane, firsts[lane])

    def state(self) -> dict[str, Any]:
        position = self._before_step or self._position()
        episodes = [Episode(each.seed, each.actions[:count], score) for each, count, score in position.episodes]
        state = {
            "episodes_begun": position.episodes_begun,
            "episodes": [dataclasses.asdict(episode) for episode in episodes],
            "fingerprints": [position.newest[lane].fingerprint() for lane in range(len(self._lanes))],
        }
        if self._unanswered:
            # Acting has moved a recurrent network's state on, with weights that have changed since.
            hidden = [memory.hidden for memory in self._agent.recorder.memories if self._agent.task.network.core]
            since = self._agent.updater.hooks_due_since
            state["unanswered"] = {"actions": self._unanswered, "hidden": hidden, "hooks_due_since": since}
        return state

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Plays the open episodes again. If that is not exact, it begins new ones and returns why."""
        self._episodes_begun = state["episodes_begun"]
        episodes = [Episode(**episode) for episode in state["episodes"]]
        exact = (
            self._probe() == self._probe()
            and self._lanes.play_again(dict(enumerate(episodes)))
            and self.state()["fingerprints"] == state["fingerprints"]
            and self._lanes.episodes == episodes
        )
        self._lanes.steps = self._agent.steps
        if "unanswered" in state:
            self._agent.updater.hooks_due_since = state["unanswered"]["hooks_due_since"]
        if exact:
            if "unanswered" in state:
                self._unanswered = state["unanswered"]["actions"]
                for memory, hidden in zip(self._agent.recorder.memories, state["unanswered"]["hidden"], strict=False):
                    memory.hidden = hidden
            return []
        self.start()
        return ["its seed does not determine the environment, so the open episodes were cut and new ones begin"]

    def _position(self) -> _Position:
        episodes = [(episode, len(episode.actions), episode.score) for episode in self._lanes.episodes]
        return _Position(self._episodes_begun, episodes, dict(self._lanes.newest))

    def _reset(self, lanes: Sequence[int]) -> dict[int, TimeStep]:
        # Each episode has a seed of its own, so that its seed and its actions are all there is to save.
        seeds = {lane: derive_seed(self._seed, "episode", self._episodes_begun + i) for i, lane in enumerate(lanes)}
        self._episodes_begun += len(lanes)
        with waiting_for("the environment's reset"):
            return self._lanes.reset_each(seeds)

    def _probe(self) -> list[str]:
        """Plays fixed seeds and actions, to detect unseeded randomness that a short open episode would not show."""
        trace, writes = [], self._lanes.spec.writes_actions
        step = self._lanes.reset(0, seed=0)
        for index in range(1, _PROBE_TURNS if writes else _PROBE_STEPS):
            trace.append(step.fingerprint())
            if step.last:
                step = self._lanes.reset(0, seed=index)
                continue
            allowed = np.flatnonzero(step.allowed(self._lanes.spec))
            action = "Hello?" if writes else int(allowed[index % len(allowed)])
            step = self._lanes.step([action, *[None] * (len(self._lanes) - 1)])[0]
        return trace
