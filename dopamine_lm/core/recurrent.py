"""A task with numbered actions, for a network that carries a hidden state through the episode."""

import dataclasses
import functools

import numpy as np

from dopamine_lm.acting.recurrent_state import RecurrentState
from dopamine_lm.core.control import control_task
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.recurrent import PADDING, RecurrentCore, RecurrentMemory
from dopamine_lm.replay.stores import ArrayStore, DictStore, Store

_LONGEST_UNROLL = 256  # the steps are compiled one by one


def recurrent_task(spec: EnvSpec, settings: TaskSettings, seed: int, memory: RecurrentMemory) -> Task:
    steps = memory.burn_in + memory.length
    if spec.lists_actions:
        raise UserError("RecurrentMemory needs Discrete actions. For actions as text, use @TextMemory.")
    if settings.stack_size > 1:
        raise UserError(f"RecurrentMemory replaces the stack of {settings.stack_size}. Set DQNAgent.stack_size = 1.")
    if steps > _LONGEST_UNROLL:
        raise UserError(f"RecurrentMemory.burn_in and length add up to {steps}, and the limit is {_LONGEST_UNROLL}.")
    frames = control_task(spec, settings, seed, functools.partial(RecurrentCore, memory, spec.num_actions))

    def new_store() -> Store:
        hidden, action = ArrayStore(np.zeros(memory.units, np.float32)), ArrayStore(np.array(PADDING, np.int32))
        return DictStore({"observation": frames.new_store(), "hidden": hidden, "previous_action": action})

    return dataclasses.replace(
        frames,
        stack_size=steps,
        new_store=new_store,
        new_memory=lambda: RecurrentState(frames.new_memory(), memory.units),
    )
