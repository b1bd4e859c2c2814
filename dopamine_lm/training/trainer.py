"""What an experiment asks of the thing that it trains, and how a DQNAgent answers."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.replay.chunks import Chunks, live_chunks
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.training.agent import DQNAgent
from dopamine_lm.training.evaluation import Evaluation, Evaluator, StopCheck
from dopamine_lm.utils.tally import Tally

_LARGEST_WEIGHT = 2e19  # the product of two overflows float32


class Snapshot(NamedTuple):
    policy: dict[str, np.ndarray]
    state: dict[str, Any]
    chunks: Chunks


class Training(Protocol):
    spec: EnvSpec
    foreign_agent: str | None  # the class of an agent that is not ours, which is saved between iterations only

    @property
    def steps(self) -> int: ...

    @property
    def tally(self) -> Tally:
        """Of the training episodes that have ended."""

    def describe(self) -> str:
        """Names the model, for the line that a run starts with."""

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        """Returns the step count at which this iteration's training is over."""

    def advance(self, until: int, check: StopCheck) -> None:
        """Trains for the shortest stretch that it can."""

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation: ...

    def pop_metrics(self) -> Metrics: ...

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot: ...

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> list[str]:
        """Returns the reasons why the resume is not exact."""


class Collector(Protocol):
    tally: Tally

    def step(self) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> list[str]: ...


class AgentTraining:
    foreign_agent: str | None = None

    def __init__(self, agent: DQNAgent, collector: Collector, evaluator: Evaluator, has_epsilon: bool = True) -> None:
        self.spec, self._has_epsilon = agent.actor.spec, has_epsilon
        self.agent, self._collector, self._evaluator = agent, collector, evaluator

    @property
    def steps(self) -> int:
        return self.agent.steps

    @property
    def tally(self) -> Tally:
        return self._collector.tally

    def describe(self) -> str:
        network = self.agent.actor.network
        encoder = getattr(network.encoder, "reader", network.encoder)
        name = getattr(getattr(encoder, "backbone", None), "name", type(encoder).__name__)
        weights = sum(math.prod(variable.shape) for variable in network.trainable_variables)
        return f"{name} with {type(network.head).__name__} ({weights:,} weights learn)"

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        return max((iteration + 1) * training_steps, began_at + 1)  # a batch of completions can span iterations

    def advance(self, until: int, check: StopCheck) -> None:
        self._collector.step()
        if self.agent.steps >= until:
            self.agent.learn()  # what the iteration's last steps made due

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        return self._evaluator(seeds, min_steps, check)

    def pop_metrics(self) -> Metrics:
        agent = self.agent
        metrics: Metrics = {
            "updates": agent.learner.updates,
            **({"epsilon": agent.epsilon} if self._has_epsilon else {}),
            **dict.fromkeys(("loss", "mean_q", "gradient_norm")),
        }
        if agent.actor.texts is not None:
            metrics["truncated_texts"] = int(agent.tally.pop_total("truncated_texts"))
            metrics["cache_hits"], metrics["cache_misses"] = agent.actor.texts.pop_counts()
        return metrics | agent.tally.pop_means()

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        agent = self.agent
        policy = agent.actor.network.weights()
        trainable = (name for name, variable in agent.actor.network.variables.items() if variable.trainable)
        is_huge = any(np.abs(policy[name]).max(initial=0) > _LARGEST_WEIGHT for name in trainable)
        if is_huge or not all(np.isfinite(array).all() for array in policy.values()):
            raise UserError(
                f"Training stopped at step {agent.steps}: the weights overflowed, and were not saved. "
                "The likely cause is a learning rate that is far too high."
            )
        state = {"agent": agent.state(), "collector": self._collector.state()}
        return Snapshot(policy, state, live_chunks(agent.replay, saved_chunks))

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> list[str]:
        self.agent.actor.network.load(checkpoint.policy())
        self.agent.restore(state["agent"], checkpoint.replay_chunks())
        return self._collector.restore(state["collector"])
