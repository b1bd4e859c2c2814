"""Draws a comparison. It uses no pyplot, so it needs no display and leaves a notebook's figures alone."""

import io
import itertools
import math
import textwrap
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from dopamine_lm.errors import UserError, warn
from dopamine_lm.results.comparison import Comparison, Lines
from dopamine_lm.results.fonts import families_for

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_LINES = list(itertools.product(("", "s", "^", "x"), _DASHES, _COLOURS))
_METRICS = {"eval_return": "Evaluation return", "train_return": "Training return"}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",
    "text.parse_math": False,  # a $ in a method's name is text
    "text.usetex": False,
}
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW = 3.4, 2.5, 0.2  # inches
_CHARACTERS_AN_INCH = 13


def draw(comparison: Comparison, with_tasks: bool, with_aggregate: bool, file_format: str) -> bytes:
    tasks = comparison.tasks if with_tasks else {}
    columns = min(len(tasks), 3 if len(tasks) in (3, 5, 6, 9) else 2 if len(tasks) < 5 else 4)
    heights = [math.ceil(len(tasks) / columns) * _PANEL_HEIGHT] if tasks else []
    heights += [max(_PANEL_HEIGHT, 0.25 * len(comparison.across_tasks))] * with_aggregate
    width = max(columns, 2 if with_aggregate else 1.4) * _PANEL_WIDTH
    if len(comparison.methods) > len(_LINES):
        raise UserError(f"A figure tells {len(_LINES)} methods apart. Choose with --method, or write only the .csv.")
    styles = {
        method: {"color": colour, "linestyle": dashes, "marker": marker}
        for method, (marker, dashes, colour) in zip(comparison.methods, _LINES, strict=False)
        if tasks or method in comparison.across_tasks
    }
    fonts, missing = families_for("".join([*styles, *tasks, comparison.metric]))
    if missing and file_format != "svg":  # an SVG is rendered with the viewer's fonts
        warn(f"No installed font has {''.join(sorted(missing))}. Install one, write an .svg, or rename with --method.")
    labels = [textwrap.fill(method, int(width * _CHARACTERS_AN_INCH) - 8) for method in styles]
    per_row = max(1, int(width * _CHARACTERS_AN_INCH) // (max(map(len, labels)) + 8))
    legend_rows = math.ceil(len(labels) / per_row)
    caption = textwrap.fill(_caption(comparison, with_tasks, with_aggregate), int(width * _CHARACTERS_AN_INCH * 1.2))
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(
            (width, sum(heights) + _LEGEND_ROW * (legend_rows + 2 + caption.count("\n"))), layout="constrained"
        )
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for place, (task, lines) in enumerate(tasks.items()):
            axes = rows[0].add_subplot(math.ceil(len(tasks) / columns), columns, place + 1, title=task)
            _curves(axes, lines, styles)
            axes.set_ylabel("" if place % columns else _METRICS.get(comparison.metric, comparison.metric))
        if with_aggregate:
            _aggregate(rows[-1], comparison, styles)
        handles = [Line2D([], [], **style) for style in styles.values()]  # type: ignore[arg-type]
        ncols = math.ceil(len(labels) / legend_rows)
        figure.legend(
            handles, labels, loc="outside lower center", ncols=ncols, frameon=False, title=caption, title_fontsize=8
        )
        content = io.BytesIO()
        figure.savefig(content, format=file_format, dpi=200)
    return content.getvalue()


def _caption(comparison: Comparison, with_tasks: bool, with_aggregate: bool) -> str:
    counts = sorted({line.runs for lines in comparison.tasks.values() for line in lines.values()})
    runs = f"{counts[0]} to {counts[-1]} runs" if len(counts) > 1 else f"{counts[0]} run{'s' * (counts[0] > 1)}"
    lines = f"Mean of {runs} for each method and task" if with_tasks else f"{runs} for each method and task"
    across = ", and their interquartile mean (IQM) across tasks" * with_aggregate
    return f"{lines}{across}. " + ("Bands are 95% bootstrap intervals." if counts[-1] > 1 else "One run has no band.")


def _curves(axes: Axes, lines: Lines, styles: dict[str, Any]) -> None:
    for method, (steps, (value, low, high), *_) in lines.items():
        marker = styles[method]["marker"] or ("o" if len(steps) == 1 else "")
        axes.plot(steps, value, **styles[method] | {"marker": marker}, markevery=max(1, len(steps) // 8))
        axes.fill_between(steps, low, high, color=styles[method]["color"], alpha=0.18, linewidth=0)
    axes.set(xlabel="Steps", xlim=(0, None))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]))


def _aggregate(row: SubFigure, comparison: Comparison, styles: dict[str, Any]) -> None:
    lines, measure = comparison.across_tasks, f"IQM, {comparison.normalisation}"
    over_time, at_the_end = row.subplots(1, 2)
    _curves(over_time, lines, styles)
    over_time.set(title=f"Across {comparison.aggregated_tasks} tasks", ylabel=measure)
    for place, (method, line) in enumerate(lines.items()):
        value, low, high = np.array(line.estimate)[:, -1]
        colour = styles[method]["color"]
        at_the_end.barh(place, np.nan_to_num(high - low), 0.5, np.nan_to_num(low, nan=value), color=colour, alpha=0.4)
        at_the_end.vlines(value, place - 0.25, place + 0.25, color=colour, linewidth=2)
    at_the_end.use_sticky_edges = False
    at_the_end.set_yticks(range(len(lines)), [textwrap.fill(method, 24) for method in lines])
    at_the_end.set(title="At the last step", xlabel=measure, ylim=(len(lines) - 0.4, -0.6))
    at_the_end.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))  # close scores have long labels
    at_the_end.tick_params(axis="y", length=0)
    at_the_end.grid(False, axis="y")
