"""Calls a slow reward function in workers. Each call has one completion, so the count of workers changes nothing."""

import concurrent.futures
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.context import set_to
from dopamine_lm.workers.host import Host
from dopamine_lm.workers.pool import Worker, shares
from dopamine_lm.workers.shipping import Shipment
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.rewards.functions import Term, separators


@dataclasses.dataclass
class Scored:
    """What one call returned, and what it logged."""

    reward: float = np.nan
    metrics: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    extras: list[tuple[str, list[Any]]] = dataclasses.field(default_factory=list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.append((column, list(values)))


class WorkerTerm:
    """Takes the place of a `Term`."""

    def __init__(self, workers: list[Worker], function: Any, columns: Sequence[str], key: int) -> None:
        self._workers = workers
        self._key = key
        self._recipe = (Shipment(function, "The reward function"), columns)
        self._build(workers)
        for worker in workers:
            worker.rebuilders.append(functools.partial(self._build, [worker]))

    def start(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return arguments

    def finish(self, arguments: Mapping[str, Any], rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        columns = {name: value for name, value in arguments.items() if isinstance(value, list)}
        shared = {"trainer_state": arguments["trainer_state"]}
        calls = []
        for index, text in enumerate(completions):
            own = {name: column[index : index + 1] for name, column in columns.items()}
            calls.append((shared | own, rows[index], text))
        busy = list(zip(self._workers, shares(len(calls), len(self._workers)), strict=False))
        for worker, share in busy:
            worker.start_calls(_score, {index: calls[index] for index in share}, self._key, dict(separators.get()))
        results: dict[int, Scored] = {}
        for worker, _ in busy:
            results |= worker.finish("calling the reward function")
        in_order = [results[index] for index in range(len(calls))]
        for scored in in_order:
            for name, value in scored.metrics:
                arguments["log_metric"](name, value)
            for column, values in scored.extras:
                arguments["log_extra"](column, values)
        return np.array([scored.reward for scored in in_order])

    def _build(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.start(_build, self._key, *self._recipe)
        for worker in workers:
            worker.finish("loading the reward function")


def _build(host: Host, key: int, shipment: Shipment, columns: Sequence[str]) -> None:
    function = shipment.unpack()
    with shipment.building():
        host.objects[key] = Term(function() if inspect.isclass(function) else function, columns)


def _score(host: Host, calls: dict[int, Any], key: int, between: Any) -> dict[int, Scored]:
    term = host.objects[key]
    results = {index: Scored() for index in calls}
    running: dict[concurrent.futures.Future, int] = {}

    def collect(finished: Iterable[concurrent.futures.Future]) -> None:
        for future in finished:
            index = running.pop(future)
            _, row, text = calls[index]
            results[index].reward = term.finish(future, [row], [text])[0]
            host.report_results({index: results[index]})

    with set_to(separators, between):
        for index, (arguments, _, _) in calls.items():  # async calls all start now, and run side by side
            loggers = {"log_metric": results[index].log_metric, "log_extra": results[index].log_extra}
            started = term.start(arguments | loggers)
            running[started] = index
            collect([future for future in running if future.done()])
        collect(concurrent.futures.as_completed(list(running)))
    return results
