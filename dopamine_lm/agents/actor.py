"""The part of an agent that acts: from observations to Q-values. A saved policy is this alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.agents.compiled import Compiled
from dopamine_lm.envs.spec import EnvSpec, Observation
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.texts import EncodedText, TextCache, batch_features
from dopamine_lm.seeding import seeded

Percept = np.ndarray | EncodedText  # an observation as replay keeps it
Stack = tuple[Any, ...]  # an episode's newest percepts, oldest first


class Actor:
    def __init__(
        self,
        spec: EnvSpec,
        *,
        encoder: Callable[[], Any] | None,
        head: Callable[..., Any],
        stack_size: int,
        jit_compile: bool,
        seed: int = 0,
    ) -> None:
        if spec.is_text and stack_size > 1:
            raise UserError(f"DQNAgent.stack_size is {stack_size}, and texts cannot be stacked. Set it to 1.")
        self.spec = spec
        self.network = QNetwork(spec, encoder, head, seed)
        self.texts = TextCache(self.network.encoder.prepare) if spec.is_text else None
        with seeded(seed):  # a transformer loads here, and would draw from the caller's `random`
            self.blank = self.perceive(spec.blank_observation())
        self.empty_stack: Stack = (self.blank,) * stack_size
        self.network.build(self.states([self.empty_stack]))
        self._q_values = Compiled(lambda *inputs: [self.network(*inputs).q_values], jit_compile)

    def perceive(self, observation: Observation) -> Percept:
        if isinstance(observation, str):
            assert self.texts is not None
            return self.texts[observation]
        return observation

    def pushed(self, stack: Stack, observation: Observation) -> Stack:
        return (*stack[1:], self.perceive(observation))

    def states(self, stacks: Sequence[Stack]) -> np.ndarray:
        """Returns the network's input, [batch, stack, ...]."""
        return batch_features([stack[-1] for stack in stacks])[:, None] if self.spec.is_text else np.array(stacks)

    def q_values(self, states: np.ndarray, seed: tuple[int, int] | None = None) -> np.ndarray:
        """Returns [batch, actions]. Noisy layers add noise only when given a seed."""
        return self._q_values(states, *([] if seed is None else [np.array(seed, np.int64)]))[0]
