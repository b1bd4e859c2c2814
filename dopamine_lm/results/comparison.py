"""Aggregates learning curves into the lines of a figure: one per method on each task, and one across tasks."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from dopamine_lm.errors import UserError, did_you_mean, warn, without_controls
from dopamine_lm.results import statistics
from dopamine_lm.results.curves import Curve
from dopamine_lm.runs.metrics import Metrics, untuned_rows

_MOST_POINTS = 400  # per plotted line
_RENAME = " -> "

Trace = np.ndarray  # [2, points]: steps and values


class Line(NamedTuple):
    steps: np.ndarray
    estimate: statistics.Estimate
    runs: int
    traces: list[list[Trace]]  # each task's runs, up to the end of the line
    smoothed: statistics.Estimate  # for the figure alone


Lines = dict[str, Line]  # by method


@dataclasses.dataclass(frozen=True)
class Comparison:
    metric: str
    methods: list[str]
    tasks: dict[str, Lines]
    across_tasks: Lines
    normalisation: str  # names the score normalisation used in `across_tasks`
    aggregated_tasks: int
    window: int  # how many of a run's points the smoothed lines average


def compare(
    curves: Sequence[Curve], metric: str | None, methods: Sequence[str], max_steps: int | None, window: int = 1
) -> Comparison:
    """Aggregates the curves. `methods` selects and orders the methods, each as 'name' or 'name -> new name'."""
    curves = _chosen(curves, methods) if methods else curves
    curves = [
        dataclasses.replace(curve, method=without_controls(curve.method), task=without_controls(curve.task))
        for curve in curves
    ]
    metric = _metric(curves, metric)
    traces: dict[str, dict[str, list[Trace]]] = defaultdict(lambda: defaultdict(list))  # by task and method
    for curve in curves:
        rows = [
            row
            for row in _with_untuned(curve.rows)
            if row.get(metric) is not None and row["steps"] <= (max_steps or math.inf)
        ]
        if rows:
            traces[curve.task][curve.method].append(np.array([(row["steps"], row[metric]) for row in rows], float).T)
        else:
            warn(f"{curve.source} has no {metric}{f' up to step {max_steps:,}' if max_steps else ''}, and is left out.")
    if not traces:
        raise UserError(f"No run has logged {metric} in these steps.")
    tasks = {
        task: {
            method: _line(statistics.mean, [runs], f"{method} on {task}", window) for method, runs in by_method.items()
        }
        for task, by_method in traces.items()
    }
    shown = [name for name in dict.fromkeys(c.method for c in curves) if any(name in each for each in tasks.values())]
    normalisation, scales = _scales(traces, metric)
    across_tasks = {}
    for method in shown if len(scales) > 1 else ():
        if missing := [task for task in scales if method not in traces[task]]:
            warn(f"{method} has no run on {', '.join(missing)}, and is left out of the mean across tasks.")
            continue
        normalised = [
            [np.stack([steps, (values - zero) / ((one - zero) or 1)]) for steps, values in traces[task][method]]
            for task, (zero, one) in scales.items()
        ]
        if len(set(map(len, normalised))) > 1:
            warn(f"{method} has more runs on some tasks than on others, and those weigh more across tasks.")
        across_tasks[method] = _line(statistics.interquartile_mean, normalised, f"{method} across tasks", window)
    return Comparison(without_controls(metric), shown, tasks, across_tasks, normalisation, len(scales), window)


def _with_untuned(rows: list[Metrics]) -> list[Metrics]:
    return [*untuned_rows(rows[0]), *rows] if rows else []


def _chosen(curves: Sequence[Curve], methods: Sequence[str]) -> list[Curve]:
    known, chosen = list(dict.fromkeys(curve.method for curve in curves)), []
    for request in methods:
        name, _, new_name = (request, "", "") if request in known else request.partition(_RENAME)
        if name not in known:
            choices = ", ".join(map(repr, known))
            raise UserError(f"There is no method {name!r}.{did_you_mean(name, known)} There are: {choices}.")
        chosen += [dataclasses.replace(curve, method=new_name or name) for curve in curves if curve.method == name]
    return chosen


def _metric(curves: Sequence[Curve], asked: str | None) -> str:
    logged: dict[str, set[str]] = defaultdict(set)  # by method
    for curve in curves:
        logged[curve.method].update(name for row in curve.rows for name, value in row.items() if value is not None)
    if asked is None:
        return max(("eval_return", "train_return"), key=lambda name: sum(name in each for each in logged.values()))
    if asked not in (known := sorted(set().union(*logged.values()))):
        raise UserError(f"No run has logged {asked!r}.{did_you_mean(asked, known)} They have: {', '.join(known)}.")
    return asked


def _line(statistic: statistics.Statistic, tasks: Sequence[Sequence[Trace]], name: str, window: int) -> Line:
    """Cuts each task at its shortest run, so that every point of the line aggregates the same runs."""
    logged = [trace[0] for runs in tasks for trace in runs]
    ends = [min(trace[0, -1] for trace in runs) for runs in tasks]
    if len(tasks) == 1 and differ([steps[-1] for steps in logged]):
        warn(f"The runs of {name} differ in length. Its line ends with the shortest, at step {ends[0]:,.0f}.")
    elif differ(ends):
        warn(f"For {name}, a task that ends before step {max(ends):,.0f} keeps its last score from there on.")
    start = min(max(steps[0] for steps in logged), max(ends))
    steps = np.unique(np.clip(np.concatenate(logged), start, max(ends)))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))]

    def estimate_with(window: int) -> statistics.Estimate:
        scores = [
            np.array([np.interp(np.minimum(steps, end), *_moving_average(trace, window)) for trace in runs])
            for runs, end in zip(tasks, ends, strict=True)
        ]
        return statistics.estimate(statistic, scores)

    estimate = estimate_with(1)
    smoothed = estimate_with(window) if window > 1 else estimate
    traces = [[_cut(trace, end) for trace in runs] for runs, end in zip(tasks, ends, strict=True)]
    return Line(steps, estimate, len(logged), traces, smoothed)


def _moving_average(trace: Trace, window: int) -> Trace:
    """Averages each point with those before it, so that a line never rises before its runs did."""
    if window == 1:
        return trace
    return np.stack([trace[0], pandas.Series(trace[1]).rolling(window, min_periods=1).mean()])


def _cut(trace: Trace, end: float) -> Trace:
    return np.column_stack([trace[:, trace[0] < end], [end, np.interp(end, *trace)]])


def differ(ends: Sequence[float]) -> bool:
    """Whether the final steps differ by more than 5%. The margin allows for iterations that overshoot a little."""
    return bool(ends) and min(ends) < 0.95 * max(ends)


def _scales(traces: dict[str, dict[str, list[Trace]]], metric: str) -> tuple[str, dict[str, tuple[float, float]]]:
    """Returns the normalisation's name, and for each task that it covers the scores that become 0 and 1."""
    published = pandas.read_csv(Path(__file__).with_name("atari_scores.csv"), comment="#", index_col="game")
    games = [task for task in traces if task in published.index and metric.endswith("_return")]
    if len(games) > 1:
        if others := [task for task in traces if task not in games]:
            warn(f"No human score is known for {', '.join(others)}. The mean across tasks is of the other games.")
        return "human-normalised", {game: (published.random[game], published.human[game]) for game in games}
    values = {task: np.hstack([t[1] for runs in each.values() for t in runs]) for task, each in traces.items()}
    return "min-max normalised", {task: (each.min(), each.max()) for task, each in values.items()}
