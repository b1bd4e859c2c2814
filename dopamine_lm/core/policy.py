"""The one path from memories to actions, and ε-greedy exploration. B is the number of lanes, and A of actions."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from dopamine_lm.core.memory import Memory
from dopamine_lm.envs.actions import Action
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.stores import States, Store
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.padding import bucket

EPSILON_GREEDY_SETTINGS = ("epsilon_start", "epsilon_train", "epsilon_decay_period", "longest_random_repeat")


class Options:
    """The choice in B lanes among A actions, as an exploration rule sees it.

    The network runs only when a value is read, so a rule that acts at random costs no forward pass.
    """

    def __init__(self, allowed: np.ndarray, step: int, read: Callable[[str], np.ndarray]) -> None:
        self.allowed = allowed  # [B, A] bool
        self.step = step  # agent steps so far
        self._read = read

    def __getitem__(self, name: str) -> np.ndarray:
        """Returns an output of the head, such as "q_values", or "scores": the Q-values less the policy's penalties."""
        return self._read(name)

    def of_lane(self, lane: int, num_actions: int) -> "Options":
        """Returns the [1, `num_actions`] options of one lane, without the batch's padding."""
        own = np.s_[lane : lane + 1, :num_actions]
        return Options(self.allowed[own], self.step, lambda name: self[name][own])


class Exploration(Protocol):
    """A rule that chooses actions in training.

    It may also have `begin_episode(lane)`, and `state()` with `restore(state)` to be saved in checkpoints.
    """

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        """Returns [B] allowed actions. Draw from `rng` alone, so that a run continues exactly."""


class Policy:
    """Memories in, actions out. Training, evaluation, servers, loaded policies and `collect` all act through it.

    Args:
        store: of the kind that replay uses, to make a batch of the memories' stacks.
    """

    largest_batch = 64  # of one episode's steps, for `inspect`
    acts_on_every_step = True  # if not, a step whose action is known already is not shown to it

    def __init__(self, network: QNetwork, store: Store, jit_compile: bool) -> None:
        self.network = network
        self._store = store
        self._jit_compile = jit_compile
        self._compiled = functools.cache(self._compile)

    def options(self, memories: Sequence[Memory], step: int = 0, noise_seed: int | None = None) -> Options:
        """Returns the choice that these B memories face. Noisy layers add noise only if there is a `noise_seed`."""
        stacks = [memory.stack for memory in memories]
        allowed = self._allowed(memories)
        seeds = [] if noise_seed is None else [np.array([noise_seed, step], np.int64)]
        found: dict[str, np.ndarray] = {}

        def read(name: str) -> np.ndarray:
            if name in found:
                return found[name]
            states = self._store.batch(stacks)
            output = "q_values" if name == "scores" else name
            (found[output],) = self._compiled(output)(states, *seeds)
            if output == "q_values":
                require_finite(found[output][allowed])
                found["scores"] = found[output] - self.penalties(states)
            return found[name]

        return Options(allowed, step, read)

    def act(
        self,
        memories: Sequence[Memory],
        exploration: Exploration,
        rng: np.random.Generator,
        step: int = 0,
        noise_seed: int | None = None,
    ) -> Sequence[Action]:
        """Returns an action for each memory. Training gives its count of steps, and a `noise_seed`."""
        return _chosen(exploration, self.options(memories, step, noise_seed), rng)

    def act_apart(
        self, memories: Sequence[Memory], exploration: Exploration, rngs: Sequence[np.random.Generator | None]
    ) -> tuple[Sequence[Action], Options]:
        """Like `act`, with a generator for each memory, so that no episode depends on its neighbours.

        A memory whose generator is None only keeps the batch's shape, and its action means nothing.
        """
        options = self.options(memories)
        actions = [0] * len(memories)
        for lane, rng in enumerate(rngs):
            if rng is not None:
                own_options = options.of_lane(lane, len(memories[lane].allowed))
                (actions[lane],) = _chosen(exploration, own_options, rng)
        return actions, options

    def penalties(self, states: States) -> np.ndarray | float:
        """Returns [B, A]: what is taken off each Q-value when an action is chosen. It never enters a target."""
        return 0.0

    def padded(self, memories: list[Memory]) -> list[Memory]:
        """Fills a batch up to one of a few sizes, because each size is compiled."""
        return memories + memories[:1] * (bucket(len(memories), 1) - len(memories))

    def adopt(self, memory: Memory, action: int | str) -> Action:
        """Returns an action that someone else took, in the form that `act` would have given it."""
        return action

    def _allowed(self, memories: Sequence[Memory]) -> np.ndarray:
        """Returns [B, A] bool, as wide as the network's output."""
        return np.array([memory.allowed for memory in memories])

    def _compile(self, output: str) -> Compiled:
        return Compiled(lambda *inputs: [getattr(self.network(*inputs), output)], self._jit_compile)


