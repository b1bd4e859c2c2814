"""The task with numbered actions, for a network that carries a hidden state through the episode."""

import copy
from collections.abc import Sequence
from typing import cast

import numpy as np

from dopamine_lm.core.control import ControlTask
from dopamine_lm.core.memory import Memory
from dopamine_lm.core.policy import Options, Policy
from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION, PADDING, RecurrentMemory, RecurrentQNetwork
from dopamine_lm.replay.stores import ArrayStore, DictStore, Stack, Store

_LONGEST_UNROLL = 256  # the steps are compiled one by one


@register_task
class RecurrentTask(ControlTask):
    """A row of replay is an observation, with the action and the hidden state that came before it."""

    observations_path = ("observation",)

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        self.memory = cast(RecurrentMemory, settings.memory)
        super().__init__(spec, settings)
        self.stack_size = self.memory.burn_in + self.memory.length

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return isinstance(settings.memory, RecurrentMemory)

    def new_network(self) -> QNetwork:
        head = self.settings.head
        seed = self.settings.seed
        return RecurrentQNetwork(self._encoder, head, self.num_actions, seed, self._preprocess, self.memory)

    def new_store(self) -> Store:
        hidden = ArrayStore(np.zeros(self.memory.units, np.float32))
        action = ArrayStore(np.array(PADDING, np.int32))
        return DictStore({"observation": super().new_store(), "hidden": hidden, "previous_action": action})

    def new_memory(self) -> Memory:
        return RecurrentState(super().new_memory(), self.memory.units)

    def new_policy(self) -> Policy:
        return RecurrentPolicy(self.network, self.new_store(), self.settings.jit_compile)

    def _check(self, spec: EnvSpec, settings: TaskSettings) -> None:
        require_plain_steps("RecurrentMemory", spec, settings)
        steps = self.memory.burn_in + self.memory.length
        if steps > _LONGEST_UNROLL:
            raise UserError(
                f"RecurrentMemory.burn_in and length add up to {steps}, and the limit is {_LONGEST_UNROLL}."
            )


class RecurrentState(Memory):
    """Holds the newest observation, with the action and the [units] hidden state that came before it.

    The policy sets `hidden` as it acts. Logged episodes pass no policy, so their stored states stay zero.
    """

    def __init__(self, frames: Memory, units: int) -> None:
        self.hidden = np.zeros(units, np.float32)
        self.stack = frames.stack
        self.allowed = frames.allowed
        self._frames = frames
        self._previous_action = EPISODE_START

    def see(self, step: TimeStep) -> None:
        frames = copy.copy(self._frames)
        frames.see(step)
        row = {"observation": frames.stack[-1], "hidden": self.hidden, "previous_action": self._previous_action}
        self.stack = (row,)
        self.allowed = frames.allowed

    def took(self, action: Action) -> None:
        self._previous_action = FIRST_ACTION + cast(int, action)

    def state(self) -> np.ndarray:
        return self.hidden  # after a step that failed, it is ahead of replay

    def restore(self, stack: Stack, mask: np.ndarray, state: object) -> None:
        super().restore(stack[-1:], mask, state)
        self.hidden = np.asarray(state)


class RecurrentPolicy(Policy):
    """Moves each memory's hidden state on, whenever it looks at it."""

    largest_batch = 1  # each step needs the hidden state that the one before has left

    def options(self, memories: Sequence[Memory], step: int = 0, noise_seed: int | None = None) -> Options:
        options = super().options(memories, step, noise_seed)
        for memory, hidden in zip(memories, options["features"], strict=True):
            cast(RecurrentState, memory).hidden = hidden
        return options


def require_plain_steps(memory: str, spec: EnvSpec, settings: TaskSettings) -> None:
    """Refuses what a memory of single observations and numbered actions cannot hold."""
    if not spec.num_actions:
        raise UserError(f"{memory} needs Discrete actions. For actions as text, use @TextMemory.")
    if settings.stack_size > 1:
        raise UserError(f"{memory} replaces the stack of {settings.stack_size}. Set DQNAgent.stack_size = 1.")
