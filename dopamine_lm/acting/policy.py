"""The part of an agent that acts: from observations to Q-values. A saved policy is this alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.acting.memory import FrameStack, Memory, TextHistory, TextMemory
from dopamine_lm.config.parts import instance
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.envs.spec import EnvSpec, Observation
from dopamine_lm.errors import UserError
from dopamine_lm.networks.cross import CrossEncoder
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.text_states import TextState, TextStates, batch_text_states
from dopamine_lm.replay.texts import EncodedText, TextCache, batch_features
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.seeding import seeded

Percept = np.ndarray | EncodedText | TextState  # an observation as replay keeps it
States = np.ndarray | TextStates  # a network's input


class Actor:
    def __init__(
        self,
        spec: EnvSpec,
        *,
        encoder: Callable[[], Any] | None,
        head: Callable[..., Any],
        memory: Any,
        stack_size: int,
        temperature: float,
        jit_compile: bool,
        seed: int = 0,
    ) -> None:
        if spec.is_text and stack_size > 1:
            raise UserError(
                f"DQNAgent.stack_size is {stack_size}, and texts cannot be stacked. "
                "Set it to 1, and DQNAgent.memory to @TextMemory."
            )
        if memory and not spec.is_text:
            raise UserError("DQNAgent.memory needs text observations. Set it to None, and use DQNAgent.stack_size.")
        memory = memory or (TextMemory if spec.lists_actions else None)
        self.spec, self._stack_size, self._temperature = spec, stack_size, temperature
        self.text_memory: TextMemory | None = memory and instance(memory, "DQNAgent.memory", "repeat_penalty")
        self.network = QNetwork(spec, encoder, head, seed, combines=memory is not None)
        with seeded(seed):  # a transformer loads here, and would draw from the caller's `random`
            self.texts = TextCache(self.network.encoder.prepare) if spec.is_text else None
            # What an episode would begin with if it showed nothing.
            self.blank_state = self.new_memory().see(TimeStep(spec.blank_observation(), valid_actions=()))
        self.network.build(self.states([self.blank_state]))
        self._q_values = Compiled(lambda *inputs: [self.network(*inputs).q_values], jit_compile)

    def perceive(self, observation: Observation) -> np.ndarray | EncodedText:
        if isinstance(observation, str):
            assert self.texts is not None
            return self.texts[observation]
        return observation

    def new_memory(self) -> Memory:
        if self.text_memory:
            return self.new_recollection()
        return FrameStack((self.perceive(self.spec.blank_observation()),) * self._stack_size, self.perceive)

    def new_recollection(self) -> TextHistory:
        assert self.texts is not None and self.text_memory is not None
        encoder = self.network.encoder
        reading = encoder.read_together if isinstance(encoder, CrossEncoder) else None
        return TextHistory(self.texts, self.text_memory.length, self.spec.num_actions, reading)

    def states(self, seen: Sequence[Any]) -> States:
        """Makes a batch of what memories have returned."""
        if self.text_memory:
            return TextStates(*(array[0] for array in batch_text_states([seen], self.spec.num_actions)))
        return batch_features([stack[-1] for stack in seen])[:, None] if self.spec.is_text else np.array(seen)

    def q_values(self, states: States, seed: tuple[int, int] | None = None) -> np.ndarray:
        """Returns [batch, actions]. Noisy layers add noise only when given a seed."""
        return self._q_values(states, *([] if seed is None else [np.array(seed, np.int64)]))[0]

    def sampling_noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray | float:
        """The best of the scores plus this is a draw from their softmax."""
        return rng.gumbel(0, self._temperature, shape) if self._temperature else 0.0

    def repeat_penalties(self, states: States) -> np.ndarray | float:
        """The rule against loops. Whoever chooses an action takes this off the Q-values first."""
        if self.text_memory and isinstance(states, TextStates):
            return self.text_memory.repeat_penalty * states.tried[..., 1]
        return 0.0
