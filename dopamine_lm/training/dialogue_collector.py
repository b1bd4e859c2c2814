"""Gathers the training experience of an agent that writes, in steps that a failing partner leaves undone."""

from collections.abc import Sequence
from typing import Any

from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.training.agent import Agent
from dopamine_lm.training.lane_collector import LaneCollector


class DialogueCollector:
    """The agent changes only once every lane has answered. So after a crash, the run can save and try again."""

    def __init__(self, lanes: Lanes, agent: Agent, seed: int, info_keys: Sequence[str]) -> None:
        self._lanes, self._agent, self._episodes = lanes, agent, LaneCollector(lanes, agent, seed, info_keys)
        self._before_step: dict[str, Any] | None = None

    def start(self) -> None:
        self._episodes.start()

    def step(self) -> None:
        replies, self._before_step = self._agent.act(), self._episodes.state()
        prompts = {lane: step.observation for lane, step in self._lanes.newest.items()}
        steps = self._lanes.step(replies)
        self._before_step = None
        for lane, step in steps.items():
            episode, reply = self._lanes.episodes[lane], replies[lane]
            place = {
                "step": self._agent.steps + lane + 1,
                "phase": "train",
                "episode": episode.seed,
                "turn": len(episode.actions),
            }
            scored = {"prompt": prompts[lane], "completion": str(reply), "reward": step.reward, "kl": reply.kl}
            self._agent.samples.append(place | scored)
        self._episodes.observe(replies, steps)
        self._agent.tally.add("train_kl", sum(reply.kl for reply in replies), len(replies))
        self._agent.learn()

    def state(self) -> dict[str, Any]:
        return self._before_step or self._episodes.state()

    def restore(self, state: dict[str, Any]) -> list[str]:
        return self._episodes.restore(state)
