"""The iteration: collect, learn, evaluate, save, log."""

import contextlib
import dataclasses
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.settings import Settings
from dopamine_lm.errors import TurnCrash, warn
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.metrics import Entry, History, Metrics, MetricsLog
from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.stopping import StopRequested, StopSignals
from dopamine_lm.training.evaluation import Evaluation, StopCheck
from dopamine_lm.training.trainer import Training
from dopamine_lm.utils.allocator import reusing_large_blocks
from dopamine_lm.utils.devices import describe_device, thread_count, warn_of_unusable_gpu
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The Runner's parameters of the same names."""

    num_iterations: int
    training_steps: int
    evaluation_episodes: int
    evaluation_steps: int | None
    checkpoint_period: int | None
    keep_every: int | None
    log_info_keys: Sequence[str]
    callbacks: Sequence[Callable[[Metrics], Any]]

    @property
    def most_evaluation_episodes(self) -> int:
        return self.evaluation_episodes if self.evaluation_steps is None else self.evaluation_steps


class Experiment:
    def __init__(self, folder: RunFolder, schedule: Schedule, settings: Settings, seed: int, training: Training):
        self.signals = StopSignals()
        self._folder, self._schedule, self._settings, self._seed = folder, schedule, settings, seed
        self._training = training
        self._log, self._display = MetricsLog(folder), Display()
        self._history: History = []
        self._training_seconds = 0.0  # in this iteration
        self._saved_at = 0  # in steps
        self._warned_of_copies = False

    @property
    def finished(self) -> bool:
        return len(self._history) >= self._schedule.num_iterations

    @property
    def _iteration_began_at(self) -> int:
        return self._history[-1].metrics["steps"] if self._history else 0

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training()
        self._history = [Entry(*entry) for entry in state["history"]]
        self._training_seconds = state["training_seconds"]
        self._saved_at = checkpoint.manifest["steps"]
        self._display.say(f"Continuing {self._folder.path} from step {self._saved_at}.")
        machine = _machine()
        doubts = [
            f"{name} was {then} and is {machine.get(name)}"
            for name, then in state["machine"].items()
            if then != machine.get(name)
        ]
        if machine["the accelerator count"]:
            doubts.append("arithmetic on an accelerator does not repeat to the bit")
        doubts += self._training.restore(checkpoint, state)
        if doubts:
            warn(f"The run continues validly, but the resume is not exact: {'; '.join(doubts)}.")

    def run(self) -> None:
        try:
            with self.running():
                try:
                    while not self.finished:
                        self.advance(self.signals.check)
                except StopRequested:
                    self.save_progress()
                    raise
                except TurnCrash:
                    self.save_progress()
                    self._display.say(f"Saved at step {self._saved_at}. The same command continues from there.")
                    raise
        except StopRequested:
            self._display.say(
                f"Stopped and saved at step {self._saved_at}. To continue, run the same command again, "
                f"with the same base_dir ({self._folder.path})."
            )
        else:
            self._display.say(f"{self._folder.path} is complete, at {len(self._history)} iterations.")
        if self.signals.received:
            raise self.signals.pop_exception()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._folder.writing():
            self._log.match(self._history)
        if not self.finished:
            warn_of_unusable_gpu()
            self._display.say(f"Training {self._training.describe()} on {describe_device()}.")
            self._display.say(f"Logs and checkpoints are in {self._folder.path}.")
        total = self._schedule.num_iterations * self._schedule.training_steps
        with self.signals, self._display.bar(self._training.steps, total), reusing_large_blocks():
            yield

    def advance(self, check: StopCheck) -> None:
        """Trains a step, and ends the iteration if that was its last."""
        training, period = self._training, self._schedule.checkpoint_period
        until = training.iteration_end(len(self._history), self._iteration_began_at, self._schedule.training_steps)
        if training.steps < until:
            check()
            if period and training.steps // period > self._saved_at // period:
                self.save_progress()
            started = time.perf_counter()
            training.advance(until, check)
            self._training_seconds += time.perf_counter() - started
            self._display.advance_to(training.steps)
        if training.steps >= until:
            self._end_iteration(check)

    def save_progress(self) -> None:
        if self._training.steps > self._saved_at and not self._training.foreign_agent:
            self._save()

    def _end_iteration(self, check: StopCheck) -> None:
        iteration, steps = len(self._history), self._training.steps
        evaluation, evaluated = self._evaluate(iteration, check), Tally()
        self._warned_of_copies = self._warned_of_copies or evaluation.warn_of_copies()
        for outcome in evaluation.outcomes:
            outcome.add_to(evaluated, self._schedule.log_info_keys)
        metrics = {
            "iteration": iteration,
            "steps": steps,
            **self._episode_metrics("train", self._training.tally),
            **self._episode_metrics("eval", evaluated),
            **{f"eval_{name}": value for name, value in evaluation.metrics.items()},
            "steps_per_second": (steps - self._iteration_began_at) / self._training_seconds,
            **self._training.pop_metrics(),
        }
        # Earlier transcripts are in TensorBoard's file. Keeping them here would make each save larger than the last.
        self._history = [entry._replace(texts=None) for entry in self._history]
        self._history.append(Entry(time.time(), metrics, evaluation.texts))
        self._training_seconds = 0.0
        # Saved before it is logged, so that the logs never show what a resume would lose.
        self._save(finished=metrics)
        with self._folder.writing():
            self._log.append(self._history[-1])
        self._display.iteration(metrics)
        for callback in self._schedule.callbacks:
            callback(dict(metrics))

    def _evaluate(self, iteration: int, check: StopCheck) -> Evaluation:
        first_seed = derive_seed(self._seed, "evaluation", iteration)
        seeds = range(first_seed, first_seed + self._schedule.most_evaluation_episodes)
        return self._training.evaluate(seeds, self._schedule.evaluation_steps, check)

    def _episode_metrics(self, phase: str, tally: Tally) -> Metrics:
        episodes, means = tally.count("return"), tally.pop_means()
        names = ("return", "length", *self._schedule.log_info_keys)
        if episodes and (absent := [name for name in names if name not in means]):
            warn(f"Runner.log_info_keys: no {phase} episode ended with {', '.join(absent)} in its info.")
        return {f"{phase}_episodes": episodes, **{f"{phase}_{name}": means.get(name) for name in names}}

    def _save(self, finished: Metrics | None = None) -> None:
        training, checkpoints, keep_every = self._training, self._folder.checkpoints, self._schedule.keep_every
        about = {
            "steps": training.steps,
            "ends_iteration": finished["iteration"] if finished else None,
            "settings": self._settings,
            "environment": training.spec and dataclasses.asdict(training.spec),
            "foreign_agent": training.foreign_agent,
        }
        progress = {"history": self._history, "training_seconds": self._training_seconds, "machine": _machine()}
        with self._folder.writing():
            snapshot = training.snapshot(len(self._history) - 1, checkpoints.saved_chunks)
            self._folder.upgrade_format()
            checkpoints.save(
                about,
                snapshot.policy,
                snapshot.state | progress,
                snapshot.chunks,
                score=finished["eval_return"] if finished else None,
                keep=bool(finished and keep_every and finished["iteration"] % keep_every == 0),
            )
        self._saved_at = training.steps


def _machine() -> dict[str, Any]:
    """Returns the facts on which the last bits of the arithmetic depend."""
    return {
        "the thread count": thread_count(),
        "the processor": " ".join([platform.machine(), *np.show_config("dicts")["SIMD Extensions"].get("found", [])]),
        "the accelerator count": sum(device.device_type != "CPU" for device in tf.config.get_visible_devices()),
        "TensorFlow": tf.__version__,
        "NumPy": np.__version__,
    }
