"""Writes a comparison's figure and its table."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from dopamine_lm.errors import UserError
from dopamine_lm.results.appearance import Appearance
from dopamine_lm.results.comparison import Comparison
from dopamine_lm.results.figure import draw
from dopamine_lm.results.table import HEADER, as_csv, as_latex, rows_of
from dopamine_lm.utils.output_files import written_whole

_FORMATS = ("png", "svg", "pdf", "csv", "tex")


def write_report(
    comparison: Comparison,
    output: Path,
    panels: str,
    columns: Sequence[str] = ("final",),
    threshold: float | None = None,
    look: Appearance | None = None,
) -> str:
    """Writes a table, or a figure with a CSV table beside it. Returns the table."""
    file_format = output.suffix.removeprefix(".").lower()
    if file_format not in _FORMATS:
        suffixes = ", ".join(f".{each}" for each in _FORMATS)
        raise UserError(f"--output must end in {suffixes}, and is {output}.")
    if panels == "aggregate" and not comparison.across_tasks:
        raise UserError("--panels aggregate needs two tasks or more, and a method that has run on all of them.")
    rows = list(rows_of(comparison, columns, threshold))
    as_table = as_latex if file_format == "tex" else as_csv
    table = as_table(rows, comparison, columns, threshold)
    has_figure = file_format not in ("csv", "tex")
    table_file = output.with_suffix(".csv") if has_figure else output
    if has_figure and table_file.is_file() and HEADER.encode() not in table_file.read_bytes()[:100]:
        raise UserError(f"The table would replace {table_file}, which is not one of ours. Give another --output.")
    contents = {table_file: table.encode(errors="backslashreplace")}
    if has_figure:
        with_tasks = panels != "aggregate"
        with_aggregate = panels != "tasks" and bool(comparison.across_tasks)
        contents[output] = draw(comparison, with_tasks, with_aggregate, file_format, look or Appearance())
    with contextlib.ExitStack() as both:  # neither file appears until both are written
        for path, content in contents.items():
            partial = both.enter_context(written_whole(path))
            partial.write_bytes(content)
    return table
