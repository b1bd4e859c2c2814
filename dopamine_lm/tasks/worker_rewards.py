"""Calls a slow reward function in workers. Each call has one completion, so the count of workers changes nothing."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.data.prompts import Row
from dopamine_lm.tasks.rewards import Term, separators
from dopamine_lm.workers.pool import Worker, shares
from dopamine_lm.workers.shipping import Shipment

Logged = tuple[list[tuple[str, float]], list[tuple[str, list[Any]]]]  # the calls of `log_metric` and `log_extra`


class WorkerTerm:
    """Takes the place of a `Term`."""

    def __init__(self, workers: list[Worker], function: Any, columns: Sequence[str], key: int) -> None:
        self._workers, self._key = workers, key
        self._recipe = (Shipment(function, "The reward function"), columns)
        self._build(workers)
        for worker in workers:
            worker.rebuilders.append(functools.partial(self._build, [worker]))

    def start(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return arguments

    def finish(self, arguments: Mapping[str, Any], rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        columns = {name: value for name, value in arguments.items() if isinstance(value, list)}
        shared = {"trainer_state": arguments["trainer_state"]}
        calls = [
            (shared | {name: column[index : index + 1] for name, column in columns.items()}, rows[index], text)
            for index, text in enumerate(completions)
        ]
        busy = list(zip(self._workers, shares(len(calls), len(self._workers)), strict=False))
        for worker, share in busy:
            worker.start(_score, self._key, calls[share.start : share.stop], separators.get())
        results = [each for worker, _ in busy for each in worker.finish("calling the reward function")]
        extras: dict[str, list[Any]] = {}
        for _, (metrics, logged) in results:
            for name, value in metrics:
                arguments["log_metric"](name, value)
            for column, values in logged:
                extras.setdefault(column, []).extend(values)
        for column, values in extras.items():
            arguments["log_extra"](column, values)
        return np.array([reward for reward, _ in results])

    def _build(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.start(_build, self._key, *self._recipe)
        for worker in workers:
            worker.finish("loading the reward function")


def _build(objects: dict[Any, Any], key: int, shipment: Shipment, columns: Sequence[str]) -> None:
    function = shipment.unpack()
    with shipment.building():
        objects[key] = Term(function() if inspect.isclass(function) else function, columns)


def _score(objects: dict[Any, Any], key: int, calls: list[Any], between: Any) -> list[tuple[float, Logged]]:
    term, started = objects[key], []
    with separators.set_to(between):
        for arguments, row, text in calls:  # all before the first result, so that async calls run side by side
            logged: Logged = ([], [])
            loggers = {
                "log_metric": lambda name, value, to=logged[0]: to.append((name, float(value))),
                "log_extra": lambda column, values, to=logged[1]: to.append((column, list(values))),
            }
            started.append((term.start(arguments | loggers), row, text, logged))
        return [(term.finish(wait, [row], [text])[0], logged) for wait, row, text, logged in started]
