"""Chooses the kind of task from the spaces and the settings."""

from collections.abc import Callable

from dopamine_lm.core.control import control_task
from dopamine_lm.core.recurrent import recurrent_task
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.recurrent import RecurrentMemory
from dopamine_lm.tasks.dialogue import dialogue_task
from dopamine_lm.text.task import text_game_task
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.writing.lora.task import Turns, turns_task
from dopamine_lm.writing.top_k.task import Writing, writing_task


def create_task(spaces: EnvSpec | Writing | Turns, settings: TaskSettings, seed: int = 0) -> Task:
    """Returns the task, with its online network built."""
    with building(), seeded(seed):  # a transformer loads here, and would draw from the caller's `random`
        kinds: dict[type, Callable[..., Task]] = {Writing: writing_task, Turns: turns_task, EnvSpec: _played}
        task = kinds[type(spaces)](spaces, settings, seed)
        task.network.scaling.rewards.adapts = settings.scale_rewards
        task.network.build(task.example_states())
    return task


def _played(spec: EnvSpec, settings: TaskSettings, seed: int) -> Task:
    if spec.writes_actions:
        return dialogue_task(spec, settings, seed)
    memory = settings.memory() if callable(settings.memory) else settings.memory
    if isinstance(memory, RecurrentMemory):
        return recurrent_task(spec, settings, seed, memory)
    is_text = spec.layout["kind"] == "text"
    if is_text and settings.stack_size > 1:
        raise UserError(
            f"DQNAgent.stack_size is {settings.stack_size}, and texts cannot be stacked. "
            "Set it to 1, and DQNAgent.memory to @TextMemory."
        )
    if settings.memory and not is_text:
        raise UserError(
            "DQNAgent.memory needs text observations, unless it is @RecurrentMemory. Or use DQNAgent.stack_size."
        )
    return (text_game_task if settings.memory or spec.lists_actions else control_task)(spec, settings, seed)
