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
        for lane in range(len(self._lanes)):
            self._begin_episode(lane)

    def step(self) -> None:
        """Takes one step in every lane, while the agent learns from the steps before."""
        actions = self._agent.act()
        with self._agent.learning():
            self.observe(actions, self._lanes.step(actions))

    def observe(self, actions: list[Any], steps: dict[int, TimeStep]) -> None:
        for lane, step in steps.items():
            self._agent.observe(lane, actions[lane], step)
            if step.last:
                EpisodeResult.of(self._lanes.episodes[lane], step).add_to(self._agent.episodes, self._info_keys)
                self._begin_episode(lane)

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
            and self._play_again(episodes)
            and self.state()["fingerprints"] == state["fingerprints"]
            and self._lanes.episodes == episodes
        )
        self._lanes.steps = self._agent.steps
        if exact:
            return []
        self.start()
        return ["its seed does not determine the environment, so the open episodes were cut and new ones begin"]

    def _begin_episode(self, lane: int) -> None:
        # Each episode has a seed of its own, so that its seed and its actions are all there is to save.
        first = self._lanes.reset(lane, derive_seed(self._seed, "episode", self._episodes_begun))
        self._episodes_begun += 1
        self._agent.begin(lane, first)

    def _play_again(self, episodes: list[Episode]) -> bool:
        """Replays the episodes with staggered starts, because Atari's lanes can only step together."""
        for steps_left in range(max(len(episode.actions) for episode in episodes), -1, -1):
            actions: list[int | None] = [None] * len(episodes)
            for lane, episode in enumerate(episodes):
                if len(episode.actions) == steps_left:
                    self._lanes.reset(lane, episode.seed)
                if 0 < steps_left <= len(episode.actions):
                    action = actions[lane] = episode.actions[-steps_left]
                    step, spec = self._lanes.newest[lane], self._lanes.spec
                    if step.last or not (spec.writes_actions or action in np.flatnonzero(step.allowed(spec))):
                        return False
            if steps_left:
                self._lanes.step(actions)
        return not any(step.last for step in self._lanes.newest.values())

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
