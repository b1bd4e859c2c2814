"""A task ties an agent to one kind of problem. It makes the network, the store, the memory and the policy.

To add a kind, subclass `Task` in a package of your own, put `@register_task` on it, and import it before the run.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from dopamine_lm.core.health import Check
from dopamine_lm.core.memory import Cache, Memories, Memory, PrivateMemories, Recorder
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.starting import EarlierRun, start_from_weights
from dopamine_lm.core.watchers import Measure, ValueCheck
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.learning.dormancy import dormancy
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.losses import Loss
from dopamine_lm.networks.q_network import Layer, QNetwork
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import States, Store
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import seeded


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """The parameters of DQNAgent that shape a task, and the run's seed."""

    encoder: Callable[..., Layer] | None  # None leaves the choice to the task
    head: Callable[..., Layer]
    loss: Callable[..., object]
    memory: object  # the settings of a kind of memory, such as a RecurrentMemory, or None
    stack_size: int
    image_format: str | None
    scale_rewards: bool
    scale_observations: bool
    batch_size: int
    temperature: float
    jit_compile: bool
    seed: int


class Task(abc.ABC):
    """One kind of problem. A subclass has the four abstract methods, and overrides the rest only where it differs.

    The three that it makes must agree: a memory's `stack` holds `stack_size` of what the store keeps, and the store's
    batches are what the network reads. A task of arrays can leave the attributes below as they are.
    """

    supports: frozenset[str] = frozenset()  # of DQNAgent's augmentation, novelty_bonus and longest_random_repeat
    caches: Sequence[Cache] = ()  # of what the frozen part of the network has made of observations
    checks: Sequence[Check] = ()  # of a run's health, beside the general ones
    activations = 0  # the numbers that a transition needs in an update, where the weights do not show them
    chat_model = ""  # the name of the language model, if its policy can answer a chat
    is_pretrained = False  # whether the policy is worth evaluating before any training
    logs_samples = False  # whether its actions are Replies, which go to samples.jsonl
    logs_transcripts = False  # whether TensorBoard gets an episode of each evaluation
    uses_exploration = True  # if not, the policy samples by itself
    pays_once = False  # whether only an episode's last step can have a reward
    # If not, updates wait for the step. Then a step that fails leaves nothing behind, not even its actions.
    updates_while_stepping = True

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        self.spec = spec
        self.stored_spec: EnvSpec | None = spec  # what checkpoints hold of it
        self.settings = settings
        self.num_actions = spec.num_actions  # in replay; 0 where each state lists its own
        self.stack_size = settings.stack_size  # the rows of replay that make a state
        self.network = self.new_network()

    @classmethod
    @abc.abstractmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        """Whether this kind is the one for these spaces and settings. The last to be registered is asked first."""

    @abc.abstractmethod
    def new_network(self) -> QNetwork:
        """Makes the online network's layers from `settings.seed`. It is called once, and before the others."""

    @abc.abstractmethod
    def new_store(self) -> Store:
        """Makes what keeps encoded observations for a replay, and makes batches of them, [B, stack_size, ...]."""

    @abc.abstractmethod
    def new_memory(self) -> Memory:
        """Makes the memory of an episode that has not begun."""

    def new_policy(self) -> Policy:
        """Makes what turns memories into actions. It is called once."""
        return Policy(self.network, self.new_store(), self.settings.jit_compile)

    def new_recorder(self, replay: Replay, clip_rewards: bool, novelty_bonus: float = 0.0) -> Recorder:
        """Makes what writes steps to this replay."""
        return Recorder(replay, Memories(self.new_memory, self.caches), clip_rewards)

    def new_measure(self, gamma: float, clip_rewards: bool) -> Measure:
        """Makes what adds metrics to an evaluation, beside its returns."""
        return ValueCheck(gamma, clip_rewards)

    def require_loss(self, loss: Loss) -> None:
        """Refuses a loss that would learn nothing here."""
        return None

    def start_from(self, earlier: EarlierRun, learns_values: bool) -> None:
        """Gives the network what fits of another run's weights."""
        start_from_weights(self.network, earlier, learns_values)

    def metrics(self, learner: Learner, replay: Replay) -> Metrics:
        """Returns its own metrics of an iteration."""
        return dormancy(learner, replay)

    @functools.cached_property
    def policy(self) -> Policy:
        """The policy of the online network."""
        return self.new_policy()

    def private_memories(self) -> Memories:
        """Returns a keeper of memories for episodes that are not learned from."""
        return PrivateMemories(self.new_memory, self.caches)

    def example_states(self) -> States:
        """Returns a batch of one blank state, as the network takes it."""
        store = self.new_store()
        states = store.batch([[store.blank] * self.stack_size])
        return self.network.frozen_stage(states) if self.network.frozen_stage else states


class NoTask(UserError):
    """No kind of task accepts the spaces and the settings."""


TASKS: list[type[Task]] = []
Kind = TypeVar("Kind", bound=type[Task])


def register_task(kind: Kind) -> Kind:
    """A class decorator that offers a kind of task to every agent, ahead of those that were registered before."""
    TASKS.insert(0, kind)
    return kind


def create_task(spec: EnvSpec, settings: TaskSettings) -> Task:
    """Returns the first kind of task that accepts these, with its online network built."""
    kind = next((kind for kind in TASKS if kind.accepts(spec, settings)), None)
    if kind is None:
        raise NoTask(f"No kind of task accepts DQNAgent.encoder and DQNAgent.memory with the spaces {spec}.")
    with building(), seeded(settings.seed):  # a transformer loads here, and would draw from the caller's `random`
        task = kind(spec, settings)
        task.network.scaling.rewards.adapts = settings.scale_rewards
        task.network.build(task.example_states())
    return task
