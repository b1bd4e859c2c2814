"""A data set as a source of experience. Replay holds all of it from the start, and each step is one update."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import gin
import pandas

from dopamine_lm.config import parts, state
from dopamine_lm.config.binding import inherit, is_bound
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.context import set_to
from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.policy import EPSILON_GREEDY_SETTINGS
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.sources import AgentSource, Source, evaluate_on_lanes
from dopamine_lm.core.starting import TO_CONTINUE
from dopamine_lm.envs.spec import stored_spec
from dopamine_lm.errors import Unbound, UserError
from dopamine_lm.offline.dataset import Dataset, logs_of_the_run
from dopamine_lm.offline.fillers import filler_for, room_for
from dopamine_lm.offline.health import checks_of_logs
from dopamine_lm.offline.held_out import HeldOutEvaluator
from dopamine_lm.runs.checkpoint import Snapshot, State
from dopamine_lm.runs.files import replace_atomically
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.progress import Display

Evaluator = Callable[[range, int | None, StopCheck], Evaluation]  # as `Source.evaluate`

_LONG_EPISODE = 20  # steps
_LONGER_HORIZON = 3
_SAVED_TABLE = "dataset.parquet"
_ONLY_ONLINE = (
    *EPSILON_GREEDY_SETTINGS,
    *("exploration", "novelty_bonus", "min_replay_history", "update_period", "updates_per_period"),
)


class DatasetSource(AgentSource):
    """With no other way to `evaluate`, it holds some episodes out for that."""

    def __init__(self, run: Runner, agent: DQNAgent, dataset: Dataset, evaluate: Evaluator | None) -> None:
        super().__init__(agent)
        self._digests = dataset.digests
        stored = run.saved.training() if run.saved else {}
        self._require_same_data(stored.get("collector", {}))
        if agent.learner.learns_values:
            dataset.require_rewards("every loss but CloningLoss and SupervisedLoss")
        report_ignored("DQNAgent", _ONLY_ONLINE, "this run learns from a data set, and a step is an update")
        report_ignored("DQNAgent", ["replay_capacity"], "replay takes the data set's size")
        if evaluate:
            report_ignored("Dataset", ["held_out_fraction"], "this run evaluates by playing")

        training, held_out = dataset.split(holds_out=evaluate is None)
        Display().say(f"{dataset} {training.episodes:,} episodes train, and {held_out.episodes:,} are held out.")
        filler = filler_for(agent.task, agent, dataset, run.num_envs)
        if "agent" in stored:  # a checkpoint has its replay
            agent.start_offline(stored["agent"]["replay"]["capacity"], run.clip_rewards)
        else:
            with room_for(filler, training) as observations:
                agent.start_offline(observations, run.clip_rewards)
            filler.fill(agent.recorder, training, trains=True)
        self._of_the_logs: Metrics = {}
        if evaluate is None:
            evaluate = HeldOutEvaluator(agent, dataset, filler, run.clip_rewards)
            if evaluate.estimator:
                self._of_the_logs = {"logged_return": evaluate.estimator.logged_return}
                self.score_metric = "eval_estimated_return"
            elif filler.keeps_steps and not held_out.episodes:
                Display().say("With no episode held out, there is no estimate of the policy's return.")
        self._evaluate = evaluate
        self._unsaved: tuple[pandas.DataFrame, Path] | None = None
        if dataset.table and dataset.is_in_memory:  # so that `evaluate` and a later process find it
            self._unsaved = (dataset.table.frame, run.folder.path / _SAVED_TABLE)
            parts.record("Runner", "dataset", self._unsaved[1])
        self._updates_at_once = math.gcd(run.training_steps, agent.learner.updates_per_call)
        # A pretrained model may gain much from logs that it cannot match.
        self.checks = [*self.checks, *checks_of_logs(() if self.is_pretrained else dataset.returns)]

    def step(self) -> None:
        self.agent.steps += self._updates_at_once
        self.agent.learn()

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        return self._evaluate(seeds, min_steps, check)

    def pop_metrics(self) -> Metrics:
        return self._of_the_logs | super().pop_metrics()

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        if self._unsaved:
            frame, path = self._unsaved
            replace_atomically(path, frame.to_parquet(index=False))
            self._unsaved = None
        return super().snapshot(iteration, saved_chunks)

    def state(self) -> State:
        return dict(self._digests)

    def _require_same_data(self, stored: State) -> None:
        if any(stored.get(name, digest) != digest for name, digest in self._digests.items()):
            raise UserError(f"The run was made with another data set. Restore that {TO_CONTINUE}")


def build_source(run: Runner) -> Source:
    """Builds the source of a run with `Runner.dataset`. It evaluates in an environment, if one is named."""
    dataset = Dataset(run.dataset)
    _default_to_longer_returns(dataset)
    with contextlib.ExitStack() as until_lanes:
        if dataset.table:  # an environment's observations are then read as its rows
            until_lanes.enter_context(set_to(stored_spec, dataset.spaces()))
        try:
            env = until_lanes.enter_context(run.first_environment("evaluation"))
        except Unbound:
            report_ignored("Runner", ["num_workers"], "this run has no environment")
            agent = agent_for_logs(dataset, lambda: run.new_dqn_agent(dataset.spaces(), needed_by="Runner.dataset"))
            return DatasetSource(run, agent, dataset, evaluate=None)
        agent = agent_for_logs(dataset, lambda: run.new_dqn_agent(env, needed_by="Runner.dataset"))
        lanes = run.new_lanes("evaluation", env, agent.task.spec)
    return DatasetSource(run, agent, dataset, functools.partial(evaluate_on_lanes, agent, lanes))


def _default_to_longer_returns(dataset: Dataset) -> None:
    """In long episodes, single steps differ by less than the network's error, and the policy would be left to chance.

    In short ones, the return of several steps is mostly the logged policy's, and would hide a better one.
    """
    setting = "DQNAgent.update_horizon"
    if not is_bound(setting):
        horizon = _LONGER_HORIZON if dataset.mean_length >= _LONG_EPISODE and not dataset.is_of_text else 1
        with gin.unlock_config():
            inherit({setting: state.resumed.get(setting, str(horizon))}, "Runner.dataset")


def agent_for_logs(dataset: Dataset, new_agent: Callable[[], DQNAgent]) -> DQNAgent:
    """Makes an agent whose task can fit itself to the data set."""
    with set_to(logs_of_the_run, dataset):
        return new_agent()
