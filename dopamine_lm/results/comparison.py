"""Aggregates learning curves into the lines of a figure: one per method on each task, and one across tasks."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from dopamine_lm.errors import UserError, did_you_mean, warn, without_controls
from dopamine_lm.results import axes, statistics
from dopamine_lm.results.curves import Curve
from dopamine_lm.runs.metrics import Metrics, untuned_rows

_MOST_POINTS = 400  # per plotted line
_RENAME = " -> "

Trace = np.ndarray  # [2, points]: places on the x axis, and values


class Line(NamedTuple):
    """One method's runs, aggregated on one task or across tasks."""

    steps: np.ndarray  # or whatever else the x axis counts
    estimate: statistics.Estimate
    runs: int
    traces: list[list[Trace]]  # each task's runs, up to the end of the line
    smoothed: statistics.Estimate  # for the figure alone


Lines = dict[str, Line]  # by method
Traces = dict[str, dict[str, list[Trace]]]  # by task and method
Scales = dict[str, tuple[float, float]]  # by task: the scores that become 0 and 1


@dataclasses.dataclass(frozen=True)
class Comparison:
    """All that a figure and its table show."""

    metric: str
    x_axis: str
    methods: list[str]
    tasks: dict[str, Lines]
    across_tasks: Lines
    normalisation: str  # names the score normalisation used in `across_tasks`
    aggregated_tasks: int
    window: int  # how many of a run's points the smoothed lines average


def compare(
    curves: Sequence[Curve],
    metric: str | None,
    methods: Sequence[str],
    max_steps: int | None,
    window: int = 1,
    x_axis: str = "steps",
) -> Comparison:
    """Aggregates the curves. `methods` selects and orders the methods, each as 'name' or 'name -> new name'."""
    if methods:
        curves = _chosen(curves, methods)
    curves = [
        dataclasses.replace(curve, method=without_controls(curve.method), task=without_controls(curve.task))
        for curve in curves
    ]
    metric = _metric(curves, metric)
    traces = _traces(curves, metric, max_steps, x_axis)
    tasks: dict[str, Lines] = {}
    for task, by_method in traces.items():
        tasks[task] = {
            method: _line(statistics.mean, [runs], f"{method} on {task}", window, x_axis)
            for method, runs in by_method.items()
        }
    in_order = dict.fromkeys(curve.method for curve in curves)
    with_a_line = {method for lines in tasks.values() for method in lines}
    shown = [method for method in in_order if method in with_a_line]
    normalisation, scales = _scales(traces, metric)
    across_tasks = _across_tasks(traces, shown, scales, window, x_axis) if len(scales) > 1 else {}
    return Comparison(without_controls(metric), x_axis, shown, tasks, across_tasks, normalisation, len(scales), window)


def _traces(curves: Sequence[Curve], metric: str, max_steps: int | None, x_axis: str) -> Traces:
    traces: Traces = defaultdict(lambda: defaultdict(list))
    last_step = max_steps or math.inf
    for curve in curves:
        rows = [row for row in _with_untuned(curve.rows) if row.get(metric) is not None]
        places = axes.positions(curve, x_axis)
        points = [(places[row["steps"]], row[metric]) for row in rows if row["steps"] <= last_step]
        if points:
            trace = np.array(points, float).T
            traces[curve.task][curve.method].append(trace)
        else:
            limit = f" up to step {max_steps:,}" if max_steps else ""
            warn(f"{curve.source} has no {metric}{limit}, and is left out.")
    if not traces:
        raise UserError(f"No run has logged {metric} in these steps.")
    return traces


def _across_tasks(traces: Traces, methods: Sequence[str], scales: Scales, window: int, x_axis: str) -> Lines:
    lines = {}
    for method in methods:
        missing = [task for task in scales if method not in traces[task]]
        if missing:
            warn(f"{method} has no run on {', '.join(missing)}, and is left out of the mean across tasks.")
            continue
        normalised = []
        for task, (zero, one) in scales.items():
            normalised.append([_normalised(trace, zero, one) for trace in traces[task][method]])
        run_counts = {len(runs) for runs in normalised}
        if len(run_counts) > 1:
            warn(f"{method} has more runs on some tasks than on others, and those weigh more across tasks.")
        lines[method] = _line(statistics.interquartile_mean, normalised, f"{method} across tasks", window, x_axis)
    return lines


def _normalised(trace: Trace, zero: float, one: float) -> Trace:
    steps, values = trace
    span = (one - zero) or 1
    return np.stack([steps, (values - zero) / span])


def _with_untuned(rows: list[Metrics]) -> list[Metrics]:
    return [*untuned_rows(rows[0]), *rows] if rows else []


