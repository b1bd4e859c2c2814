"""What can be done with any stored run."""

import abc
import contextlib
import functools
from collections.abc import Generator
from pathlib import Path
from typing import Any

from dopamine_lm.config import parts
from dopamine_lm.config.settings import Settings
from dopamine_lm.core.agent import POLICY_SETTINGS, DQNAgent
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.runner import OTHER_SOURCES, Runner
from dopamine_lm.core.task import Task
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import Unbound, UserError, WarnOnce
from dopamine_lm.networks.q_network import Weights
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.seeding import derive_seed, seeded

_DEFAULT_EPISODES = 10  # for a run that had no evaluation
_FOR_PLAYING = ("create_environment_fn", "num_envs", "max_steps_per_episode", "evaluation_episodes", "log_info_keys")


class StoredRun(abc.ABC):
    """A run's policy, rebuilt without what only training needs. With no checkpoint, it can only collect."""

    def __init__(self, manifest: State | None = None, weights: Weights | None = None) -> None:
        self._manifest = manifest
        self._weights = weights or {}

    @classmethod
    @abc.abstractmethod
    def accepts(cls, settings: Settings) -> bool:
        """Whether this kind is the one for a run with these settings."""

    @functools.cached_property
    def agent(self) -> DQNAgent:
        """The agent, with the checkpoint's weights and nothing that learns."""
        assert self._manifest is not None
        return self._agent_for(self._spec(self._manifest))

    @abc.abstractmethod
    def for_user(self) -> Any:
        """Returns what `load_policy` does."""

    @abc.abstractmethod
    def export(self, output: Path, adapter: bool) -> None:
        """Writes the policy as a folder that needs none of our code. With `adapter`, that is one of PEFT's."""

    def task_to_serve(self) -> Task:
        """Returns the task whose policy answers a server's clients."""
        return self.agent.task

    def generate(self, prompts: list[str], chat: bool | None, **sampling: Any) -> list[str]:
        """Returns a text for each prompt. `sampling` is as for `TunedModel.generate`."""
        raise UserError(
            "This run holds an agent that chooses among actions, and writes no text. "
            "dopamine_lm.load_policy gives its action for an observation, and evaluate plays whole episodes."
        )

    def evaluate(self, episodes: int | None, seed: int, transcribe: bool, video: Path | None) -> dict[str, Any]:
        """Returns what the command prints."""
        runner = runner_for_playing()
        episodes = episodes or runner.evaluation_episodes or _DEFAULT_EPISODES
        first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
        seeds = range(first_seed, first_seed + episodes)
        try:
            evaluation = self._play(runner, seeds, transcribe, video)
        except Unbound:
            if video or transcribe or runner.dataset is None:
                raise
            return {"mean_return": None, "returns": [], "lengths": [], **self._on_held_out(runner, seed)}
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

    def _agent_for(self, spec: EnvSpec) -> DQNAgent:
        assert self._manifest is not None
        free_leftovers()
        agent = agent_for_acting(spec)
        network = agent.task.network
        network.load(migrate.weights(self._weights, self._manifest, network))
        return agent

    def _on_held_out(self, runner: Runner, seed: int) -> dict[str, object]:
        from dopamine_lm.offline.dataset import Dataset
        from dopamine_lm.offline.fillers import filler_for
        from dopamine_lm.offline.held_out import HeldOutEvaluator
        from dopamine_lm.offline.source import agent_for_logs

        task = self.agent.task
        dataset = Dataset(runner.dataset)
        agent = agent_for_logs(dataset, lambda: DQNAgent(task.spec))  # a whole one, because this needs its loss
        agent.task.network.load(task.network.weights())
        filler = filler_for(agent.task, agent, dataset, runner.num_envs)
        return HeldOutEvaluator(agent, dataset, filler, runner.clip_rewards).in_full(seed)


STORED_RUNS: list[type[StoredRun]] = []  # the kinds, of which a plugin puts its own first


def kind_of_run(settings: Settings) -> type[StoredRun]:
    return next(kind for kind in STORED_RUNS if kind.accepts(settings))


def agent_for_acting(spec: EnvSpec) -> DQNAgent:
    """Returns an agent that has the settings of its policy alone. The others may name code that is not trusted."""
    with parts.only_bound("DQNAgent", (*POLICY_SETTINGS, "epsilon_eval")):
        return DQNAgent(spec)


def runner_for_playing() -> Runner:
    """Returns a Runner that has only the settings by which episodes are played."""
    with parts.only_bound("Runner", (*_FOR_PLAYING, *OTHER_SOURCES, "clip_rewards")):
        return Runner(Path())
