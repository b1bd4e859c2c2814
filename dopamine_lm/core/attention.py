"""The task with numbered actions, for a network that attends to the episode's last steps."""

import copy
from typing import cast

import numpy as np

from dopamine_lm.core.control import ControlTask
from dopamine_lm.core.memory import Memory
from dopamine_lm.core.recurrent import require_plain_steps
from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.networks.attention import AttentionQNetwork, TransformerMemory
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION, PADDING
from dopamine_lm.replay.stores import ArrayStore, DictStore, Stack, Store


@register_task
class AttentionTask(ControlTask):
    """A row of replay is an observation with the action that came before it, and a state is a stack of rows."""

    observations_path = ("observation",)

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        self.memory = cast(TransformerMemory, settings.memory)
        super().__init__(spec, settings)
        self.stack_size = self.memory.length
        self._blank_rows = (self.new_store().blank,) * self.stack_size

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return isinstance(settings.memory, TransformerMemory)

    def new_network(self) -> QNetwork:
        head = self.settings.head
        seed = self.settings.seed
        return AttentionQNetwork(self._encoder, head, self.num_actions, seed, self._preprocess, self.memory)

    def new_store(self) -> Store:
        action = ArrayStore(np.array(PADDING, np.int32))
        return DictStore({"observation": super().new_store(), "previous_action": action})

    def new_memory(self) -> Memory:
        return LastSteps(super().new_memory(), self._blank_rows)

    def _check(self, spec: EnvSpec, settings: TaskSettings) -> None:
        require_plain_steps("TransformerMemory", spec, settings)


class LastSteps(Memory):
    """Holds an episode's last observations, each with the action that came before it.

    Args:
        frames: a stack of one, which encodes an observation.
        blanks: the stack before the episode's first observation.
    """

    def __init__(self, frames: Memory, blanks: Stack) -> None:
        self.stack = blanks
        self.allowed = frames.allowed
        self._frames = frames
        self._previous_action = EPISODE_START

    def see(self, step: TimeStep) -> None:
        frames = copy.copy(self._frames)
        frames.see(step)
        row = {"observation": frames.stack[-1], "previous_action": self._previous_action}
        self.stack = (*self.stack[1:], row)
        self.allowed = frames.allowed

    def took(self, action: Action) -> None:
        self._previous_action = FIRST_ACTION + cast(int, action)
