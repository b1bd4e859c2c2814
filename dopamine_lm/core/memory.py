"""An episode's memory turns its steps into the state that the policy acts on, and that replay stores."""

import abc
import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import numpy as np

from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Observation, Stack
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.tally import Tally


class Memory(abc.ABC):
    """What the agent knows of one episode. It sees the first step, and then takes an action and sees a step in turn."""

    stack: Stack  # the state: encoded observations, oldest first. Replay stores the last one.
    allowed: np.ndarray  # [A] bool, for the actions of the newest step

    @abc.abstractmethod
    def see(self, step: TimeStep) -> None:
        """Takes in the next step. It only rebinds attributes, so that a shallow copy can look ahead."""

    def took(self, action: Action) -> None:
        """Takes in the action that answers the newest step."""
        return None

    def state(self) -> object:
        """Returns what a checkpoint needs beside the stack and the mask, which replay has."""
        return None

    def restore(self, stack: Stack, mask: np.ndarray, state: object) -> None:
        """Takes replay's stack and [A] mask, and what `state` returned."""
        self.stack = stack
        self.allowed = mask


class FrameStack(Memory):
    """Holds an episode's last observations.

    Args:
        blanks: the stack before the episode's first observation.
        encode: the frozen part of the encoder, which runs once for each observation.
    """

    def __init__(
        self, blanks: Stack, all_allowed: np.ndarray, encode: Callable[[Observation], Observation] | None = None
    ) -> None:
        self.stack = blanks
        self.allowed = all_allowed
        self._all_allowed = all_allowed
        self._encode = encode

    def see(self, step: TimeStep) -> None:
        observation = self._encode(step.observation) if self._encode else step.observation
        self.stack = (*self.stack[1:], observation)
        self.allowed = self._all_allowed if step.action_mask is None else step.action_mask


class Cache(Protocol):
    """Keeps what a frozen encoder has made of observations. What it holds must follow from training alone."""

    def expect(self, steps: Collection[TimeStep]) -> None:
        """Encodes in one batch what memories are about to see."""

    def overlay(self, reads_through: bool) -> contextlib.AbstractContextManager[None]:
        """Returns a context, which can be entered again and again, in which use leaves no trace on training."""

    def count(self, observation: Observation, tally: Tally) -> None:
        """Notes in the agent's tally what is worth logging of an encoded observation."""

    def pop_counts(self, tally: Tally) -> dict[str, int]:
        """Returns an iteration's counts, of which it takes those of `count` out of the tally."""

    def state(self) -> State | None:
        """Returns what replay's rows lack."""

    def restore(self, state: State | None) -> None:
        """Takes what `state` returned, once replay is restored."""


class Overlays:
    """Keeps a use of several caches from leaving a trace on training. With `reads_through`, it finds what they hold."""

    def __init__(self, caches: Sequence[Cache], reads_through: bool) -> None:
        self._overlays = [cache.overlay(reads_through) for cache in caches]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Puts the overlays on their caches, for a block."""
        with contextlib.ExitStack() as stack:
            for overlay in self._overlays:
                stack.enter_context(overlay)
            yield


class Memories:
    """Keeps the memory of each lane's open episode: for training, evaluation, a server and a loaded policy alike."""

    def __init__(self, new_memory: Callable[[], Memory], caches: Sequence[Cache]) -> None:
        self._new_memory = new_memory
        self._caches = caches
        self._by_lane: dict[int, Memory] = {}

    def __getitem__(self, lane: int) -> Memory:
        return self._by_lane[lane]

    def __setitem__(self, lane: int, memory: Memory) -> None:
        self._by_lane[lane] = memory

    def __len__(self) -> int:
        return len(self._by_lane)

    def __iter__(self) -> Iterator[Memory]:
        return iter(self._by_lane.values())

    def expect(self, steps: Collection[TimeStep]) -> None:
        """Lets the caches encode several lanes' steps in one batch, before their memories see them."""
        for cache in self._caches:
            cache.expect(steps)

    def clear(self, lane: int) -> Memory:
        """Gives a lane a memory that has seen nothing, and returns it."""
        self[lane] = self._new_memory()
        return self[lane]

    def begin(self, lane: int, first: TimeStep) -> Memory:
        """Gives a lane a memory that has seen an episode's first step, and returns it. A refusal changes nothing."""
        memory = self._new_memory()
        self._show(memory, first)
        self[lane] = memory
        return memory

    def advance(self, lane: int, action: Action, step: TimeStep) -> Memory:
        """Tells a lane's memory of an action and the step that followed, and returns it."""
        memory = self._by_lane[lane]
        memory.took(action)
        self._show(memory, step)
        return memory

    def after(self, lane: int, step: TimeStep) -> Memory:
        """Returns a copy of a lane's memory that has seen one more step."""
        memory = copy.copy(self[lane])
        self._show(memory, step)
        return memory

    def _show(self, memory: Memory, step: TimeStep) -> None:
        memory.see(step)


class PrivateMemories(Memories):
    """Memories of episodes that are not learned from. They leave no trace in the caches."""

    def __init__(self, new_memory: Callable[[], Memory], caches: Sequence[Cache]) -> None:
        super().__init__(new_memory, caches)
        self._overlays = Overlays(caches, reads_through=True)

    def expect(self, steps: Collection[TimeStep]) -> None:
        with self._overlays.entered():
            super().expect(steps)

    def _show(self, memory: Memory, step: TimeStep) -> None:
        with self._overlays.entered():
            memory.see(step)


class Recorder:
    """Writes experience to replay, as the lanes' memories encode it."""

    def __init__(self, replay: Replay, memories: Memories, clip_rewards: bool) -> None:
        self.replay = replay
        self.memories = memories
        self._clip_rewards = clip_rewards

    def begin(self, lane: int, first: TimeStep) -> None:
        """Records an episode's first step. One that is still open in this lane counts as cut."""
        memory = self.memories.begin(lane, first)
        self.replay.begin_episode(lane, memory.stack[-1], first.action_mask)

    def add(self, lane: int, action: Action, step: TimeStep) -> None:
        """Records an action, and the step that followed."""
        assert isinstance(action, int)
        memory = self.memories.advance(lane, action, step)
        reward = self._reward(lane, step)
        self.replay.add(lane, action, reward, memory.stack[-1], step.action_mask, step.terminal, step.last)

    def add_episode(self, steps: Sequence[TimeStep], actions: Sequence[Action]) -> None:
        """Records a whole episode in the first lane. It has one step more than actions."""
        self.begin(0, steps[0])
        for action, step in zip(actions, steps[1:], strict=True):
            self.add(0, action, step)

    def cut(self, lane: int) -> None:
        """Ends an episode whose last action will get no answer."""
        self.replay.cut(lane)

    def renew(self, lane: int, oldest: int) -> None:
        """Keeps faster lanes from overwriting the rows that this one needs. See `Replay.renew`."""
        self.replay.renew(lane, oldest)

    def state(self) -> State:
        """Returns what a checkpoint needs beside replay's rows."""
        return {"replay": self.replay.state(), "memories": [memory.state() for memory in self.memories]}

    def restore(self, state: State) -> None:
        """Takes what `state` returned, once replay is restored, because the memories read their stacks from it."""
        for lane, (stack, mask) in enumerate(self.replay.open_episodes()):
            self.memories.clear(lane).restore(stack, mask, state["memories"][lane])

    def _reward(self, lane: int, step: TimeStep) -> float:
        return step.clipped_reward if self._clip_rewards else step.reward
