"""Writes experience to replay, whether it comes from an environment, a language model or a data set."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from dopamine_lm.acting.novelty import ActionNovelty
from dopamine_lm.core.memory import Memory
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.buffer import Replay


@dataclasses.dataclass
class Recorder:
    """Keeps the memory of each lane's open episode, and stores every step as that memory encodes it."""

    replay: Replay
    new_memory: Callable[[], Memory]
    clip_rewards: bool = False
    novelty: ActionNovelty | None = None
    memories: list[Any] = dataclasses.field(default_factory=list)

    def begin(self, lane: int, first: TimeStep) -> None:
        memory = self.new_memory()
        memory.see(first)
        self.memories[lane : lane + 1] = [memory]
        self.replay.begin_episode(lane, memory.stack[-1], first.action_mask)

    def add(self, lane: int, action: int, step: TimeStep) -> None:
        memory = self.memories[lane]
        memory.took(action)
        reward = step.clipped_reward if self.clip_rewards else step.reward
        reward += self.novelty.bonus(memory) if self.novelty else 0.0
        memory.see(step)
        self.replay.add(lane, action, reward, memory.stack[-1], step.action_mask, step.terminal, step.last)

    def cut(self, lane: int) -> None:
        """Ends an episode whose last action will get no answer."""
        self.replay.cut(lane)

    def add_episode(self, steps: Sequence[TimeStep], actions: Sequence[int]) -> None:
        self.begin(0, steps[0])
        for action, step in zip(actions, steps[1:], strict=True):
            self.add(0, action, step)

    def state(self) -> dict[str, Any]:
        return {
            "replay": self.replay.state(),
            "memories": [memory.state() for memory in self.memories],
            "novelty": self.novelty and self.novelty.episodes,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call once replay is restored, because the memories read their stacks from it."""
        self.memories = []
        for (stack, mask), saved in zip(self.replay.open_episodes(), state["memories"], strict=True):
            self.memories.append(self.new_memory())
            self.memories[-1].restore(stack, mask, saved)
        if self.novelty:
            self.novelty.episodes[:] = state["novelty"]
