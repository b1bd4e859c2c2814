"""Writing with Lora, where a step is a whole turn. Replay keeps the prompt and its completion together, as a state."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.memory import FrameStack
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.writing.decoding import Completion, Decoding
from dopamine_lm.writing.lora.critic import TokenCritic
from dopamine_lm.writing.lora.network import Lora, TurnHead
from dopamine_lm.writing.lora.store import Turn, TurnStore


class Turns(NamedTuple):
    """Takes an environment's place when an agent is built."""

    model: LanguageModel
    decoding: Decoding

    def episode(self, turns: Sequence[Completion], rewards: Sequence[float]) -> tuple[list[TimeStep], list[int]]:
        """Returns the steps and the one action of an episode of one turn."""
        (turn,), (reward,) = turns, rewards
        state: Any = Turn(np.concatenate([turn.prompt, turn.tokens], dtype=np.int32), len(turn.prompt))
        blank: Any = TurnStore.blank
        return [TimeStep(state), TimeStep(blank, reward=reward, terminal=True, last=True)], [0]

    def steps(self, turn: Completion) -> int:
        return 1


def turns_task(turns: Turns, settings: TaskSettings, seed: int) -> Task:
    if settings.memory or settings.stack_size > 1:
        raise UserError("A language model reads its own context. Set DQNAgent.memory to None, and stack_size to 1.")
    if settings.head not in (TurnHead, TokenCritic):
        raise UserError("With Lora, DQNAgent.head must be @TurnHead or @TokenCritic. Begin with a config in dialogue/.")
    model, has_critic = turns.model, settings.head is TokenCritic
    if has_critic:
        report_ignored("Lora", ["kl_weight"], "with a TokenCritic, Decoding.beta weighs the values")
    encoder = functools.partial(Lora, model, settings.jit_compile, has_critic)
    head: Any = functools.partial(TokenCritic, model=model) if has_critic else TurnHead
    new_network = functools.partial(QNetwork, encoder, head, 1, lambda states: states)
    network = new_network(seed)
    return Task(
        None,
        1,
        1,
        network,
        new_network,
        functools.partial(TurnStore, network.encoder.encode, model.backbone.width),
        functools.partial(FrameStack, (TurnStore.blank,), np.ones(1, bool), None),
        supports=frozenset(["longest_random_repeat"]),  # which a run that writes reports as having no effect
        activations=2 * turns.decoding.max_new_tokens * model.backbone.vocabulary_size,  # logits, and their gradient
    )