class EpsilonGreedy:
    """Takes a random allowed action with probability ε, and otherwise the best one.

    Args:
        epsilon: ε as a function of the agent's step count.
        temperature: above 0, the action that is not random is drawn from the softmax of the scores.
        longest_repeat: a random action is held for 1 to this many steps, all as likely (after Dabney et al. 2021).
    """

    def __init__(self, epsilon: Callable[[int], float], temperature: float = 0.0, longest_repeat: int = 1) -> None:
        self.epsilon = epsilon
        self._temperature = temperature
        self._longest_repeat = longest_repeat
        self._repeats: dict[int, list[int]] = {}  # by lane: the held action, and how many more steps it gets

    def choose(self, options: Options, rng: np.random.Generator) -> np.ndarray:
        """Returns [B] actions."""
        allowed = options.allowed
        explores = rng.random(len(allowed)) < self.epsilon(options.step)
        exploring = np.count_nonzero(explores)  # faster than .all() and .any()
        if exploring == len(allowed):
            actions = random_allowed(allowed, rng)
        else:
            noise = rng.gumbel(0, self._temperature, allowed.shape) if self._temperature else 0.0
            actions = best_allowed(options["scores"] + noise, allowed)
            if exploring:
                actions[explores] = random_allowed(allowed[explores], rng)
        if self._longest_repeat > 1:
            self._hold_random_actions(actions, explores, allowed, rng)
        return actions

    def begin_episode(self, lane: int) -> None:
        """Lets go of the lane's held action."""
        self._repeats.pop(lane, None)

    def state(self) -> list[tuple[int, list[int]]]:
        """Returns the held actions, for a checkpoint."""
        return list(self._repeats.items())

    def restore(self, state: list[tuple[int, list[int]]]) -> None:
        """Takes what `state` returned."""
        self._repeats = dict(state)

    def _hold_random_actions(
        self, actions: np.ndarray, explores: np.ndarray, allowed: np.ndarray, rng: np.random.Generator
    ) -> None:
        for lane, chosen in enumerate(actions.tolist()):
            held, steps_left = self._repeats.pop(lane, (chosen, 0))
            if steps_left and allowed[lane, held]:
                actions[lane] = held
                self._repeats[lane] = [held, steps_left - 1]
            elif explores[lane]:
                self._repeats[lane] = [chosen, int(rng.integers(self._longest_repeat))]


def linear_epsilon(step: int, warm_up: int, decay_period: int, final: float, start: float = 1.0) -> float:
    """Dopamine's schedule of ε: `start` through the warm-up, then a straight line down to `final`."""
    if step < warm_up:
        return start
    remaining = max(0.0, 1.0 - (step - warm_up) / decay_period) if decay_period else 0.0
    return final + (start - final) * remaining


def best_allowed(scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Maps [B, A] scores and masks to the [B] best allowed actions."""
    return np.where(allowed, scores, -np.inf).argmax(axis=-1)


def random_allowed(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Maps [B, A] masks to [B] allowed actions, all as likely."""
    return best_allowed(rng.random(allowed.shape), allowed)


def require_finite(q_values: np.ndarray) -> None:
    """NumPy's argmax would take a NaN for the best action, and say nothing."""
    if np.count_nonzero(np.isfinite(q_values)) < q_values.size:  # faster than .all()
        raise UserError(
            "The network gave Q-values that are NaN or infinite, so it cannot act. Likely causes: a learning rate "
            "that is too high, very large observations, or float16."
        )


def _chosen(exploration: Exploration, options: Options, rng: np.random.Generator) -> list[int]:
    actions = np.asarray(exploration.choose(options, rng))
    lanes, width = options.allowed.shape
    if actions.shape == (lanes,) and actions.dtype.kind in "iu":
        listed = actions.tolist()
        if all(0 <= action < width and options.allowed.item(lane, action) for lane, action in enumerate(listed)):
            return listed
    raise UserError(
        f"DQNAgent.exploration must return an allowed action for each of {lanes} lanes, "
        f"and {type(exploration).__name__} returned {actions!r}."
    )
