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
    if (file_format := output.suffix[1:].lower()) not in _FORMATS:
        raise UserError(f"--output must end in {', '.join(f'.{each}' for each in _FORMATS)}, and is {output}.")
    if panels == "aggregate" and not comparison.across_tasks:
        raise UserError("--panels aggregate needs two tasks or more, and a method that has run on all of them.")
    rows = list(rows_of(comparison, columns, threshold))
    table = (as_latex if file_format == "tex" else as_csv)(rows, comparison.metric, columns, threshold)
    table_file = output if file_format in ("csv", "tex") else output.with_suffix(".csv")
    if table_file != output and table_file.is_file() and HEADER.encode() not in table_file.read_bytes()[:100]:
        raise UserError(f"The table would replace {table_file}, which is not one of ours. Give another --output.")
    contents = {table_file: table.encode(errors="backslashreplace")}
    if table_file != output:
        with_aggregate = panels != "tasks" and bool(comparison.across_tasks)
        contents[output] = draw(comparison, panels != "aggregate", with_aggregate, file_format, look or Appearance())
    with contextlib.ExitStack() as both:  # neither file appears until both are written
        for path, content in contents.items():
            both.enter_context(written_whole(path)).write_bytes(content)
    return table
