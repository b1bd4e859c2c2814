"""The one agent. DQN, Rainbow and the language agents are choices of its parts."""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import gin
import keras
import numpy as np

from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import BatchSize, Copies, Count, Fraction, NonNegative, PositiveCount, PositiveFraction
from dopamine_lm.core.memory import Recorder
from dopamine_lm.core.policy import EPSILON_GREEDY_SETTINGS, EpsilonGreedy, Exploration, linear_epsilon
from dopamine_lm.core.task import TaskSettings, create_task
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.learning.augmentation import Augmentation
from dopamine_lm.learning.footprint import require_memory_for_updates
from dopamine_lm.learning.learner import Hook, Learner, UpdateResult
from dopamine_lm.learning.losses import Loss, QLearningLoss, make_loss
from dopamine_lm.learning.optimizers import Adam, RateSchedule
from dopamine_lm.learning.part_state import restore_part, state_of
from dopamine_lm.learning.scaler import Scaler
from dopamine_lm.networks.heads import QHead
from dopamine_lm.networks.q_network import Layer
from dopamine_lm.replay.batches import Sample
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.chunks import restore_chunks
from dopamine_lm.replay.samplers import Sampler, UniformSampler
from dopamine_lm.runs.checkpoint import Chunks, State
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, run_seed, seeded
from dopamine_lm.utils.tally import Tally, with_spreads

Part = object  # a class or function that makes the part, or the part itself. In gin: @Name or @Name().

# The settings that shape the policy. A stored one is rebuilt from these alone.
POLICY_SETTINGS = (
    *("encoder", "head", "memory", "stack_size", "image_format", "scale_rewards", "scale_observations"),
    *("temperature", "jit_compile", "batch_size"),
)


class _Call(NamedTuple):
    """One call of the learner that is under way. It learns from U batches, in one update or in several."""

    slots: np.ndarray  # [U, batch size], of replay's windows
    wait: Callable[[], UpdateResult]


class PendingUpdates(NamedTuple):
    """The updates that were due between two counts of agent steps, and are running in the background."""

    since: int
    until: int
    calls: list[_Call]


