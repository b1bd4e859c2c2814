"""What can be done with any stored run."""

import abc
import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from dopamine_lm.config import parts
from dopamine_lm.core.agent import POLICY_SETTINGS, DQNAgent
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.runner import OTHER_SOURCES, Runner
from dopamine_lm.core.task import Task
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import Unbound, WarnOnce
from dopamine_lm.networks.q_network import Weights
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.seeding import derive_seed, seeded

_DEFAULT_EPISODES = 10  # for a run that had no evaluation
_FOR_PLAYING = ("create_environment_fn", "num_envs", "max_steps_per_episode", "evaluation_episodes", "log_info_keys")


class StoredRun(abc.ABC):
    """A run's policy, rebuilt without what only training needs. With no `task`, it can only collect."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self.epsilon = 0.0  # in evaluation

    def load(self, manifest: State, weights: Weights) -> None:
        """Builds the task, and gives its network a checkpoint's weights."""
        free_leftovers()
        agent = agent_for_acting(self._spec(manifest))
        self.task = agent.task
        self.epsilon = agent.epsilon_eval
        self.task.network.load(migrate.weights(weights, manifest, self.task.network))

    @abc.abstractmethod
    def for_user(self) -> Any:
        """Returns what `load_policy` does."""

    def evaluate(self, episodes: int | None, seed: int, transcribe: bool, video: Path | None) -> dict[str, Any]:
        """Returns what the command prints."""
        runner = runner_for_playing()
        episodes = episodes or runner.evaluation_episodes or _DEFAULT_EPISODES
        first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
        seeds = range(first_seed, first_seed + episodes)
        try:
            evaluation = self._play(runner, seeds, transcribe, video)
        except Unbound:
            if video or runner.dataset is None:
                raise
            evaluation = self._on_held_out(runner, seeds)
        evaluation.warn_of_copies(WarnOnce())
        returns = [outcome.score for outcome in evaluation.outcomes]
        result: dict[str, Any] = {
            "mean_return": sum(returns) / len(returns) if returns else None,
            "returns": returns,
            "lengths": [outcome.length for outcome in evaluation.outcomes],
        }
        if evaluation.distinct_episodes:
            result["distinct_episodes"] = evaluation.distinct_episodes
        result |= evaluation.metrics
        if transcribe:
            result["transcript"] = "\n".join(evaluation.texts.values())
        return result

    def collect(self, output: Path, episodes: int, seed: int, scripted: bool, epsilon: float | None) -> dict[str, Any]:
        """Writes a data set, and returns its summary."""
        from dopamine_lm.offline.collecting import write_dataset

        first_seed = derive_seed(seed, "collect")
        seeds = range(first_seed, first_seed + episodes)
        with seeded(seed), contextlib.closing(self._records(runner_for_playing(), seeds, scripted, epsilon)) as records:
            return write_dataset(output, records)

    @abc.abstractmethod
    def _spec(self, manifest: State) -> EnvSpec: ...

    @abc.abstractmethod
    def _play(self, runner: Runner, seeds: range, transcribe: bool, video: Path | None) -> Evaluation: ...

    @abc.abstractmethod
    def _records(
        self, runner: Runner, seeds: range, scripted: bool, epsilon: float | None
    ) -> Generator[dict[str, Any], None, None]: ...

    def _on_held_out(self, runner: Runner, seeds: range) -> Evaluation:
        from dopamine_lm.offline.dataset import Dataset
        from dopamine_lm.offline.fillers import filler_for
        from dopamine_lm.offline.held_out import HeldOutEvaluator
        from dopamine_lm.offline.source import agent_for_logs

        assert self.task is not None and runner.dataset is not None
        spec = self.task.spec
        dataset = Dataset(runner.dataset)
        agent = agent_for_logs(dataset, lambda: DQNAgent(spec))  # a whole one, because this needs its loss
        agent.task.network.load(self.task.network.weights())
        filler = filler_for(agent.task, agent, dataset, runner.num_envs)
        return HeldOutEvaluator(agent, dataset, filler, runner.clip_rewards)(seeds, None, lambda: None)


def agent_for_acting(spec: EnvSpec) -> DQNAgent:
    """Returns an agent that has the settings of its policy alone. The others may name code that is not trusted."""
    with parts.only_bound("DQNAgent", (*POLICY_SETTINGS, "epsilon_eval")):
        return DQNAgent(spec)


def runner_for_playing() -> Runner:
    """Returns a Runner that has only the settings by which episodes are played."""
    with parts.only_bound("Runner", (*_FOR_PLAYING, *OTHER_SOURCES, "clip_rewards")):
        return Runner(Path())
