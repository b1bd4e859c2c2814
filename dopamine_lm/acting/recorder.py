"""Writes experience to replay, whether it comes from an environment, a language model or a data set."""

from collections.abc import Callable, Sequence
from typing import Any

from dopamine_lm.acting.memory import Memory
from dopamine_lm.acting.novelty import ActionNovelty
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.buffer import Replay


class Recorder:
    """Keeps the memory of each lane's open episode, and stores every step as that memory encodes it."""

    def __init__(self, replay: Replay, new_memory: Callable[[], Memory], novelty: ActionNovelty | None = None) -> None:
        self.replay = replay
        self.memories: list[Any] = []
        self._new_memory, self._novelty = new_memory, novelty

    def begin(self, lane: int, first: TimeStep) -> None:
        memory = self._new_memory()
        memory.see(first)
        self.memories[lane : lane + 1] = [memory]
        self.replay.begin_episode(lane, memory.stack[-1], first.action_mask)

    def add(self, lane: int, action: int, step: TimeStep) -> None:
        memory = self.memories[lane]
        memory.took(action)
        reward = step.reward + self._novelty.bonus(memory) if self._novelty else step.reward
        memory.see(step)
        self.replay.add(lane, action, reward, memory.stack[-1], step.action_mask, step.terminal, step.last)

    def add_episode(self, steps: Sequence[TimeStep], actions: Sequence[int], clip_rewards: bool) -> None:
        self.begin(0, steps[0])
        for action, step in zip(actions, steps[1:], strict=True):
            self.add(0, action, step.clipped() if clip_rewards else step)

    def state(self) -> dict[str, Any]:
        return {
            "replay": self.replay.state(),
            "memories": [memory.state() for memory in self.memories],
            "novelty": self._novelty and self._novelty.episodes,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call once replay is restored, because the memories read their stacks from it."""
        self.memories, saved = [], iter(state.get("memories", ()))
        for stack, mask in self.replay.open_episodes():
            self.memories.append(self._new_memory())
            self.memories[-1].restore(stack, mask, next(saved, None))
        if self._novelty:
            self._novelty.episodes[:] = state["novelty"]
