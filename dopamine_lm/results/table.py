"""A comparison's table, as CSV or LaTeX."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_lm.errors import warn
from dopamine_lm.results import statistics
from dopamine_lm.results.comparison import Comparison, Line, Trace, differ

HEADER = "task,method,metric,runs,steps,value,low,high"
_TITLES = {"final": "Final", "best": "Best", "auc": "AUC"}
_LATEX = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[*"},  # after the last row's \\, LaTeX would read these
}
Figure = tuple[float, float, float]  # with its interval. What cannot be said is NaN.


class Row(NamedTuple):
    task: str
    method: str
    line: Line
    figures: dict[str, Figure]
    reached: int | None  # how many runs reach the threshold


def rows_of(comparison: Comparison, columns: Sequence[str], threshold: float | None) -> Iterator[Row]:
    if differ(ends := [line.steps[-1] for line in comparison.across_tasks.values()]):
        warn(f"The methods end at different steps. --max_steps {min(ends):.0f} compares them at one.")
    elif {"best", "auc"} & set(columns):
        for task, lines in comparison.tasks.items():
            if differ(ends := [line.steps[-1] for line in lines.values()]):
                warn(
                    f"On {task}, the methods end at different steps. --max_steps {min(ends):.0f} compares them at one."
                )
    if ("best" in columns or threshold is not None) and not any(
        word in comparison.metric for word in ("return", "reward")
    ):
        warn(f"The table takes a higher {comparison.metric} to be better.")
    across = f"IQM of {comparison.aggregated_tasks} tasks, {comparison.normalisation}"
    for task, lines in {**comparison.tasks, across: comparison.across_tasks}.items():
        statistic = statistics.interquartile_mean if task is across else statistics.mean
        for method, line in lines.items():
            scores = {"best": [list(map(_best, runs)) for runs in line.traces]}
            scores["auc"] = [list(map(_area, runs)) for runs in line.traces]
            figures = {"final": _last(line.estimate)}
            figures |= {name: _estimate(statistic, scores[name]) for name in columns if name != "final"}
            reached = None
            if threshold is not None and task is not across:
                steps = [_steps_to(threshold, trace) for trace in line.traces[0]]
                # A mean of those that reach it would flatter a method whose other runs fail.
                figures["threshold"], reached = _estimate(statistic, [steps]), int(np.isfinite(steps).sum())
            yield Row(task, method, line, figures, reached)


def as_csv(rows: Sequence[Row], metric: str, columns: Sequence[str], threshold: float | None) -> str:
    more = [name for name in columns if name != "final"] + ["threshold"] * (threshold is not None)
    titles = [
        f"{name.replace('threshold', 'steps_to_threshold')}{end}" for name in more for end in ("", "_low", "_high")
    ]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*HEADER.split(","), *titles, *["runs_at_threshold"] * (threshold is not None)])
    for task, method, line, figures, reached in rows:
        numbers = [each for name in ("final", *more) for each in figures.get(name, (math.nan,) * 3)]
        cells = ["" if math.isnan(each) else f"{each:.6g}" for each in numbers] + [reached] * (threshold is not None)
        writer.writerow([*map(_csv_safe, (task, method, metric)), line.runs, round(line.steps[-1]), *cells])
    return text.getvalue()


def as_latex(rows: Sequence[Row], metric: str, columns: Sequence[str], threshold: float | None) -> str:
    titles = [_TITLES[name] for name in columns] + ([] if threshold is None else [f"Steps to ${threshold:g}$"])
    body = []
    for task, method, line, figures, reached in rows:
        cells = [_latex_figure(figures[name]) for name in columns]
        if threshold is not None:
            missed = "" if reached is None else f"{reached} of {line.runs} runs"
            cells.append(_latex_figure(figures["threshold"]) if reached == line.runs else missed)
        body.append([_latex_safe(task), _latex_safe(method), str(line.runs), *cells])
    header, *lines = (" & ".join(cells) + r" \\" for cells in (["Task", "Method", "Runs", *titles], *body))
    about = f"% {metric}: means over runs, with 95% bootstrap intervals. It needs \\usepackage{{booktabs}}."
    begin = rf"\begin{{tabular}}{{ll{'r' * (1 + len(titles))}}}"
    return "\n".join([about, begin, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def _best(trace: Trace) -> float:
    return float(trace[1].max())


def _area(trace: Trace) -> float:
    """Divides the area under the curve by its width, so that it has the metric's own scale."""
    steps, values = trace
    return float(np.trapezoid(values, steps) / np.ptp(steps)) if np.ptp(steps) else float(values[0])


def _steps_to(threshold: float, trace: Trace) -> float:
    return float(next(iter(trace[0, trace[1] >= threshold]), math.nan))


def _estimate(statistic: statistics.Statistic, tasks: Sequence[Sequence[float]]) -> Figure:
    return _last(statistics.estimate(statistic, [np.array(runs)[:, None] for runs in tasks]))


def _last(estimate: statistics.Estimate) -> Figure:
    return estimate.value[-1], estimate.low[-1], estimate.high[-1]


def _latex_figure(figure: Figure) -> str:
    value, low, high = (np.format_float_positional(each, 4, fractional=False, trim="-") for each in figure)
    return f"${value}$" if low == "nan" else rf"${value}$ {{\scriptsize $[{low}, {high}]$}}"


def _latex_safe(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _csv_safe(text: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
