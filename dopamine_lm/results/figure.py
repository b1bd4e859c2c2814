"""Draws a comparison. It uses no pyplot, so it needs no display and leaves a notebook's figures alone."""

import contextlib
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from dopamine_lm.errors import UserError, did_you_mean, warn
from dopamine_lm.results.appearance import Appearance, Reference
from dopamine_lm.results.comparison import Comparison, Lines

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_LINES = list(itertools.product(("", "s", "^", "x"), _DASHES, _COLOURS))
_REFERENCE: dict[str, Any] = {"color": "0.35", "linewidth": 0.9, "linestyle": ":", "zorder": 1.8}  # under the curves
_METRICS = {
    "eval_return": "Evaluation return",
    "train_return": "Training return",
    "eval_estimated_return": "Estimated return",
}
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
_PANEL_WIDTH = 3.4  # inches
_PANEL_HEIGHT = 2.5
_LEGEND_ROW = 0.2
_CHARACTERS_AN_INCH = 13

Styles = dict[str, dict[str, Any]]  # a line's properties, by its name in the legend


def draw(comparison: Comparison, with_tasks: bool, with_aggregate: bool, file_format: str, look: Appearance) -> bytes:
    tasks = comparison.tasks if with_tasks else {}
    if look.references and not tasks:
        raise UserError("--reference draws in the tasks' panels, which --panels aggregate leaves out.")
    styles = _method_styles(comparison, with_tasks)
    reference_styles = _reference_styles(look.references)
    names = [*styles, *reference_styles]
    texts = [*names, *tasks, comparison.metric, *look.labels.values()]
    fonts, missing = families_for("".join(texts))
    if missing and file_format != "svg":  # an SVG is rendered with the viewer's fonts
        warn(f"No installed font has {''.join(sorted(missing))}. Install one, write an .svg, or rename with --method.")

    columns = _columns(len(tasks), look.size, with_aggregate)
    task_rows = math.ceil(len(tasks) / columns) if tasks else 0
    heights = []
    if tasks:
        heights.append(task_rows * _PANEL_HEIGHT)
    if with_aggregate:
        heights.append(max(_PANEL_HEIGHT, 0.25 * len(comparison.across_tasks)))
    fewest_columns = 2 if with_aggregate else 1.4
    width = look.size[0] if look.size else max(columns, fewest_columns) * _PANEL_WIDTH
    characters = int(width * _CHARACTERS_AN_INCH)
    labels = [textwrap.fill(name, characters - 8) for name in names]
    widest_entry = max(map(len, labels)) + 8  # characters, with the sample of its line
    entries_a_row = max(1, characters // widest_entry)
    legend_rows = math.ceil(len(labels) / entries_a_row)
    caption = _caption(comparison, with_tasks, with_aggregate) if look.has_caption else ""
    caption_lines = textwrap.wrap(caption, int(width * _CHARACTERS_AN_INCH * 1.2))
    legend_height = _LEGEND_ROW * (legend_rows + 1 + len(caption_lines))
    height = look.size[1] if look.size else sum(heights) + legend_height
    metric_label = _METRICS.get(comparison.metric, comparison.metric)

    with matplotlib.rc_context(_STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        if look.size:
            warnings.filterwarnings("error", "constrained_layout not applied")
        figure = Figure((width, height), layout="constrained")
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for place, (task, lines) in enumerate(tasks.items()):
            axes = rows[0].add_subplot(task_rows, columns, place + 1, title=task)
            _curves(axes, lines, styles, comparison.x_axis)
            is_leftmost = place % columns == 0
            axes.set_ylabel(metric_label if is_leftmost else "")
            for reference in look.references:
                if reference.task in (None, task):
                    axes.axhline(reference.score, **reference_styles.get(reference.name, _REFERENCE))
        if with_aggregate:
            _aggregate(rows[-1], comparison, styles)
        _relabel(figure, look.labels)
        figure.legend(
            [Line2D([], [], **style) for style in (*styles.values(), *reference_styles.values())],
            labels,
            loc="outside lower center",
            ncols=math.ceil(len(labels) / legend_rows),
            frameon=False,
            title="\n".join(caption_lines),
            title_fontsize=8,
        )
        content = io.BytesIO()
        try:
            figure.savefig(content, format=file_format, dpi=200)
        except UserWarning:
            raise UserError(f"The panels do not fit in {width:g}x{height:g} inches. Give a larger --size.") from None
    return content.getvalue()


def _method_styles(comparison: Comparison, with_tasks: bool) -> Styles:
    if len(comparison.methods) > len(_LINES):
        raise UserError(f"A figure tells {len(_LINES)} methods apart. Choose with --method, or write only the .csv.")
    return {
        method: {"color": colour, "linestyle": dashes, "marker": marker}
        for method, (marker, dashes, colour) in zip(comparison.methods, _LINES, strict=False)
        if with_tasks or method in comparison.across_tasks
    }


def _reference_styles(references: Sequence[Reference]) -> Styles:
    """Lines of one name look alike in all panels. Each further name has one more dot between its dashes."""
    names = dict.fromkeys(reference.name for reference in references if reference.name)
    return {name: _REFERENCE | {"linestyle": (0, (5, 2) + (1, 2) * dots)} for dots, name in enumerate(names)}


def _columns(tasks: int, size: tuple[float, float] | None, with_aggregate: bool) -> int:
    if not (size and tasks):
        if tasks in (3, 5, 6, 9):
            return 3
        return min(tasks, 2) if tasks < 5 else 4
    width, height = size

    def scale_of_panels(columns: int) -> float:
        rows = math.ceil(tasks / columns)
        if with_aggregate:
            rows += 1
        return min(width / columns / _PANEL_WIDTH, height / rows / _PANEL_HEIGHT)

    return max(range(1, tasks + 1), key=scale_of_panels)


def _relabel(figure: Figure, labels: Mapping[str, str]) -> None:
    texts = [text for axes in figure.axes for text in (axes.title, axes.xaxis.label, axes.yaxis.label)]
    known = list(dict.fromkeys(text.get_text() for text in texts if text.get_text()))
    for old in labels:
        if old not in known:
            choices = ", ".join(map(repr, known))
            raise UserError(f"The figure has no title or label {old!r}.{did_you_mean(old, known)} It has: {choices}.")
    for text in texts:
        old = text.get_text()
        text.set_text(labels.get(old, old))


def _caption(comparison: Comparison, with_tasks: bool, with_aggregate: bool) -> str:
    counts = sorted({line.runs for lines in comparison.tasks.values() for line in lines.values()})
    how_many = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    runs = "1 run" if counts == [1] else f"{how_many} runs"
    caption = f"Mean of {runs} for each method and task" if with_tasks else f"{runs} for each method and task"
    if with_aggregate:
        caption += ", and their interquartile mean (IQM) across tasks"
    if comparison.window > 1:
        caption += f". Lines are moving averages of {comparison.window} points"
    bands = "Bands are 95% bootstrap intervals" if counts[-1] > 1 else "One run has no band"
    return f"{caption}. {bands}."


def _curves(axes: Axes, lines: Lines, styles: dict[str, Any], x_axis: str) -> None:
    for method, line in lines.items():
        steps = line.steps
        value, low, high = line.smoothed
        style = styles[method]
        if len(steps) == 1 and not style["marker"]:  # a line of one point would not show
            style = style | {"marker": "o"}
        axes.plot(steps, value, **style, markevery=max(1, len(steps) // 8))
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    axes.set(xlabel=x_axis.title(), xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    if x_axis != "minutes":  # half a minute would read "500m"
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _aggregate(row: SubFigure, comparison: Comparison, styles: dict[str, Any]) -> None:
    lines = comparison.across_tasks
    measure = f"IQM, {comparison.normalisation}"
    over_time, at_the_end = row.subplots(1, 2)
    _curves(over_time, lines, styles, comparison.x_axis)
    over_time.set(title=f"Across {comparison.aggregated_tasks} tasks", ylabel=measure)
    for place, (method, line) in enumerate(lines.items()):
        value, low, high = np.array(line.estimate)[:, -1]
        colour = styles[method]["color"]
        width = np.nan_to_num(high - low)  # one run has no interval
        left = np.nan_to_num(low, nan=value)
        at_the_end.barh(place, width, height=0.5, left=left, color=colour, alpha=0.4)
        at_the_end.vlines(value, place - 0.25, place + 0.25, color=colour, linewidth=2)
    at_the_end.use_sticky_edges = False
    at_the_end.set_yticks(range(len(lines)), [textwrap.fill(method, 24) for method in lines])
    at_the_end.set(title="At the last step", xlabel=measure, ylim=(len(lines) - 0.4, -0.6))
    at_the_end.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))  # close scores have long labels
    at_the_end.tick_params(axis="y", length=0)
    at_the_end.grid(False, axis="y")


def families_for(text: str) -> tuple[list[str], set[str]]:
    """Returns font families to fall back through, and the characters that none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = _lacking(default_font, set(text) - {"\n"})
    if not missing:
        return families, missing
    for path in sorted(font_manager.findSystemFonts()):
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # a bitmap font, or a damaged one
            remaining = _lacking(path, missing)
            if remaining < missing:
                font_manager.fontManager.addfont(path)  # Matplotlib's font cache may predate the font
                families.append(font_manager.get_font(path).family_name)
                missing = remaining
        if not missing:
            break
    return families, missing


def _lacking(font_file: str, characters: set[str]) -> set[str]:
    present = font_manager.get_font(font_file).get_charmap()
    return {character for character in characters if ord(character) not in present}
