"""The gin facade that puts an agent together. DQN, Rainbow and the text agents are choices of its parts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np

from dopamine_lm.acting.exploration import EPSILON_GREEDY_SETTINGS, EpsilonGreedy, linear_epsilon
from dopamine_lm.acting.novelty import ActionNovelty
from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import BatchSize, Copies, Count, Fraction, NonNegative, PositiveCount, PositiveFraction
from dopamine_lm.core.agent import Agent
from dopamine_lm.core.task import TaskSettings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.learning.hooks import TargetSync
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.losses import QLearningLoss
from dopamine_lm.learning.objective import Objective, Sample
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.learning.updater import Updater, UpdateSchedule
from dopamine_lm.networks.heads import QHead
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.samplers import UniformSampler
from dopamine_lm.tasks.factory import create_task
from dopamine_lm.training.footprint import require_memory_for_updates
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, run_seed, seeded
from dopamine_lm.writing.lora.network import Lora
from dopamine_lm.writing.lora.task import Turns
from dopamine_lm.writing.top_k.task import Writing

_NEEDS = {
    "augmentation": "observations that are images of uint8. Set it to None",
    "novelty_bonus": "a list of actions as text. Set it to 0",
    "longest_random_repeat": "Discrete actions. Set it to 1",
}


@configurable("environment")
class DQNAgent:
    """A Q-learning agent for an environment's spaces. Its attributes and methods are internal.

    Every period counts agent steps, summed over lanes. docs/configuration.md describes the parameters.
    """

    def __init__(
        self,
        environment: Any,
        *,
        gamma: Fraction = 0.99,
        update_horizon: PositiveCount = 1,
        min_replay_history: Count = 20_000,
        update_period: PositiveCount = 4,
        updates_per_period: PositiveCount = 1,
        target_update_period: PositiveCount = 8_000,
        target_update_rate: PositiveFraction = 1.0,
        batch_size: BatchSize = 32,
        batches_per_update: PositiveCount = 1,
        replay_capacity: PositiveCount = 1_000_000,
        stack_size: Copies = 1,
        memory: Any = None,
        epsilon_start: Fraction = 1.0,
        epsilon_train: Fraction = 0.01,
        epsilon_eval: Fraction = 0.001,
        epsilon_decay_period: Count = 250_000,
        longest_random_repeat: PositiveCount = 1,
        temperature: NonNegative = 0.0,
        novelty_bonus: NonNegative = 0.0,
        optimizer: Callable[[], Any] | keras.optimizers.Optimizer = Adam,
        learning_rate_schedule: Any = None,
        encoder: Callable[..., Any] | None = None,
        head: Callable[..., Any] = QHead,
        loss: Callable[..., Any] = QLearningLoss,
        sampler: Any = UniformSampler,
        augmentation: Any = None,
        jit_compile: bool = True,
        exploration: Any = None,
        hooks: Sequence[Any] = (),
        image_format: Literal["channels_first", "channels_last"] | None = None,
        scale_rewards: bool = True,
        scale_observations: bool = True,
    ) -> None:
        self.epsilon_eval, self.batch_size, self.jit_compile = epsilon_eval, batch_size, jit_compile
        self._seed, self._capacity, self._novelty_bonus = run_seed.get(), replay_capacity, novelty_bonus
        self._schedule = UpdateSchedule(min_replay_history, update_period, updates_per_period)
        self._agent: Agent | None = None

        spaces = environment if isinstance(environment, Writing | Turns) else EnvSpec.of(environment, encoder is Lora)
        shaping = TaskSettings(
            encoder, head, memory, stack_size, image_format, jit_compile, scale_rewards, scale_observations
        )
        self.task = task = create_task(spaces, shaping, self._seed)
        for name, is_used in zip(_NEEDS, (augmentation, novelty_bonus, longest_random_repeat > 1), strict=True):
            if is_used and name not in task.supports:
                raise UserError(f"DQNAgent.{name} needs {_NEEDS[name]}.")
        require_memory_for_updates(task, batch_size, batches_per_update)
        self.policy = task.new_policy(task, temperature, jit_compile)

        def epsilon(step: int) -> float:
            return linear_epsilon(step, min_replay_history, epsilon_decay_period, epsilon_train, epsilon_start)

        if exploration:
            report_ignored("DQNAgent", EPSILON_GREEDY_SETTINGS, "DQNAgent.exploration replaces epsilon-greedy")
        with building(), seeded(derive_seed(self._seed, "parts")):
            self._sampler = instance(sampler, "DQNAgent.sampler", "sample")
            self._hooks = [instance(hook, "DQNAgent.hooks", "after_updates") for hook in hooks]
            self._parts = {
                "loss": loss if inspect.isfunction(loss) else instance(loss, "DQNAgent.loss", "__call__"),
                "exploration": _optional(exploration, "exploration", "choose")
                or EpsilonGreedy(epsilon, temperature, longest_random_repeat),
                "augmentation": _optional(augmentation, "augmentation", "augment"),
                "sampler": [self._sampler],  # for its variables alone, because replay saves its state
                "rate_schedule": _optional(learning_rate_schedule, "learning_rate_schedule", "factor"),
                **{f"hook_{index}": hook for index, hook in enumerate(self._hooks)},
            }
            objective, target = Objective(self._parts["loss"]), None
            if objective.needs_target:
                target = task.network.twin(derive_seed(self._seed, "target"))
                self._hooks.insert(0, TargetSync(target_update_period, target_update_rate))
            else:
                unused = ("target_update_period", "target_update_rate")
                report_ignored("DQNAgent", unused, f"{type(objective.loss).__name__} has no target network")
            self.learner = Learner(
                task.network,
                target,
                objective,
                instance(optimizer, "DQNAgent.optimizer", "apply"),
                self._parts["augmentation"],
                horizon=update_horizon,
                gamma=gamma,
                example=self._example,
                seed=derive_seed(self._seed, "learning"),
                jit_compile=jit_compile,
                batch_size=batch_size,
                batches_per_update=batches_per_update,
            )

    @property
    def steps(self) -> int:
        return self._agent.steps if self._agent else 0

    def online(self, clip_rewards: bool = False, call_sizes: Sequence[int] = ()) -> Agent:
        """Returns an agent that learns from the steps that it takes.

        Each count of updates in one call is compiled. Where the steps come unevenly, `call_sizes` limits those counts.
        """
        replay = self._replay(self._capacity, self._sampler, self.learner)
        self.learner.begin_training(replay)
        novelty = ActionNovelty(self._novelty_bonus) if self._novelty_bonus else None
        recorder = self.task.new_recorder(replay, self.task.new_memory, clip_rewards, novelty)
        return self._assemble(recorder, self._schedule, call_sizes)

    def offline(self, observations: int, clip_rewards: bool) -> Agent:
        """Returns an agent whose replay has room for a data set. Each of its steps is one update."""
        return self._assemble(self.recorder_for(observations, clip_rewards, self._sampler), UpdateSchedule())

    def recorder_for(self, observations: int, clip_rewards: bool, sampler: Any = None) -> Recorder:
        capacity = max(observations, 2 * (self.task.stack_size + self.learner.window_length))
        replay = self._replay(capacity, sampler or UniformSampler(), self.learner)
        self.learner.begin_training(replay)
        return self.task.new_recorder(replay, self.task.new_memory, clip_rewards, None)

    def _assemble(self, recorder: Recorder, schedule: UpdateSchedule, call_sizes: Sequence[int] = ()) -> Agent:
        rng, rates = np.random.default_rng(derive_seed(self._seed, "agent")), self._parts["rate_schedule"]
        sizes = [size for size in range(self.learner.updates_per_call, 0, -1) if size in call_sizes or not call_sizes]
        updater = Updater(self.learner, recorder.replay, schedule, rates, self._hooks, rng, sizes)
        self._agent = Agent(self.task, self.policy, recorder, updater, self._parts, derive_seed(self._seed, "acting"))
        return self._agent

    def _replay(self, capacity: int, sampler: Any, learner: Learner) -> Replay:
        sizes = {"num_actions": self.task.num_actions, "stack_size": self.task.stack_size}
        return Replay(self.task.new_store(), sampler, capacity=capacity, window_length=learner.window_length, **sizes)

    def _example(self, learner: Learner) -> Sample:
        """Returns a batch of blank transitions."""
        replay = self._replay(2 * (self.task.stack_size + learner.window_length), UniformSampler(), learner)
        blank = self.task.new_store().blank
        replay.begin_episode(0, blank, None)
        replay.add(0, 0, 0.0, blank, None, terminal=True, last=True)
        return learner.read(replay, np.zeros(self.batch_size, int), np.ones(self.batch_size, np.float32))


def _optional(part: Any, setting: str, method: str) -> Any:
    return part and instance(part, f"DQNAgent.{setting}", method)
