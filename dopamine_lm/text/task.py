"""Text games, whose state is a memory of the episode, and whose actions are read as text."""

import functools

from dopamine_lm.config import parts
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.inputs import text_cache
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.text.cross import CrossEncoder
from dopamine_lm.text.memory import TextHistory, TextMemory
from dopamine_lm.text.stores import TextStateStore
from dopamine_lm.text.transformer import TransformerEncoder


def text_game_task(spec: EnvSpec, settings: TaskSettings, seed: int) -> Task:
    memory = parts.instance(settings.memory or TextMemory, "DQNAgent.memory", "repeat_penalty")
    if settings.encoder is None:
        parts.record("DQNAgent", "encoder", TransformerEncoder)
    report_ignored("DQNAgent", ["image_format"], "the observations are text")
    new_network = functools.partial(QNetwork, settings.encoder or TransformerEncoder, settings.head, 0, None)
    network = new_network(seed)
    cache = text_cache(network.encoder)
    action_texts = network.encoder.read_together if isinstance(network.encoder, CrossEncoder) else None
    new_memory = functools.partial(TextHistory, cache, memory.length, spec.num_actions, action_texts)
    blank = new_memory()
    blank.see(TimeStep("", valid_actions=()))
    return Task(
        spec,
        spec.num_actions,
        1,
        network,
        new_network,
        functools.partial(TextStateStore, cache, blank.stack[-1], spec.num_actions),
        new_memory,
        supports=frozenset(["novelty_bonus" if spec.lists_actions else "longest_random_repeat"]),
        caches=[cache],
        texts_of=[lambda step: [str(step.observation), *(() if action_texts else step.valid_actions or ())]],
        repeat_penalty=memory.repeat_penalty,
    )
