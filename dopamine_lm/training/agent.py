"""The one agent. DQN, Rainbow and the text agents are choices of its parts."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from dopamine_lm.acting import exploration
from dopamine_lm.acting.memory import Notes, TextHistory
from dopamine_lm.acting.novelty import ActionNovelty
from dopamine_lm.acting.policy import Actor, Percept
from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.values import BatchSize, Copies, Count, Fraction, NonNegative, PositiveCount, PositiveFraction
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located
from dopamine_lm.learning.learner import Learner, NotFinite
from dopamine_lm.learning.losses import QLearningLoss
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.networks.distributions import require_finite
from dopamine_lm.networks.heads import QHead
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay import chunks, stores
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.samplers import UniformSampler
from dopamine_lm.replay.text_stores import TextStateStore, TextStore
from dopamine_lm.training.footprint import require_memory_for_updates
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, run_seed
from dopamine_lm.utils.tally import Tally


@configurable("environment")
class DQNAgent:
    """A Q-learning agent for an environment's spaces. Its methods are the Runner's, and internal.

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
    ) -> None:
        self.steps = 0
        self.epsilon_eval, self.batch_size, self.jit_compile = epsilon_eval, batch_size, jit_compile
        self.tally = Tally()
        self._min_replay_history = min_replay_history
        self._update_period, self._updates_per_period = update_period, updates_per_period
        self._target_update_period, self._target_update_rate = target_update_period, target_update_rate
        self._epsilon_schedule = (min_replay_history, epsilon_decay_period, epsilon_train, epsilon_start)
        self._schedule = learning_rate_schedule and instance(
            learning_rate_schedule, "DQNAgent.learning_rate_schedule", "factor"
        )
        self._learned_up_to = 0  # the step count at the last call of `learning`
        self._recollections: dict[int, TextHistory] = {}  # by lane. A stack of frames is replay's to keep.

        spec, seed = EnvSpec.of(environment), run_seed.get()
        if augmentation and not spec.is_image:
            raise UserError("DQNAgent.augmentation needs observations that are images of uint8. Set it to None.")
        if novelty_bonus and not spec.lists_actions:
            raise UserError("DQNAgent.novelty_bonus needs actions as text. Set it to 0.")
        if longest_random_repeat > 1 and spec.lists_actions:
            raise UserError("DQNAgent.longest_random_repeat needs Discrete actions. Set it to 1.")
        self._persistence = exploration.Persistence(longest_random_repeat) if longest_random_repeat > 1 else None
        self._novelty = ActionNovelty(novelty_bonus) if novelty_bonus else None
        self._rng = np.random.default_rng(derive_seed(seed, "agent"))
        self._acting_seed = derive_seed(seed, "acting")
        with building():
            self.actor = Actor(
                spec,
                encoder=encoder,
                head=head,
                memory=memory,
                stack_size=stack_size,
                temperature=temperature,
                jit_compile=jit_compile,
                seed=seed,
            )
            self._sampler = instance(sampler, "DQNAgent.sampler", "sample")
            self._stack_size, self._horizon, self._gamma = stack_size, update_horizon, gamma
            self.replay = self._replay(replay_capacity, self._sampler)
            require_memory_for_updates(self.actor, batch_size, batches_per_update)
            target = QNetwork(spec, encoder, head, derive_seed(seed, "target"), self.actor.text_memory is not None)
            target.build(self.actor.states([self.actor.blank_state]))
            self.learner = Learner(
                self.actor.network,
                target,
                loss if inspect.isfunction(loss) else instance(loss, "DQNAgent.loss", "__call__"),
                instance(optimizer, "DQNAgent.optimizer", "apply"),
                augmentation and instance(augmentation, "DQNAgent.augmentation", "augment"),
                derive_seed(seed, "learning"),
                jit_compile,
                batches_per_update,
            )

    @property
    def epsilon(self) -> float:
        return exploration.linear_epsilon(self.steps, *self._epsilon_schedule)

    def begin(self, lane: int, first: TimeStep) -> None:
        if self.actor.text_memory:
            self._recollections[lane] = self.actor.new_recollection()
        if self._persistence:
            self._persistence.repeats.pop(lane, None)
        self.replay.begin_episode(lane, self._perceive(lane, first), first.action_mask)

    def act(self) -> list[int]:
        """Returns an action for each lane."""
        allowed = self.replay.current_masks()
        explores = self._rng.random(len(allowed)) < self.epsilon
        actions = np.zeros(len(allowed), np.int64) if explores.all() else self._preferred(allowed)
        if explores.any():
            actions[explores] = exploration.random_allowed(allowed[explores], self._rng)
        if self._persistence:
            self._persistence.extend(actions, explores, allowed, self._rng)
        return actions.tolist()

    def observe(self, lane: int, action: int, step: TimeStep) -> None:
        self.steps += 1
        reward = step.reward
        if recollection := self._recollections.get(lane):
            recollection.took(action)
            name = recollection.notes.actions[0]
            if self._novelty and recollection.notes.uses[name] == 1:
                reward += self._novelty.bonus(name)
        percept = self._perceive(lane, step)
        self.replay.add(lane, action, reward, percept, step.action_mask, step.terminal, step.last)

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Makes the updates and the target sync that have fallen due, while the block steps the lanes.

        The batches are drawn before the block and the weights are not read in it, so timing changes nothing.
        """
        since, until = max(self._learned_up_to, self._min_replay_history), self.steps
        self._learned_up_to = until
        periods = until // self._update_period - since // self._update_period if len(self.replay) else 0
        due = periods * self._updates_per_period
        under_way: list[Callable[[], None]] = []
        for done in range(0, due, self.learner.updates_per_call):
            if len(under_way) == 2:  # one runs and one waits, which leaves the cores no gap
                under_way.pop(0)()
            under_way.append(self._start_updates(min(due - done, self.learner.updates_per_call)))
        yield
        for finish in under_way:
            finish()
        syncs = until // self._target_update_period - since // self._target_update_period
        if syncs > 0:
            self.learner.sync_target(1 - (1 - self._target_update_rate) ** syncs)

    def learn(self) -> None:
        with self.learning():
            pass

    def new_replay(self, observations: int, trains: bool) -> Replay:
        """Makes room for a data set. A replay that `trains` replaces ours, and a step is then an update."""
        capacity = max(observations, 2 * (self._stack_size + self._horizon))
        if not trains:
            return self._replay(capacity, UniformSampler())
        self._min_replay_history, self._update_period, self._updates_per_period = 0, 1, 1
        self.replay = self._replay(capacity, self._sampler)
        return self.replay

    def state(self) -> dict[str, Any]:
        """Returns everything but the online weights and replay's rows."""
        return {
            "steps": self.steps,
            "learned_up_to": self._learned_up_to,
            "rng": self._rng.bit_generator.state,
            "tally": self.tally.state(),
            "learner": self.learner.state(),
            "replay": self.replay.state(),
            # As text, because a game's own words are keys here, and one could be the format's "$array".
            "memories": [json.dumps(dataclasses.asdict(each.notes)) for each in self._recollections.values()],
            "novelty": self._novelty and self._novelty.episodes,
            "repeats": self._persistence and list(self._persistence.repeats.items()),
        }

    def restore(self, state: dict[str, Any], replay_chunks: chunks.Chunks) -> None:
        self.steps, self._learned_up_to = state["steps"], state["learned_up_to"]
        self._rng.bit_generator.state = state["rng"]
        self.tally = Tally(state["tally"])
        self.learner.restore(state["learner"])
        chunks.restore_chunks(self.replay, replay_chunks)
        self.replay.restore(state["replay"])
        if self._novelty:
            self._novelty.episodes[:] = state["novelty"]
        if self._persistence:
            self._persistence.repeats = dict(state["repeats"])
        for lane, notes in enumerate(state.get("memories", ())):
            self._recollections[lane] = self.actor.new_recollection()
            self._recollections[lane].notes = Notes(**json.loads(notes))

    def _replay(self, capacity: int, sampler: Any) -> Replay:
        store, blank = _store_for(self.actor)
        sizes = {"num_actions": self.actor.spec.num_actions, "stack_size": self._stack_size, "horizon": self._horizon}
        return Replay(store, sampler, blank, capacity=capacity, gamma=self._gamma, **sizes)

    def _preferred(self, allowed: np.ndarray) -> np.ndarray:
        states = self.replay.current_states()
        q_values = self.actor.q_values(states, (self._acting_seed, self.steps))
        with located(f"Training stopped at step {self.steps}"):
            require_finite(q_values[allowed])
        scores = q_values - self.actor.repeat_penalties(states) + self.actor.sampling_noise(allowed.shape, self._rng)
        return exploration.best_allowed(scores, allowed)

    def _perceive(self, lane: int, step: TimeStep) -> Percept:
        percept = self._recollections[lane].see(step) if self._recollections else self.actor.perceive(step.observation)
        if truncated := getattr(percept, "truncated", 0):
            self.tally.add("truncated_texts", truncated)
        return percept

    def _start_updates(self, count: int) -> Callable[[], None]:
        step = self.steps
        slots, batches = self.replay.sample(count * self.learner.batches_per_update, self.batch_size, self._rng)
        wait = self.learner.start_updates(batches, self._schedule.factor(step) if self._schedule else 1.0)

        def finish() -> None:
            try:
                errors, metrics = wait()
            except NotFinite as error:
                raise UserError(
                    f"Training stopped at step {step}: {error}. That update was not applied, and the checkpoints "
                    "are intact. Likely causes: a learning rate that is too high, very large rewards or observations "
                    "(scale them, or set Runner.clip_rewards), float16, or a custom loss or encoder."
                ) from None
            self.replay.update_priorities(slots, errors)
            for name, values in metrics.items():
                self.tally.add(name, sum(values.tolist()), count)

        return finish


def _store_for(actor: Actor) -> tuple[stores.Store, Percept]:
    """Returns the store for what this actor perceives, and a blank percept."""
    if actor.texts is None:
        return stores.array_store(actor.blank_state[0]), actor.blank_state[0]
    if actor.text_memory:
        return TextStateStore(actor.texts, actor.spec.num_actions), actor.blank_state
    return TextStore(actor.texts), actor.texts.blank
