"""Writes conversations to replay, where a state is a prompt together with the reply that it got."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.writing.lora.conversation import Conversation
from dopamine_lm.writing.lora.policy import Reply
from dopamine_lm.writing.lora.store import Turn, TurnStore


@dataclasses.dataclass
class TurnRecorder:
    """Takes the place of `Recorder`. A step reaches replay once the next reply is written, or its episode ends.

    A step that the chat template refuses changes nothing, so the episode can still be cut, saved and restored.
    """

    replay: Replay
    new_memory: Callable[[], Conversation]
    clip_rewards: bool = False
    memories: list[Conversation] = dataclasses.field(default_factory=list)
    waiting: list[Any] = dataclasses.field(default_factory=list)  # each lane's newest reward, and if it was terminal

    def begin(self, lane: int, first: TimeStep) -> None:
        memory = self.new_memory()
        memory.see(first)
        self.memories[lane : lane + 1] = [memory]
        self.waiting[lane : lane + 1] = [None]

    def add(self, lane: int, action: Reply, step: TimeStep) -> None:
        before = self.memories[lane]
        after = copy.copy(before)
        is_over = step.last and step.terminal
        if not is_over:
            after.took(action)
            after.see(step)
        self._store(lane, _turn(before, action.tokens), last=False)
        self.memories[lane] = after
        self.waiting[lane] = [step.clipped_reward if self.clip_rewards else step.reward, step.terminal]
        if is_over:
            self._store(lane, TurnStore.blank, last=True)
        elif step.last:
            self.cut(lane)

    def cut(self, lane: int) -> None:
        """Only the value before the next turn's first token is read, so any token will do for that turn."""
        if self.waiting[lane] is not None:
            self._store(lane, _turn(self.memories[lane], [0]), last=True)

    def state(self) -> dict[str, Any]:
        memories = [memory.state() for memory in self.memories]
        return {"replay": self.replay.state(), "memories": memories, "waiting": self.waiting}

    def restore(self, state: dict[str, Any]) -> None:
        self.memories, self.waiting = [self.new_memory() for _ in state["memories"]], state["waiting"]
        for memory, saved in zip(self.memories, state["memories"], strict=True):
            memory.restore(saved)

    def _store(self, lane: int, turn: Turn, last: bool) -> None:
        if self.waiting[lane] is None:
            # Replay opens its lanes in order, and a server's clients send their first rewards in any order.
            for skipped in range(len(self.replay.open_episodes()), lane):
                self.replay.begin_episode(skipped, TurnStore.blank, None)
            self.replay.begin_episode(lane, turn, None)
        else:
            reward, terminal = self.waiting[lane]
            self.replay.add(lane, 0, reward, turn, None, terminal, last)


def _turn(memory: Conversation, written: list[int]) -> Turn:
    return Turn(np.concatenate([memory.tokens, written], dtype=np.int32), len(memory.tokens))