def _chosen(curves: Sequence[Curve], methods: Sequence[str]) -> list[Curve]:
    known = list(dict.fromkeys(curve.method for curve in curves))
    chosen = []
    for request in methods:
        name = request
        new_name = ""
        if request not in known:  # a method's own name may hold an arrow
            name, _, new_name = request.partition(_RENAME)
        if name not in known:
            choices = ", ".join(map(repr, known))
            raise UserError(f"There is no method {name!r}.{did_you_mean(name, known)} There are: {choices}.")
        chosen += [dataclasses.replace(curve, method=new_name or name) for curve in curves if curve.method == name]
    return chosen


def _metric(curves: Sequence[Curve], asked: str | None) -> str:
    logged: dict[str, set[str]] = defaultdict(set)  # by method
    for curve in curves:
        for row in curve.rows:
            logged[curve.method].update(name for name, value in row.items() if value is not None)
    methods_with = Counter(name for names in logged.values() for name in names)
    if asked is None:
        return max(("eval_return", "train_return", "eval_estimated_return"), key=methods_with.__getitem__)
    known = sorted(methods_with)
    if asked not in known:
        raise UserError(f"No run has logged {asked!r}.{did_you_mean(asked, known)} They have: {', '.join(known)}.")
    return asked


def _line(
    statistic: statistics.Statistic, tasks: Sequence[Sequence[Trace]], name: str, window: int, x_axis: str
) -> Line:
    """Cuts each task at its shortest run, so that every point of the line aggregates the same runs."""
    logged = [trace[0] for runs in tasks for trace in runs]
    ends = [min(trace[0, -1] for trace in runs) for runs in tasks]
    line_end = axes.described(max(ends), x_axis)
    if len(tasks) == 1 and differ([steps[-1] for steps in logged]):
        warn(f"The runs of {name} differ in length. Its line ends with the shortest, at {line_end}.")
    elif differ(ends):
        warn(f"For {name}, a task that ends before {line_end} keeps its last score from there on.")
    steps = _plotted_steps(logged, max(ends))

    def estimate_with(window: int) -> statistics.Estimate:
        scores = []
        for runs, end in zip(tasks, ends, strict=True):
            up_to_end = np.minimum(steps, end)
            averaged = [_moving_average(trace, window) for trace in runs]
            scores.append(np.array([np.interp(up_to_end, *trace) for trace in averaged]))
        return statistics.estimate(statistic, scores)

    estimate = estimate_with(1)
    smoothed = estimate_with(window) if window > 1 else estimate
    traces = [[_cut(trace, end) for trace in runs] for runs, end in zip(tasks, ends, strict=True)]
    return Line(steps, estimate, len(logged), traces, smoothed)


def _plotted_steps(logged: Sequence[np.ndarray], end: float) -> np.ndarray:
    """Returns the steps that any run has logged once all have begun, thinned out evenly."""
    latest_start = max(steps[0] for steps in logged)
    start = min(latest_start, end)
    clipped = np.clip(np.concatenate(logged), start, end)
    steps = np.unique(clipped)
    places = np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int)
    return steps[np.unique(places)]


def _moving_average(trace: Trace, window: int) -> Trace:
    """Averages each point with those before it, so that a line never rises before its runs did."""
    if window == 1:
        return trace
    steps, values = trace
    averages = pandas.Series(values).rolling(window, min_periods=1).mean()
    return np.stack([steps, averages])


def _cut(trace: Trace, end: float) -> Trace:
    steps, values = trace
    last_point = [end, np.interp(end, steps, values)]
    return np.column_stack([trace[:, steps < end], last_point])


def differ(ends: Sequence[float]) -> bool:
    """Whether the final steps differ by more than 5%. The margin allows for iterations that overshoot a little."""
    return bool(ends) and min(ends) < 0.95 * max(ends)


def _scales(traces: Traces, metric: str) -> tuple[str, Scales]:
    """Returns the normalisation's name, and for each task that it covers the scores that become 0 and 1."""
    published = pandas.read_csv(Path(__file__).with_name("atari_scores.csv"), comment="#", index_col="game")
    games = [task for task in traces if task in published.index and metric.endswith("_return")]
    if len(games) > 1:
        if others := [task for task in traces if task not in games]:
            warn(f"No human score is known for {', '.join(others)}. The mean across tasks is of the other games.")
        return "human-normalised", {game: (published.random[game], published.human[game]) for game in games}
    scales = {}
    for task, by_method in traces.items():
        scores = np.hstack([values for runs in by_method.values() for _, values in runs])
        scales[task] = (scores.min(), scores.max())
    return "min-max normalised", scales