@configurable("environment")
@dataclasses.dataclass(eq=False, repr=False)
class DQNAgent:
    """A Q-learning agent for an environment's spaces. Its attributes and methods are internal.

    The constructor makes the `task`, with its network, and the `policy`. A stored policy needs no more. `start_online`
    or `start_offline` adds what training needs: the `learner`, `explorer`, `replay`, `recorder` and `scaler`.
    Every period counts agent steps, summed over lanes. docs/reference/configuration.md describes the settings.
    """

    environment: object  # anything with Gymnasium's two spaces, or an EnvSpec
    _: dataclasses.KW_ONLY
    gamma: Fraction = 0.99
    update_horizon: PositiveCount = 1  # n, of the n-step returns
    min_replay_history: Count = 20_000  # the warm-up, without updates
    update_period: PositiveCount = 4  # after this many steps,
    updates_per_period: PositiveCount = 1  # this many updates are due
    target_update_period: PositiveCount = 8_000
    target_update_rate: PositiveFraction = 1.0  # 1 is a hard copy, and less is Polyak averaging
    batch_size: BatchSize = 32
    batches_per_update: PositiveCount = 1  # an update takes the mean of their gradients
    replay_capacity: PositiveCount = 1_000_000
    stack_size: Copies = 1
    memory: Part = None
    epsilon_start: Fraction = 1.0
    epsilon_train: Fraction = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Count = 250_000
    longest_random_repeat: PositiveCount = 1
    temperature: NonNegative = 0.0
    novelty_bonus: NonNegative = 0.0
    optimizer: Callable[[], object] | keras.optimizers.Optimizer = Adam
    learning_rate_schedule: Part = None
    encoder: Callable[..., Layer] | None = None
    head: Callable[..., Layer] = QHead
    loss: Callable[..., object] = QLearningLoss
    sampler: Part = UniformSampler
    augmentation: Part = None
    jit_compile: bool = True
    exploration: Part = None
    hooks: Sequence[Part] = ()
    image_format: Literal["channels_first", "channels_last"] | None = None
    scale_rewards: bool = True
    scale_observations: bool = True

    def __post_init__(self) -> None:
        self.seed = run_seed.get()
        self.steps = 0
        self.tally = Tally()  # the learner's metrics since the last iteration
        self.rng = np.random.default_rng(derive_seed(self.seed, "agent"))  # for exploration and for sampling replay
        self.postponed_since: int | None = None  # set while the target's copy and the hooks wait for a failed step
        self._learned_up_to = 0  # the count of steps at the last `start_updates`
        self._call_sizes: list[int] = []  # the counts of updates that one call of the learner may make, largest first
        self._noise_seed = derive_seed(self.seed, "acting")
        self._gin_scope = gin.current_scope()
        self.task = create_task(self._spec(), self._task_settings())
        self.policy = self.task.policy
        self._require_support()

    # Acting. A source calls these for each step of its lanes.

    def begin(self, lane: int, first: TimeStep) -> None:
        """Takes in the first step of a lane's episode."""
        if hasattr(self.explorer, "begin_episode"):
            self.explorer.begin_episode(lane)
        self.recorder.begin(lane, first)
        self._count_in_caches(lane)

    def act(self) -> Sequence[Action]:
        """Returns an action for each lane, by the exploration rule."""
        memories = list(self.recorder.memories)
        try:
            return self.policy.act(memories, self.explorer, self.rng, self.steps, self._noise_seed)
        except UserError as error:
            raise UserError(f"Training stopped at step {self.steps}: {error}") from None

    def observe(self, lane: int, action: Action, step: TimeStep) -> None:
        """Takes in a lane's action and the step that followed, and writes them to replay."""
        self.recorder.add(lane, action, step)
        self.steps += 1
        self._count_in_caches(lane)

    def epsilon(self, step: int) -> float:
        """Returns the share of random actions at this count of steps."""
        warm_up = self.min_replay_history
        return linear_epsilon(step, warm_up, self.epsilon_decay_period, self.epsilon_train, self.epsilon_start)

    # Learning. The learner updates in the background while the environments take their next step.

    def start_updates(self) -> PendingUpdates:
        """Draws the batches of the updates that are due, and starts them on TensorFlow's thread.

        Nothing may read the weights until `finish_updates`. So timing cannot change a run.
        """
        since = max(self._learned_up_to, self._warm_up)
        self._learned_up_to = self.steps
        due = self._updates_due(since)
        self.scaler.catch_up(updates_follow=due > 0)
        labels = None
        if due > 0 and hasattr(self.learner.loss, "label_replay"):
            labels = self.learner.loss.label_replay(self.learner, self.replay)
        calls: list[_Call] = []
        while due > 0:
            if len(calls) == 2:  # one runs and one waits, which leaves the cores no gap
                self._finish_call(calls.pop(0))
            count = next(size for size in self._call_sizes if size <= due)
            calls.append(self._start_call(count, labels))
            due -= count
        if self.postponed_since is not None:
            since = self.postponed_since
            self.postponed_since = None
        return PendingUpdates(since, self.steps, calls)

    def finish_updates(self, pending: PendingUpdates, step_failed: bool = False) -> None:
        """Waits for the updates, sets replay's priorities, copies to the target network, and runs the hooks.

        Hooks may read replay. So if the step that ran meanwhile has failed, they and the copy wait for the next call.
        """
        since, until, calls = pending
        for call in calls:
            self._finish_call(call)
        if step_failed:
            self.postponed_since = since
        elif until > since:  # never during the warm-up
            self._sync_target(since, until)
            for hook in self._hooks:
                hook.after_updates(self.learner, since, until)

    def learn(self) -> None:
        """Makes the updates that are due, and waits for them."""
        self.finish_updates(self.start_updates())

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Makes the updates that are due, while the block runs."""
        pending = self.start_updates()
        try:
            yield
        except BaseException:
            self.finish_updates(pending, step_failed=True)
            raise
        self.finish_updates(pending)

    def _updates_due(self, since: int) -> int:
        if self.steps <= self._warm_up or not len(self.replay):
            return 0
        periods = self.steps // self._period - since // self._period
        return periods * self._updates_per_period

    def _start_call(self, updates: int, labels: np.ndarray | None) -> _Call:
        slots, weights = self._draw(updates * self.batches_per_update)
        rate_factor = self._rate_schedule.factor(self.steps) if self._rate_schedule else 1.0
        sample = self.learner.read(self.replay, slots, weights)
        if labels is not None:  # the loss has made its own returns, so nothing is bootstrapped
            batch = sample.batch._replace(rewards=labels[slots], discounts=np.zeros(slots.shape, np.float32))
            sample = sample._replace(batch=batch)
        return _Call(slots, self.learner.start_updates(sample, self.steps, rate_factor))

    def _draw(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        if hasattr(self.learner.loss, "draw"):
            return self.learner.loss.draw(self.replay, batches, self.rng, self.tally)
        return self.replay.sample(batches, self.batch_size, self.rng)

    def _finish_call(self, call: _Call) -> None:
        errors, metrics = call.wait()
        self.replay.update_priorities(call.slots, errors)
        for name, values in metrics.items():
            self.tally.add(name, sum(values.tolist()), len(values))

    def _sync_target(self, since: int, until: int) -> None:
        """Moves the target network towards the online one, once for each period that has ended between these steps."""
        periods = until // self.target_update_period - since // self.target_update_period
        if periods:
            share = 1 - (1 - self.target_update_rate) ** periods  # 1 for a hard copy
            self.learner.sync_target(share)

    def _count_in_caches(self, lane: int) -> None:
        for cache in self.task.caches:
            cache.count(self.recorder.memories[lane].stack[-1], self.tally)

    # Logging and saving.

    def pop_metrics(self) -> Metrics:
        """Returns the metrics since the last call."""
        metrics: Metrics = {"updates": self.learner.updates}
        if self._explores and isinstance(self.explorer, EpsilonGreedy):
            metrics["epsilon"] = self.explorer.epsilon(self.steps)
        metrics |= {"loss": None, "mean_q": None, "gradient_norm": None}  # until there has been an update
        squares = [np.square(each.numpy(), dtype=float).sum() for each in self.task.network.trainable_variables]
        metrics["weight_norm"] = math.sqrt(sum(squares))
        metrics |= self.task.metrics(self.learner, self.replay)
        counts: Counter[str] = Counter()
        for cache in self.task.caches:
            counts.update(cache.pop_counts(self.tally))
        return {**metrics, **counts, **with_spreads(self.tally.pop_means())}

    def state(self) -> State:
        """Returns all that a checkpoint needs beside the online weights and replay's rows."""
        return {
            "steps": self.steps,
            "learned_up_to": self._learned_up_to,
            "rng": self.rng.bit_generator.state,
            "tally": self.tally.state(),
            "learner": self.learner.state(),
            "scaler": self.scaler.state(),
            "parts": {role: state_of(part) for role, part in self._parts.items()},
            "text_caches": [cache.state() for cache in self.task.caches],
            **self.recorder.state(),
        }

    def restore(self, state: State, replay_chunks: Chunks) -> None:
        """Takes what `state` returned, and replay's rows."""
        self.steps = state["steps"]
        self._learned_up_to = state["learned_up_to"]
        self.rng.bit_generator.state = state["rng"]
        self.tally = Tally(state["tally"])
        self.learner.restore(state["learner"])
        self.scaler.restore(state["scaler"])
        restore_chunks(self.replay, replay_chunks)
        self.replay.restore(state["replay"])
        for cache, saved in zip(self.task.caches, state["text_caches"], strict=True):
            cache.restore(saved)
        for role, part in self._parts.items():
            restore_part(part, state["parts"][role])
        self.recorder.restore(state)

    # Putting the parts together.

    def start_online(self, clip_rewards: bool = False, call_sizes: Sequence[int] = ()) -> None:
        """Makes it ready to learn from the steps that it takes.

        Each count of updates in one call is compiled. Where the steps come unevenly, `call_sizes` limits those counts.
        """
        self._explores = self.task.uses_exploration
        self._warm_up = self.min_replay_history
        self._period = self.update_period
        self._updates_per_period = self.updates_per_period
        self._start(self.replay_capacity, clip_rewards, self.novelty_bonus, call_sizes)

    def start_offline(self, observations: int, clip_rewards: bool) -> None:
        """Makes it ready to learn from a data set of so many observations. Each of its steps is then one update."""
        self._explores = False
        self._warm_up = 0
        self._period = 1
        self._updates_per_period = 1
        self._start(self._capacity_for(observations), clip_rewards, novelty_bonus=0.0, call_sizes=())

    def spare_recorder(self, observations: int, clip_rewards: bool) -> Recorder:
        """Returns a recorder with a replay of its own, for so many observations that are not learned from."""
        replay = self._new_replay(self._capacity_for(observations), UniformSampler())
        self._begin_training(replay)
        return self.task.new_recorder(replay, clip_rewards)

    @functools.cached_property
    def learner(self) -> Learner:
        """The learner, which is made on first use together with the other parts that only training needs."""
        network = self.task.network
        require_memory_for_updates(network, self.batch_size, self.batches_per_update, self.task.activations)
        with gin.config_scope(self._gin_scope), building(), seeded(derive_seed(self.seed, "parts")):
            loss = self._make_parts()
            target = None
            if getattr(loss, "needs_target", True):
                target = network.twin(derive_seed(self.seed, "target"))
            else:
                unused = ("target_update_period", "target_update_rate")
                report_ignored("DQNAgent", unused, f"{type(loss).__name__} has no target network")
            return Learner(
                network,
                target,
                loss,
                instance(self.optimizer, "DQNAgent.optimizer", "apply"),
                augmentation=self._augmentation,
                horizon=self.update_horizon,
                gamma=self.gamma,
                batch_size=self.batch_size,
                batches_per_update=self.batches_per_update,
                seed=derive_seed(self.seed, "learning"),
                jit_compile=self.jit_compile,
            )

    def _make_parts(self) -> Loss:
        self._sampler: Sampler = instance(self.sampler, "DQNAgent.sampler", "sample")
        self._hooks: list[Hook] = [instance(hook, "DQNAgent.hooks", "after_updates") for hook in self.hooks]
        loss = make_loss(self.task.settings.loss, "DQNAgent.loss")
        self.task.require_loss(loss)
        self.explorer: Exploration = EpsilonGreedy(self.epsilon, self.temperature, self.longest_random_repeat)
        if self.exploration:
            report_ignored("DQNAgent", EPSILON_GREEDY_SETTINGS, "DQNAgent.exploration replaces epsilon-greedy")
            self.explorer = instance(self.exploration, "DQNAgent.exploration", "choose")
        self._augmentation: Augmentation | None = None
        if self.augmentation:
            self._augmentation = instance(self.augmentation, "DQNAgent.augmentation", "augment")
        self._rate_schedule: RateSchedule | None = None
        if self.learning_rate_schedule:
            self._rate_schedule = instance(self.learning_rate_schedule, "DQNAgent.learning_rate_schedule", "factor")
        self._parts = {  # whatever may have state, by its name in a checkpoint
            "loss": loss,
            "exploration": self.explorer,
            "augmentation": self._augmentation,
            "sampler": [self._sampler],  # for its variables alone, because replay saves its state
            "rate_schedule": self._rate_schedule,
            **{f"hook_{index}": hook for index, hook in enumerate(self._hooks)},
        }
        return loss

    def _start(self, capacity: int, clip_rewards: bool, novelty_bonus: float, call_sizes: Sequence[int]) -> None:
        learner = self.learner  # this makes the sampler, the hooks and the explorer too
        self.replay = self._new_replay(capacity, self._sampler)
        self._begin_training(self.replay)
        self.recorder = self.task.new_recorder(self.replay, clip_rewards, novelty_bonus)
        self.scaler = Scaler(learner, self.replay)
        self.clip_rewards = clip_rewards
        largest_first = range(learner.updates_per_call, 0, -1)
        self._call_sizes = [size for size in largest_first if size in call_sizes or not call_sizes]
        for hook in self._hooks:
            if hasattr(hook, "begin_training"):
                hook.begin_training(learner, self.replay)

    def _begin_training(self, replay: Replay) -> None:
        if not self.learner.has_begun:
            self.learner.begin_training(replay, self._blank_sample)

    def _blank_sample(self) -> Sample:
        replay = self._new_replay(self._capacity_for(0), UniformSampler())
        blank = self.task.new_store().blank
        replay.begin_episode(0, blank, None)
        replay.add(0, 0, 0.0, blank, None, terminal=True, last=True)
        return self.learner.read(replay, np.zeros(self.batch_size, int), np.ones(self.batch_size, np.float32))

    def _capacity_for(self, observations: int) -> int:
        return max(observations, 2 * (self.task.stack_size + self.learner.window_length))

    def _new_replay(self, capacity: int, sampler: Sampler) -> Replay:
        return Replay(
            self.task.new_store(),
            sampler,
            capacity=capacity,
            num_actions=self.task.num_actions,
            stack_size=self.task.stack_size,
            window_length=self.learner.window_length,
        )

    def _spec(self) -> EnvSpec:
        if isinstance(self.environment, EnvSpec):
            return self.environment
        read_spaces = getattr(self.encoder, "read_spaces", EnvSpec.of)  # one that writes reads a Text space otherwise
        return read_spaces(self.environment)

    def _task_settings(self) -> TaskSettings:
        return TaskSettings(
            encoder=self.encoder,
            head=self.head,
            loss=self.loss,
            memory=self.memory() if callable(self.memory) else self.memory,
            stack_size=self.stack_size,
            image_format=self.image_format,
            scale_rewards=self.scale_rewards,
            scale_observations=self.scale_observations,
            batch_size=self.batch_size,
            temperature=self.temperature,
            jit_compile=self.jit_compile,
            seed=self.seed,
        )

    def _require_support(self) -> None:
        supports = self.task.supports
        if self.augmentation and "augmentation" not in supports:
            raise UserError("DQNAgent.augmentation needs observations that are images of uint8. Set it to None.")
        if self.novelty_bonus and "novelty_bonus" not in supports:
            raise UserError("DQNAgent.novelty_bonus needs a list of actions as text. Set it to 0.")
        if self.longest_random_repeat > 1 and "longest_random_repeat" not in supports:
            raise UserError("DQNAgent.longest_random_repeat needs Discrete actions. Set it to 1.")
