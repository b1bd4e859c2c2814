"""Gathers the training experience of an agent that writes, in steps that a failing partner leaves undone."""

from collections.abc import Sequence
from typing import Any

from dopamine_lm.core.agent import Agent
from dopamine_lm.core.sources import LaneCollector
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.training.cut_share import is_cut


class DialogueCollector:
    """Writing changes nothing, and updates follow the step. So after a failure, the same replies are written."""

    def __init__(self, lanes: Lanes, agent: Agent, seed: int, info_keys: Sequence[str]) -> None:
        self._lanes, self._agent, self._episodes = lanes, agent, LaneCollector(lanes, agent, seed, info_keys)

    @property
    def is_whole(self) -> bool:
        """Whether the run can be saved, after `step` has raised."""
        return self._episodes.is_in_step

    def start(self) -> None:
        self._episodes.start()

    def step(self) -> None:
        agent = self._agent
        steps_before = agent.steps
        episodes = list(self._lanes.episodes)  # a lane that ends gets a new one
        prompts = {lane: step.observation for lane, step in self._lanes.newest.items()}
        self._episodes.begin_step()
        replies = agent.act()
        for lane, step in self._episodes.play(replies).items():
            episode, reply = episodes[lane], replies[lane]
            place = {
                "step": steps_before + lane + 1,
                "phase": "train",
                "episode": episode.seed,
                "turn": len(episode.actions),
            }
            scored = {"prompt": prompts[lane], "completion": str(reply), "reward": step.reward, "kl": reply.kl}
            agent.samples.append(place | scored)
            agent.tally.add("train_cut_share", is_cut(agent.policy, reply))
        agent.tally.add("train_kl", sum(reply.kl for reply in replies), len(replies))
        agent.learn()

    def state(self) -> dict[str, Any]:
        return self._episodes.state()

    def restore(self, state: dict[str, Any]) -> list[str]:
        return self._episodes.restore(state)
