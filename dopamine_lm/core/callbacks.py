"""Calls the user's callbacks at a run's start, after each iteration, and at its end."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dopamine_lm.errors import StopTraining, warn
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.stopping import waiting_for


@dataclasses.dataclass
class Run:
    """What a callback's `start` and `end` are given."""

    base_dir: Path
    seed: int
    config: dict[str, str]  # each setting's value, as config.gin writes it
    status: str = "running"  # at the end: finished, stopped (by a callback), interrupted or failed


@dataclasses.dataclass
class Answers:
    """What the callbacks have said of an iteration so far. If one of them fails, the run saves this."""

    count: int = 0  # of the callbacks that have answered
    added: Metrics = dataclasses.field(default_factory=dict)
    stops: bool = False


@dataclasses.dataclass
class Callbacks:
    """The user's callbacks, and the run that they are told of."""

    callbacks: Sequence[object]
    run: Run

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Each callback that has heard of the start hears of the end, however the run ends."""
        with contextlib.ExitStack() as endings:
            try:
                for callback in self.callbacks:
                    self._tell(callback, "start")
                    endings.callback(self._tell, callback, "end")
                yield
            except BaseException as error:
                if self.run.status == "running":
                    self.run.status = "failed" if isinstance(error, Exception) else "interrupted"
                raise

    def after_iteration(self, metrics: Metrics, answers: Answers) -> None:
        """Calls the callbacks that have not answered yet, and adds what they say to `answers`."""
        for callback in list(filter(callable, self.callbacks))[answers.count :]:
            result = None
            try:
                with waiting_for(f"the callback {getattr(callback, '__name__', type(callback).__name__)}"):
                    result = callback(metrics | answers.added)
            except StopTraining:
                answers.stops = True
            answers.count += 1
            if isinstance(result, Mapping):
                answers.added |= _new_numbers(result, metrics)

    def _tell(self, callback: object, event: str) -> None:
        method = getattr(callback, event, None)
        if callable(method) and not inspect.isclass(callback):
            try:
                inspect.signature(method).bind(self.run)
            except TypeError:
                warn(f"{type(callback).__name__}.{event} is not called, because it does not take the run.")
            else:
                method(self.run)


def _new_numbers(result: Mapping, metrics: Metrics) -> dict[str, float]:
    found = {}
    for name, value in result.items():
        if name not in metrics and isinstance(name, str) and _is_number(value):
            found[name] = float(value)
        elif value is not metrics.get(name):
            warn(f"A callback's {name!r} is not logged. It needs a name of its own, and one number.")
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
