"""The iteration: collect, learn, evaluate, save, log."""

import contextlib
import dataclasses
import platform
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from dopamine_lm.config.settings import Settings
from dopamine_lm.context import set_to
from dopamine_lm.core.callbacks import Answers, Callbacks, Run
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.health import Health
from dopamine_lm.core.sources import Source
from dopamine_lm.errors import WarnOnce, warn
from dopamine_lm.runs.checkpoint import Checkpoint, State
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.heartbeat import Heartbeat
from dopamine_lm.runs.metrics import Entry, History, Metrics, MetricsLog
from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.samples import SampleLine, SampleLog
from dopamine_lm.runs.stopping import StopRequested, StopSignals, run_signals
from dopamine_lm.utils.allocator import reusing_large_blocks
from dopamine_lm.utils.devices import accelerator_count, describe_device, thread_count, warn_of_unusable_gpu
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally, spread


class Schedule(Protocol):
    """The settings of the Runner that an Experiment reads."""

    num_iterations: int
    training_steps: int
    evaluation_steps: int | None
    checkpoint_period: int | None
    keep_every: int | None
    log_info_keys: Sequence[str]
    log_samples_every: int | None
    callbacks: Sequence[object]

    @property
    def most_evaluation_episodes(self) -> int:
        """The count of seeds that an evaluation gets."""


