"""Writes a comparison's figure and its table."""

import contextlib
import csv
import io
import math
from pathlib import Path

from dopamine_lm.errors import UserError, warn
from dopamine_lm.results.comparison import Comparison, differ
from dopamine_lm.results.figure import draw
from dopamine_lm.utils.output_files import written_whole

_FORMATS = ("png", "svg", "pdf", "csv")
_HEADER = "task,method,metric,runs,steps,value,low,high"


def write_report(comparison: Comparison, output: Path, panels: str) -> str:
    """Writes the figure and a CSV table beside it, and returns the table."""
    if (file_format := output.suffix[1:].lower()) not in _FORMATS:
        raise UserError(f"--output must end in {', '.join(f'.{each}' for each in _FORMATS)}, and is {output}.")
    if panels == "aggregate" and not comparison.across_tasks:
        raise UserError("--panels aggregate needs two tasks or more, and a method that has run on all of them.")
    table, table_file = _table(comparison), output if file_format == "csv" else output.with_suffix(".csv")
    if table_file != output and table_file.is_file() and _HEADER.encode() not in table_file.read_bytes()[:100]:
        raise UserError(f"The table would replace {table_file}, which is not one of ours. Give another --output.")
    contents = {table_file: table.encode(errors="backslashreplace")}
    if file_format != "csv":
        with_aggregate = panels != "tasks" and bool(comparison.across_tasks)
        contents[output] = draw(comparison, panels != "aggregate", with_aggregate, file_format)
    with contextlib.ExitStack() as both:  # neither file appears until both are written
        for path, content in contents.items():
            both.enter_context(written_whole(path)).write_bytes(content)
    return table


def _table(comparison: Comparison) -> str:
    """Returns a CSV table with the last point of each plotted line."""
    ends = [line.steps[-1] for line in comparison.across_tasks.values()]
    if differ(ends):
        warn(f"The methods end at different steps. --max_steps {min(ends):.0f} compares them at one.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_HEADER.split(","))
    across = f"IQM of {comparison.aggregated_tasks} tasks, {comparison.normalisation}"
    for task, lines in {**comparison.tasks, across: comparison.across_tasks}.items():
        for method, (steps, estimate, runs) in lines.items():
            figures = ["" if math.isnan(each[-1]) else f"{each[-1]:.6g}" for each in estimate]
            writer.writerow([*map(_csv_safe, (task, method, comparison.metric)), runs, round(steps[-1]), *figures])
    return text.getvalue()


def _csv_safe(text: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
