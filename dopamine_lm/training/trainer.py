"""Trains our own Agent, through the methods that an Experiment calls. `ForeignTraining` has them too."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from dopamine_lm.acting.exploration import EpsilonGreedy
from dopamine_lm.core.agent import Agent
from dopamine_lm.core.evaluation import Evaluator, StopCheck
from dopamine_lm.core.foreign_agent import ForeignTraining
from dopamine_lm.errors import UserError
from dopamine_lm.learning.dormancy import dormant_share
from dopamine_lm.replay.chunks import live_chunks
from dopamine_lm.runs.checkpoint import Checkpoint, Snapshot
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.samples import Sample
from dopamine_lm.training.episode_tally import EpisodeTally
from dopamine_lm.utils.tally import Tally, with_spreads

_LARGEST_WEIGHT = 2e19  # the product of two overflows float32


class Collector(Protocol):
    """It may also have `is_whole`, which says whether the run can be saved after `step` has raised."""

    def step(self) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> list[str]: ...


class AgentTraining:
    foreign_agent: str | None = None  # the class of an agent that is not ours, which is saved between iterations only

    def __init__(
        self,
        agent: Agent,
        collector: Collector,
        evaluator: Evaluator,
        has_epsilon: bool = True,
        more_metrics: Callable[[], Metrics] = dict,
        logged_returns: Sequence[float] = (),
    ) -> None:
        """`logged_returns` are those of the data set's episodes, in a run that learns from their rewards."""
        self.logged_returns = logged_returns
        agent.episodes = EpisodeTally()
        self._more_metrics, self.writes_text = more_metrics, agent.task.spec is None or agent.task.spec.writes_actions
        self.spec, is_epsilon_greedy = agent.task.spec, isinstance(agent.exploration, EpsilonGreedy)
        self._has_epsilon = has_epsilon and is_epsilon_greedy and not self.spec.writes_actions
        self.agent, self.collector, self.evaluate = agent, collector, evaluator

    @property
    def steps(self) -> int:
        return self.agent.steps

    @property
    def tally(self) -> Tally:
        """The returns and lengths of the training episodes that have ended."""
        return self.agent.episodes

    @property
    def is_whole(self) -> bool:
        """Whether the run can be saved, after `advance` has raised."""
        return getattr(self.collector, "is_whole", False)

    def describe(self) -> str:
        """Names the model, for the line that a run starts with."""
        network = self.agent.task.network
        encoders = [getattr(each, "reader", each) for each in network.encoders]
        name = " + ".join(getattr(getattr(each, "backbone", None), "name", type(each).__name__) for each in encoders)
        weights = sum(math.prod(variable.shape) for variable in network.trainable_variables)
        return f"{name} with {type(network.head).__name__} ({weights:,} weights learn)"

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        """Returns the step count at which this iteration's training is over."""
        return max((iteration + 1) * training_steps, began_at + 1)  # a batch of completions can span iterations

    def advance(self, until: int, check: StopCheck) -> None:
        """Trains for one step of the lanes, or one batch of completions."""
        self.collector.step()
        if self.agent.steps >= until:
            self.agent.learn()  # what the iteration's last steps made due

    def pop_metrics(self) -> Metrics:
        agent, trainable = self.agent, self.agent.task.network.trainable_variables
        metrics: Metrics = {
            "updates": agent.learner.updates,
            **({"epsilon": agent.exploration.epsilon(agent.steps)} if self._has_epsilon else {}),
            **dict.fromkeys(("loss", "mean_q", "gradient_norm")),
            "weight_norm": math.sqrt(sum(np.square(each.numpy(), dtype=float).sum() for each in trainable)),
        }
        if self.spec and not self.spec.writes_actions:
            metrics["dormant_units"] = dormant_share(agent.learner, agent.replay)
        if agent.task.caches:
            metrics["truncated_texts"] = int(agent.tally.pop_total("truncated_texts"))
            counts = zip(*(cache.pop_counts() for cache in agent.task.caches), strict=True)
            metrics["cache_hits"], metrics["cache_misses"] = map(sum, counts)
        return metrics | with_spreads(agent.tally.pop_means()) | self._more_metrics()

    def pop_samples(self) -> list[Sample]:
        samples, self.agent.samples = self.agent.samples, []
        return samples

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        agent = self.agent
        policy = agent.task.network.weights()
        trainable = (name for name, variable in agent.task.network.variables.items() if variable.trainable)
        is_huge = any(np.abs(policy[name]).max(initial=0) > _LARGEST_WEIGHT for name in trainable)
        if is_huge or not all(np.isfinite(array).all() for array in policy.values()):
            raise UserError(
                f"Training stopped at step {agent.steps}: the weights overflowed, and were not saved. "
                "The likely cause is a learning rate that is far too high."
            )
        state = {"agent": agent.state(), "collector": {"tally": agent.episodes.state(), **self.collector.state()}}
        return Snapshot(policy, state, live_chunks(agent.replay, saved_chunks))

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> list[str]:
        """Returns the reasons why the resume is not exact."""
        self.agent.task.network.load(checkpoint.policy())
        self.agent.restore(state["agent"], checkpoint.replay_chunks())
        self.agent.episodes = EpisodeTally(state["collector"]["tally"])
        return self.collector.restore(state["collector"])


Training = AgentTraining | ForeignTraining
