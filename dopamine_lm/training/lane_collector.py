"""Gathers an agent's training experience from environment lanes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.envs.lanes import Episode, Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.training.agent import Agent
from dopamine_lm.training.evaluation import EpisodeResult
from dopamine_lm.utils.seeding import derive_seed

_PROBE_STEPS, _PROBE_TURNS = 32, 4  # a turn may be a paid call of a partner


class LaneCollector:
    def __init__(self, lanes: Lanes, agent: Agent, seed: int, info_keys: Sequence[str]) -> None:
        self._lanes, self._agent, self._seed, self._info_keys = lanes, agent, seed, info_keys
        self._episodes_begun = 0

    def start(self) -> None:
        for lane, first in self._reset(range(len(self._lanes))).items():
            self._agent.begin(lane, first)

    def step(self) -> None:
        """Takes one step in every lane, while the agent learns from the steps before."""
        actions = self._agent.act()
        with self._agent.learning():
            self.observe(actions, self._lanes.step(actions))

    def observe(self, actions: list[Any], steps: dict[int, TimeStep]) -> None:
        ended = [lane for lane, step in steps.items() if step.last]
        for lane in ended:
            EpisodeResult.of(self._lanes.episodes[lane], steps[lane]).add_to(self._agent.episodes, self._info_keys)
        firsts = self._reset(ended) if ended else {}
        self._agent.task.encode_texts(steps.values())
        for lane, step in steps.items():
            self._agent.observe(lane, actions[lane], step)
            if step.last:
                self._agent.begin(lane, firsts[lane])

    def state(self) -> dict[str, Any]:
        return {
            "episodes_begun": self._episodes_begun,
            "episodes": [dataclasses.asdict(episode) for episode in self._lanes.episodes],
            "fingerprints": [self._lanes.newest[lane].fingerprint() for lane in range(len(self._lanes))],
        }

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
        if exact:
            return []
        self.start()
        return ["its seed does not determine the environment, so the open episodes were cut and new ones begin"]

    def _reset(self, lanes: Sequence[int]) -> dict[int, TimeStep]:
        # Each episode has a seed of its own, so that its seed and its actions are all there is to save.
        seeds = {lane: derive_seed(self._seed, "episode", self._episodes_begun + i) for i, lane in enumerate(lanes)}
        self._episodes_begun += len(lanes)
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
