"""The one path from states to actions. Training, evaluation, saved policies and `collect` all take it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from dopamine_lm.core.memory import Memory
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.networks.distributions import require_finite
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.stores import Stack
from dopamine_lm.utils.compiled import Compiled


class PolicyTask(Protocol):
    """What a policy needs from its task. `tasks.Task` has the rest."""

    spec: Any
    network: QNetwork
    caches: Sequence[Any]

    def new_memory(self) -> Memory: ...

    def encode_texts(self, steps: Collection[TimeStep]) -> None: ...

    def batch(self, stacks: Sequence[Stack]) -> Any:
        """Returns the network's input."""

    def batch_masks(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Returns [B, A], as wide as the network's output."""

    def penalties(self, states: Any) -> np.ndarray | float:
        """Returns what is taken off each Q-value when an action is chosen. It never enters a target."""


class Options:
    """The choice in B lanes among A actions, as an exploration rule sees it.

    The network runs only when a value is read, so a rule that acts at random costs no forward pass.
    """

    def __init__(self, allowed: np.ndarray, step: int, read: Callable[[str], np.ndarray]) -> None:
        self.allowed = allowed  # [B, A] bool
        self.step = step  # agent steps so far
        self._read = read

    def __getitem__(self, name: str) -> np.ndarray:
        """Returns an output of the head, such as "q_values", or "scores": the Q-values less the task's penalties."""
        return self._read(name)

    def of_lane(self, lane: int, num_actions: int) -> "Options":
        own = np.s_[lane : lane + 1, :num_actions]
        return Options(self.allowed[own], self.step, lambda name: self[name][own])


class Exploration(Protocol):
    """It may also have `begin_episode(lane)`, and `state()` with `restore(state)` to be saved in checkpoints."""

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        """Returns an allowed action for each lane. Draw from `rng` alone, so that a run continues exactly."""


class Policy:
    def __init__(self, task: PolicyTask, temperature: float, jit_compile: bool) -> None:
        self.task, self.network, self.temperature = task, task.network, temperature
        self._compiled = functools.cache(
            lambda name: Compiled(lambda *inputs: [getattr(self.network(*inputs), name)], jit_compile)
        )

    def act(
        self,
        memories: Sequence[Memory],
        exploration: Exploration,
        rng: np.random.Generator | Sequence[np.random.Generator | None],
        step: int = 0,
        noise_seed: int | None = None,
    ) -> tuple[list[int], Options]:
        """Returns an action for each episode's memory, and the options that they were chosen from.

        Args:
            rng: one generator for the batch; or one for each episode, so that none depends on its neighbours. An
                episode whose generator is None only keeps the batch's shape, and gets action 0.
        """
        options = self.options(memories, step, noise_seed)
        if self.network.core:
            for memory, hidden in zip(memories, options["features"], strict=True):
                memory.hidden = hidden  # type: ignore[attr-defined]
        if isinstance(rng, np.random.Generator):
            return _chosen(exploration, options, rng), options
        lanes = (options.of_lane(lane, len(memory.allowed)) for lane, memory in enumerate(memories))
        return [_chosen(exploration, each, own)[0] if own else 0 for each, own in zip(lanes, rng, strict=True)], options

    def options(self, memories: Sequence[Memory], step: int = 0, noise_seed: int | None = None) -> Options:
        """Noisy layers add noise only when there is a `noise_seed`."""
        stacks, allowed = [each.stack for each in memories], self.task.batch_masks([each.allowed for each in memories])
        seed = [] if noise_seed is None else [np.array([noise_seed, step], np.int64)]
        found: dict[str, Any] = {}

        def read(name: str) -> np.ndarray:
            if not found:
                found["states"] = self.task.batch(stacks)
            output = "q_values" if name == "scores" else name
            if output not in found:
                found[output] = self._compiled(output)(found["states"], *seed)[0]
                if output == "q_values":
                    require_finite(found[output][allowed])
                    found["scores"] = found[output] - self.task.penalties(found["states"])
            return found[name]

        return Options(allowed, step, read)


def _chosen(exploration: Exploration, options: Options, rng: np.random.Generator) -> list[int]:
    actions, masks = np.asarray(exploration.choose(options, rng)), options.allowed
    if actions.shape == masks.shape[:1] and actions.dtype.kind in "iu":
        listed = actions.tolist()
        if all(0 <= action < masks.shape[1] and masks.item(lane, action) for lane, action in enumerate(listed)):
            return listed
    raise UserError(
        f"DQNAgent.exploration must return an allowed action for each of {len(masks)} lanes, "
        f"and {type(exploration).__name__} returned {actions!r}."
    )