class Experiment:
    """Drives a `Source` through its iterations, and saves it whenever it stops in a state that is whole."""

    def __init__(self, folder: RunFolder, schedule: Schedule, settings: Settings, seed: int, source: Source) -> None:
        self.signals = StopSignals()
        self._folder = folder
        self._schedule = schedule
        self._settings = settings
        self._seed = seed
        self._source = source
        self._log = MetricsLog(folder)
        self._display = Display()
        self._samples = SampleLog(folder, schedule.log_samples_every)
        self._callbacks = Callbacks(schedule.callbacks, Run(folder.path, seed, dict(settings)))
        self._health = Health(source.checks, schedule.num_iterations, schedule.training_steps)
        self._history: History = []
        self._untuned: Metrics | None = None if source.is_pretrained else {}  # None until it is evaluated
        self._stopped_under: int | None = None  # the num_iterations of a run that a callback has stopped
        self._training_seconds = 0.0  # in this iteration
        self._saved_at = 0  # in steps
        self._has_unsaved_untuned = False  # the untuned model's episodes may have been paid for
        self._answers: Answers | None = None  # while some callbacks have yet to hear of the last iteration
        self._failed_whole = False  # whether the exception that is on its way up has left a state that can be saved
        self._is_evaluating = False
        self._newest_sample: SampleLine | None = None
        self._warn_once = WarnOnce()

    @property
    def finished(self) -> bool:
        """Whether the last iteration has ended, or a callback has stopped the run."""
        if self._answers:
            return False
        return (
            len(self._history) >= self._schedule.num_iterations or self._stopped_under == self._schedule.num_iterations
        )

    @property
    def _rows(self) -> list[Metrics]:
        return [entry.metrics for entry in self._history]

    @property
    def _iteration_began_at(self) -> int:
        return self._history[-1].metrics["steps"] if self._history else 0

    def restore(self, checkpoint: Checkpoint) -> None:
        """Continues from a checkpoint, and warns if that cannot be exact."""
        state = checkpoint.training()
        self._history = [Entry(*entry) for entry in state["history"]]
        self._training_seconds = state["training_seconds"]
        self._untuned = state["untuned"]
        self._stopped_under = state["stopped_under"]
        self._samples.restore(state["samples"])
        self._answers = Answers(**state["answers"]) if "answers" in state else None
        self._health.restore(state["health"])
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
        doubts += self._source.restore(checkpoint, state)
        if doubts:
            warn(f"The run continues validly, but the resume is not exact: {'; '.join(doubts)}.")

    def run(self) -> None:
        """Advances until the run is finished, or a signal stops it."""
        try:
            with self.running(), Heartbeat(self._display, self.signals, self._progress).beating():
                self._train()
        except StopRequested:
            self._display.say(
                f"Stopped and saved at step {self._saved_at}. To continue, run the same command again, "
                f"with the same base_dir ({self._folder.path})."
            )
        else:
            self.say_ending(self.trouble())
        if self.signals.received:
            raise self.signals.pop_exception()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Holds what a block that calls `advance` needs: the logs, the callbacks, the signals and the bar."""
        with self._folder.writing():
            self._log.match(self._history)
            self._samples.match()
        if not self.finished:
            warn_of_unusable_gpu()
            self._display.say(f"Training {self._source.describe()} on {describe_device()}.")
            self._display.say(f"Logs and checkpoints are in {self._folder.path}.")
        total = self._schedule.num_iterations * self._schedule.training_steps
        with (
            contextlib.nullcontext() if self.finished else self._callbacks.started(),
            self.signals,
            set_to(run_signals, self.signals),
            self._display.bar(lambda: self._source.steps, total),
            reusing_large_blocks(),
        ):
            yield
            self._callbacks.run.status = (
                "stopped" if self._stopped_under == self._schedule.num_iterations else "finished"
            )

    def advance(self, check: StopCheck) -> None:
        """Trains a step, and ends the iteration if that was its last."""
        source = self._source
        period = self._schedule.checkpoint_period
        until = source.iteration_end(len(self._history), self._iteration_began_at, self._schedule.training_steps)
        if self._untuned is None:
            self._evaluate_untuned(check)
        if source.steps < until:
            check()
            if period and source.steps // period > self._saved_at // period:
                self.save_progress()
            started = time.perf_counter()
            try:
                source.advance(until, check)
            except BaseException:
                self._failed_whole = source.is_whole
                raise
            self._training_seconds += time.perf_counter() - started
            self._log_samples(source.pop_samples())
        if source.steps >= until:
            self._end_iteration(check)

    def save_progress(self) -> None:
        """Saves in the middle of an iteration, if anything has happened since the last save."""
        has_news = self._source.steps > self._saved_at or self._has_unsaved_untuned
        if has_news and not self._source.foreign_agent:
            self._save()

    def call_waiting_callbacks(self) -> None:
        """Tells of the last iteration those callbacks that a failure kept from hearing of it."""
        if self._answers:
            self._call_callbacks(self._answers, is_retry=True)

    def trouble(self) -> list[str]:
        """Returns a sentence for each thing that is wrong with the run, if it ends here."""
        return self._health.at_the_end(self._rows)

    def say_ending(self, trouble: list[str]) -> None:
        """Prints the run's last line."""
        count = len(self._history)
        iterations = "1 iteration" if count == 1 else f"{count} iterations"
        if trouble:
            sentences = [f"{self._folder.path} has ended at {iterations}, and it has gone wrong.", *trouble]
        else:
            sentences = [f"{self._folder.path} is complete, at {iterations}."]
        if count < self._schedule.num_iterations and self.finished:
            sentences.append("A callback has stopped it. With another Runner.num_iterations, it goes on.")
        self._display.say(" ".join(sentences))

    def _train(self) -> None:
        try:
            self.call_waiting_callbacks()
            while not self.finished:
                self.advance(self.signals.check)
        except StopRequested:
            self.save_progress()
            self._callbacks.run.status = "interrupted"
            raise
        except BaseException:
            if self._failed_whole:
                self.save_progress()
                if self._saved_at:
                    self._display.say(f"Saved at step {self._saved_at}. The same command continues from there.")
            raise

    def _progress(self) -> str:
        """Runs on the heartbeat's thread, so it only reads."""
        source = self._source
        line = f"steps {source.steps} of {self._schedule.num_iterations * self._schedule.training_steps}"
        total, episodes = source.episodes.state().get("return", (0, 0))
        if episodes:
            line += f"  train_return {total / episodes:.5g}"
        return f"{line}  (evaluating)" if self._is_evaluating else line

    def _evaluate_untuned(self, check: StopCheck) -> None:
        figures = self._evaluate(0, check)[0] if self._schedule.most_evaluation_episodes else {}
        self._untuned = {name.replace("eval", "untuned", 1): figures[name] for name in figures}
        self._has_unsaved_untuned = bool(figures.get("eval_episodes"))
        self._display.untuned(self._untuned)
        self._show_sample()

    def _end_iteration(self, check: StopCheck) -> None:
        iteration = len(self._history)
        steps = self._source.steps
        evaluated, evaluation = self._evaluate(iteration, check)
        evaluation.warn_of_copies(self._warn_once)
        metrics = {
            "iteration": iteration,
            "steps": steps,
            **self._episode_metrics("train", self._source.episodes),
            **evaluated,
            **(self._untuned or {}),
            "steps_per_second": (steps - self._iteration_began_at) / self._training_seconds,
            **self._source.pop_metrics(),
        }
        # Earlier transcripts are in TensorBoard's file. Keeping them here would make each save larger than the last.
        self._history = [entry._replace(texts=None) for entry in self._history]
        self._history.append(Entry(time.time(), metrics, evaluation.texts))
        self._training_seconds = 0.0
        new_trouble = self._health.after_iteration(self._rows, self._source.possible_values())
        # Saved before it is logged, so that the logs never show what a resume would lose.
        self._save(finished=metrics)
        with self._folder.writing():
            self._log.append(self._history[-1])
        self._display.iteration(metrics)
        self._show_sample()
        for sentence in new_trouble:
            warn(sentence)
        self._call_callbacks(Answers())

    def _call_callbacks(self, answers: Answers, is_retry: bool = False) -> None:
        metrics = self._history[-1].metrics
        try:
            self._callbacks.after_iteration(metrics, answers)
        except BaseException:
            self._answers = answers
            self._save(finished=metrics, is_again=True)
            self._failed_whole = True
            raise
        self._answers = None
        if answers.added or answers.stops:
            self._history[-1] = self._history[-1]._replace(added=answers.added)
            self._stopped_under = self._schedule.num_iterations if answers.stops else None
        if answers.added or answers.stops or is_retry:
            self._save(finished=metrics, is_again=True)
            with self._folder.writing():
                self._log.match(self._history)

    def _evaluate(self, iteration: int, check: StopCheck) -> tuple[Metrics, Evaluation]:
        first_seed = derive_seed(self._seed, "evaluation", iteration)
        seeds = range(first_seed, first_seed + self._schedule.most_evaluation_episodes)
        tally = Tally()
        self._is_evaluating = True
        try:
            evaluation = self._source.evaluate(seeds, self._schedule.evaluation_steps, check)
            for outcome in evaluation.outcomes:
                tally.add_episode(outcome.figures(self._schedule.log_info_keys))
        except BaseException:
            self._failed_whole = True  # evaluation has no effect on training
            raise
        self._is_evaluating = False
        self._log_samples([{"step": self._source.steps, "phase": "eval", **each} for each in evaluation.samples])
        more = {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        return self._episode_metrics("eval", tally) | more, evaluation

    def _log_samples(self, samples: list[SampleLine]) -> None:
        if samples:
            with self._folder.writing():
                self._samples.append(samples)
            self._newest_sample = samples[-1]

    def _show_sample(self) -> None:
        if self._newest_sample:
            self._display.sample(self._newest_sample)
            self._newest_sample = None

    def _episode_metrics(self, phase: str, tally: Tally) -> Metrics:
        episodes = tally.count("return")
        means = tally.pop_means()
        names = ("return", "length", *self._schedule.log_info_keys)
        if episodes and (absent := [name for name in names if name not in means]):
            warn(f"Runner.log_info_keys: no {phase} episode ended with {', '.join(absent)} in its info.")
        return {
            f"{phase}_episodes": episodes,
            **{f"{phase}_{name}": means.get(name) for name in names},
            **{f"{phase}_{name}_std": spread(means, name) for name in ("return", "length")},
        }

    def _save(self, finished: Metrics | None = None, is_again: bool = False) -> None:
        source = self._source
        checkpoints = self._folder.checkpoints
        keep_every = self._schedule.keep_every
        about = {
            "steps": source.steps,
            "ends_iteration": finished["iteration"] if finished else None,
            "settings": self._settings,
            "environment": source.spec and dataclasses.asdict(source.spec),
            "foreign_agent": source.foreign_agent,
        }
        progress: State = {
            "history": self._history,
            "training_seconds": self._training_seconds,
            "machine": _machine(),
            "untuned": self._untuned,
            "stopped_under": self._stopped_under,
            "samples": self._samples.state(),
            "health": self._health.state(),
        }
        if self._answers:
            progress["answers"] = dataclasses.asdict(self._answers)
        score = None
        keep = False
        if finished and not is_again:  # a policy is kept, or is the best, once
            score = finished.get(source.score_metric)
            keep = bool(keep_every and finished["iteration"] % keep_every == 0)
        with self._folder.writing():
            snapshot = source.snapshot(len(self._history) - 1, checkpoints.saved_chunks)
            self._folder.upgrade_format()
            checkpoints.save(about, snapshot.policy, snapshot.state | progress, snapshot.chunks, score=score, keep=keep)
        self._saved_at = source.steps
        self._has_unsaved_untuned = False


def _machine() -> dict[str, object]:
    """Returns the facts on which the last bits of the arithmetic depend."""
    return {
        "the thread count": thread_count(),
        "the processor": " ".join([platform.machine(), *np.show_config("dicts")["SIMD Extensions"].get("found", [])]),
        "the accelerator count": accelerator_count(),
        "TensorFlow": tf.__version__,
        "NumPy": np.__version__,
    }
