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

HEADER = "task,method,metric,runs,"  # how each of our CSV files begins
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
    """One method's figures, on one task or across tasks."""

    task: str
    method: str
    line: Line
    figures: dict[str, Figure]
    reached: int | None  # how many runs reach the threshold


def rows_of(comparison: Comparison, columns: Sequence[str], threshold: float | None) -> Iterator[Row]:
    _warn_of_unequal_ends(comparison, columns)
    takes_higher_as_better = "best" in columns or threshold is not None
    is_score = "return" in comparison.metric or "reward" in comparison.metric
    if takes_higher_as_better and not is_score:
        warn(f"The table takes a higher {comparison.metric} to be better.")
    across = f"IQM of {comparison.aggregated_tasks} tasks, {comparison.normalisation}"
    panels = comparison.tasks | {across: comparison.across_tasks}
    for task, lines in panels.items():
        statistic = statistics.interquartile_mean if task is across else statistics.mean
        for method, line in lines.items():
            scores = {
                "best": [list(map(_best, runs)) for runs in line.traces],
                "auc": [list(map(_area, runs)) for runs in line.traces],
            }
            figures = {"final": _last(line.estimate)}
            figures |= {name: _estimate(statistic, scores[name]) for name in columns if name != "final"}
            reached = None
            if threshold is not None and task is not across:
                steps = [_steps_to(threshold, trace) for trace in line.traces[0]]
                # A mean of those that reach it would flatter a method whose other runs fail.
                figures["threshold"] = _estimate(statistic, [steps])
                reached = int(np.isfinite(steps).sum())
            yield Row(task, method, line, figures, reached)


def _warn_of_unequal_ends(comparison: Comparison, columns: Sequence[str]) -> None:
    def unequal(ends: Sequence[float]) -> str:
        advice = f" --max_steps {min(ends):.0f} compares them at one." if comparison.x_axis == "steps" else ""
        return f"methods end at different {comparison.x_axis}.{advice}"

    ends = [line.steps[-1] for line in comparison.across_tasks.values()]
    if differ(ends):
        warn(f"The {unequal(ends)}")
    elif "best" in columns or "auc" in columns:
        for task, lines in comparison.tasks.items():
            ends = [line.steps[-1] for line in lines.values()]
            if differ(ends):
                warn(f"On {task}, the {unequal(ends)}")


def as_csv(rows: Sequence[Row], comparison: Comparison, columns: Sequence[str], threshold: float | None) -> str:
    x_axis = comparison.x_axis
    more = [name for name in columns if name != "final"]
    if threshold is not None:
        more.append("threshold")
    titles = f"{HEADER}{x_axis},value,low,high".split(",")
    for name in more:
        title = f"{x_axis}_to_threshold" if name == "threshold" else name
        titles += [title, f"{title}_low", f"{title}_high"]
    if threshold is not None:
        titles.append("runs_at_threshold")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(titles)
    for task, method, line, figures, reached in rows:
        end = round(line.steps[-1], 3 if x_axis == "minutes" else None)
        cells = [_csv_safe(task), _csv_safe(method), _csv_safe(comparison.metric), line.runs, end]
        for name in ("final", *more):
            figure = figures.get(name, (math.nan, math.nan, math.nan))
            cells += ["" if math.isnan(number) else f"{number:.6g}" for number in figure]
        if threshold is not None:
            cells.append(reached)
        writer.writerow(cells)
    return text.getvalue()


def as_latex(rows: Sequence[Row], comparison: Comparison, columns: Sequence[str], threshold: float | None) -> str:
    titles = [_TITLES[name] for name in columns]
    if threshold is not None:
        titles.append(f"{comparison.x_axis.title()} to ${threshold:g}$")
    body = []
    for task, method, line, figures, reached in rows:
        cells = [_latex_figure(figures[name]) for name in columns]
        if threshold is not None:
            missed = "" if reached is None else f"{reached} of {line.runs} runs"
            cells.append(_latex_figure(figures["threshold"]) if reached == line.runs else missed)
        body.append(_latex_row([_latex_safe(task), _latex_safe(method), str(line.runs), *cells]))
    header = _latex_row(["Task", "Method", "Runs", *titles])
    metric = comparison.metric
    about = f"% {metric}: means over runs, with 95% bootstrap intervals. It needs \\usepackage{{booktabs}}."
    alignment = "llr" + "r" * len(titles)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join([about, begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _best(trace: Trace) -> float:
    _, values = trace
    return float(values.max())


def _area(trace: Trace) -> float:
    """Divides the area under the curve by its width, so that it has the metric's own scale."""
    steps, values = trace
    width = np.ptp(steps)
    if not width:
        return float(values[0])
    return float(np.trapezoid(values, steps) / width)


def _steps_to(threshold: float, trace: Trace) -> float:
    steps, values = trace
    reached_at = steps[values >= threshold]
    return float(reached_at[0]) if len(reached_at) else math.nan


def _estimate(statistic: statistics.Statistic, tasks: Sequence[Sequence[float]]) -> Figure:
    scores = [np.array(runs)[:, None] for runs in tasks]  # each [runs, 1]
    return _last(statistics.estimate(statistic, scores))


def _last(estimate: statistics.Estimate) -> Figure:
    return estimate.value[-1], estimate.low[-1], estimate.high[-1]


def _latex_figure(figure: Figure) -> str:
    value, low, high = figure
    cell = f"${_four_digits(value)}$"
    if math.isnan(low):
        return cell
    return rf"{cell} {{\scriptsize $[{_four_digits(low)}, {_four_digits(high)}]$}}"


def _four_digits(number: float) -> str:
    return np.format_float_positional(number, 4, fractional=False, trim="-")


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_safe(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _csv_safe(text: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
