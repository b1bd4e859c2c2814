"""The iteration: collect, learn, evaluate, save, log."""

import dataclasses
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.agents.agent import DQNAgent
from dopamine_lm.collection import LaneCollector
from dopamine_lm.config.settings import Settings
from dopamine_lm.envs.lanes import Lanes, logged_info
from dopamine_lm.errors import UserError, warn
from dopamine_lm.evaluation import play_episodes
from dopamine_lm.replay.chunks import live_chunks
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.metrics import History, Metrics, MetricsLog
from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.stopping import StopRequested, StopSignals
from dopamine_lm.seeding import derive_seed
from dopamine_lm.tally import Tally


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The Runner's parameters of the same names."""

    num_iterations: int
    training_steps: int
    evaluation_episodes: int
    checkpoint_period: int | None
    keep_every: int | None
    log_info_keys: Sequence[str]
    callbacks: Sequence[Callable[[Metrics], Any]]


class Experiment:
    def __init__(
        self,
        folder: RunFolder,
        schedule: Schedule,
        settings: Settings,
        seed: int,
        agent: DQNAgent,
        collector: LaneCollector,
        evaluation_lanes: Lanes | None,
    ) -> None:
        self._folder, self._schedule, self._settings, self._seed = folder, schedule, settings, seed
        self._agent, self._collector, self._evaluation_lanes = agent, collector, evaluation_lanes
        self._log, self._display, self._signals = MetricsLog(folder), Display(), StopSignals()
        self._history: History = []
        self._training_seconds = 0.0  # in this iteration
        self._saved_at = 0  # in steps

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training()
        self._history, self._training_seconds = state["history"], state["training_seconds"]
        self._agent.actor.network.load(checkpoint.policy())
        self._agent.restore(state["agent"], checkpoint.replay_chunks())
        self._saved_at = self._agent.steps
        self._display.say(f"Continuing {self._folder.path} from step {self._agent.steps}.")
        machine = _machine()
        doubts = [
            f"{name} was {then} and is {machine.get(name)}"
            for name, then in state["machine"].items()
            if then != machine.get(name)
        ]
        if machine["the accelerator count"]:
            doubts.append("arithmetic on an accelerator does not repeat to the bit")
        if not self._collector.restore(state["collector"]):
            doubts.append(
                "its seed does not determine the environment, so the open episodes were cut and new ones begin"
            )
        if doubts:
            warn(f"The run continues validly, but the resume is not exact: {'; '.join(doubts)}.")

    def run(self) -> None:
        schedule = self._schedule
        with self._folder.writing():
            self._log.match(self._history)
        try:
            with (
                self._signals,
                self._display.bar(self._agent.steps, schedule.num_iterations * schedule.training_steps),
            ):
                try:
                    while len(self._history) < schedule.num_iterations:
                        self._iterate()
                except StopRequested:
                    if self._agent.steps > self._saved_at:
                        self._save()
                    raise
        except StopRequested:
            self._display.say(
                f"Stopped and saved at step {self._agent.steps}. To continue, run the same command again, "
                f"with the same base_dir ({self._folder.path})."
            )
        else:
            self._display.say(f"{self._folder.path} is complete, at {len(self._history)} iterations.")
        if self._signals.received:
            raise self._signals.exception()

    def _iterate(self) -> None:
        iteration = len(self._history)
        self._train(until=(iteration + 1) * self._schedule.training_steps)
        evaluation = self._evaluate(iteration)
        metrics = {
            "iteration": iteration,
            "steps": self._agent.steps,
            **self._episode_metrics("train", self._collector.tally),
            **self._episode_metrics("eval", evaluation),
            **self._learning_metrics(),
        }
        self._history.append((time.time(), metrics))
        self._training_seconds = 0.0
        # Saved before it is logged, so that the logs never show what a resume would lose.
        self._save(finished=metrics)
        with self._folder.writing():
            self._log.append(*self._history[-1])
        self._display.iteration(metrics)
        for callback in self._schedule.callbacks:
            callback(dict(metrics))

    def _train(self, until: int) -> None:
        agent, period = self._agent, self._schedule.checkpoint_period
        while agent.steps < until:
            self._signals.check()
            if period and agent.steps // period > self._saved_at // period:
                self._save()
            started = time.perf_counter()
            self._collector.step()
            if agent.steps >= until:
                agent.learn()  # what the iteration's last steps made due
            self._training_seconds += time.perf_counter() - started
            self._display.advance_to(agent.steps)

    def _evaluate(self, iteration: int) -> Tally:
        tally = Tally()
        if self._evaluation_lanes is not None:
            first_seed = derive_seed(self._seed, "evaluation", iteration)
            seeds = range(first_seed, first_seed + self._schedule.evaluation_episodes)
            for outcome in play_episodes(
                self._agent.actor,
                self._evaluation_lanes,
                seeds,
                self._agent.epsilon_eval,
                self._signals.check,
            ):
                figures = logged_info(outcome.last_info, self._schedule.log_info_keys)
                for name, value in {"return": outcome.score, "length": outcome.length, **figures}.items():
                    tally.add(name, value)
        return tally

    def _episode_metrics(self, phase: str, tally: Tally) -> Metrics:
        episodes, means = tally.count("return"), tally.pop_means()
        names = ("return", "length", *self._schedule.log_info_keys)
        if episodes and (absent := [name for name in names if name not in means]):
            warn(f"Runner.log_info_keys: no {phase} episode ended with {', '.join(absent)} in its info.")
        return {f"{phase}_episodes": episodes, **{f"{phase}_{name}": means.get(name) for name in names}}

    def _learning_metrics(self) -> Metrics:
        agent = self._agent
        steps = agent.steps - (self._history[-1][1]["steps"] if self._history else 0)
        metrics: Metrics = {
            "steps_per_second": steps / self._training_seconds,
            "updates": agent.learner.updates,
            "epsilon": agent.epsilon,
            **dict.fromkeys(("loss", "mean_q", "gradient_norm")),
        }
        if agent.actor.texts is not None:
            metrics["truncated_texts"] = int(agent.tally.pop_total("truncated_texts"))
            metrics["cache_hits"], metrics["cache_misses"] = agent.actor.texts.pop_counts()
        return metrics | agent.tally.pop_means()

    def _save(self, finished: Metrics | None = None) -> None:
        agent, checkpoints = self._agent, self._folder.checkpoints
        policy = agent.actor.network.weights()
        if not all(np.isfinite(array).all() for array in policy.values()):
            raise UserError(
                f"Training stopped at step {agent.steps}: the weights overflowed, and were not saved. "
                "The likely cause is a learning rate that is far too high."
            )
        about = {
            "steps": agent.steps,
            "ends_iteration": finished["iteration"] if finished else None,
            "settings": self._settings,
            "environment": dataclasses.asdict(agent.actor.spec),
        }
        training = {
            "agent": agent.state(),
            "collector": self._collector.state(),
            "history": self._history,
            "training_seconds": self._training_seconds,
            "machine": _machine(),
        }
        keep_every = self._schedule.keep_every
        with self._folder.writing():
            checkpoints.save(
                about,
                policy,
                training,
                live_chunks(agent.replay, checkpoints.saved_chunks),
                score=finished["eval_return"] if finished else None,
                keep=bool(finished and keep_every and finished["iteration"] % keep_every == 0),
            )
        self._saved_at = agent.steps


def _machine() -> dict[str, Any]:
    """What the last bits of the arithmetic depend on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))
    return {
        "the thread count": threads or cores,
        "the processor": " ".join([platform.machine(), *np.show_config("dicts")["SIMD Extensions"].get("found", [])]),
        "the accelerator count": sum(device.device_type != "CPU" for device in tf.config.get_visible_devices()),
        "TensorFlow": tf.__version__,
        "NumPy": np.__version__,
    }
