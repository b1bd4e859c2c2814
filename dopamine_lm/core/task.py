"""A task ties an agent to one kind of problem: it gives the state's structure, its store, and the networks."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.core.memory import Memory
from dopamine_lm.core.policy import Policy
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.scaling import Auto, in_units
from dopamine_lm.replay.stores import Stack, Store
from dopamine_lm.text.cache import TextCache
from dopamine_lm.text.states import offer_width


class TaskSettings(NamedTuple):
    """The parameters of DQNAgent that shape a task."""

    encoder: Callable[..., Any] | None
    head: Callable[..., Any]
    memory: Any
    stack_size: int
    image_format: str | None
    jit_compile: bool
    scale_rewards: bool = True
    scale_observations: bool = True


@dataclasses.dataclass
class Task:
    spec: Any  # the environment's EnvSpec, or None where a language model writes
    num_actions: int  # 0 where each step lists its own
    stack_size: int
    network: QNetwork  # the online network, whose frozen stage encodes the texts
    new_network: Callable[[int], QNetwork]  # from a seed, without weights yet
    new_store: Callable[[], Store]
    new_memory: Callable[[], Memory]
    supports: frozenset[str] = frozenset()  # which of DQNAgent's optional parts make sense here
    caches: Sequence[TextCache] = ()
    texts_of: Sequence[Callable[[TimeStep], Iterable[str]]] = ()  # for each cache, what a memory will ask of it
    repeat_penalty: float | Auto = 0.0
    activations: int = 0  # the numbers that a transition needs in an update, where its weights do not show them
    encode_tensors: Callable[[Any], Any] | None = None  # what a memory does to arrays, for an exported graph
    new_policy: Callable[..., Any] = Policy
    new_recorder: Callable[..., Any] = Recorder

    @functools.cached_property
    def _store(self) -> Store:
        return self.new_store()

    def batch(self, stacks: Sequence[Stack]) -> Any:
        return self._store.batch(stacks)

    def example_states(self) -> Any:
        return self.batch([[self._store.blank] * self.stack_size])

    def batch_masks(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        if self.num_actions:
            return np.array(masks)
        lengths = [len(mask) for mask in masks]
        return np.arange(offer_width(lengths)) < np.array(lengths)[:, None]

    def encode_texts(self, steps: Collection[TimeStep]) -> None:
        """Encodes the new texts of several lanes in one batch, before their memories see them."""
        for cache, texts_of in zip(self.caches, self.texts_of, strict=True):
            cache.expect(text for step in steps for text in texts_of(step))

    def penalties(self, states: Any) -> np.ndarray | float:
        if not self.repeat_penalty:
            return 0.0
        return in_units(self.repeat_penalty, 0.1, self.network.scaling.rewards.unit) * states.tried[..., 1]

    def truncated_texts(self, stack: Stack) -> int:
        """Counts the texts of the newest observation that were too long for their encoder."""
        if isinstance(stack[-1], Mapping):
            return sum(self.truncated_texts([each]) for each in stack[-1].values())
        return getattr(stack[-1], "truncated", 0)
