"""Reads a table that a user wrote, or saved from a spreadsheet."""

import contextlib
import csv
import gzip
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dopamine_lm.errors import UserError, WarnOnce, warn
from dopamine_lm.utils.text_files import READ_ERRORS, format_suffix, read_text, unreadable

if TYPE_CHECKING:
    import pandas

TABLE_SUFFIXES = (".csv", ".tsv")
LONGEST_CELL = 2**29  # characters
_LONGEST_HEADER = 2**16  # characters that are searched for a column's name, which is within the csv module's limit
_LONGEST_TITLE = 20  # lines

Rows = Iterator[tuple[int, list[str]]]  # each row's cells, with the number of the line on which the row ends

_SEP_LINE = re.compile(r'"?sep=([,;|\t])"?[ ,;\t]*', re.IGNORECASE)  # by which Excel is told the delimiter
_NEEDS_QUOTES = re.compile('[",;]')  # besides tabs and line breaks, what makes a spreadsheet quote a cell
_READ_AS_ROWS = (
    "{path}, line {line}, opens a quote that a later line closes. Each of those lines is a whole row, so such quotes "
    "are read as text. If they enclose one cell, save the table as .csv."
)
_READ_AS_ONE_CELL = (
    "{path}, line {line}, opens a quote that a later line closes, so those lines are one cell. If each is a row of its "
    "own, use a .txt file."
)


def read_table(
    path: Path, role: str, is_header: Callable[[list[str]], bool] = lambda names: True, delimiter: str | None = None
) -> list[tuple[str, list[str]]]:
    """Returns the header and the non-empty rows, padded to one width, each with its file and line for messages.

    Args:
        is_header: given a line's cells up to its last filled one, says whether they can be the header. A title above
            the header is skipped.
    """
    lines = read_text(path, role).split("\n")
    start, delimiter = below_the_title(lines, path, is_header, delimiter)
    with _allowing_long_cells():
        if delimiter == "\t":
            parsed = _tab_separated(lines, start, path)
        else:
            parsed = _comma_separated(lines, start, delimiter, path)
        rows = [(f"{path}, line {line}", cells) for line, cells in parsed if "".join(cells).strip()]
    if not rows:
        raise UserError(f"The {role} {path} is empty.")
    header_place, header = rows[0]
    width = max(index for index, name in enumerate(header, start=1) if name.strip())
    for place, cells in rows:
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{place}: more cells than the header, {header}, has. If that is a title, delete it. "
                f"Otherwise, quote a text that holds {delimiter!r}."
            )
    names = [name.strip() for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise UserError(f"{header_place}: the header names a column twice.")
    return [(place, _fitted(cells, width)) for place, cells in rows]


def below_the_title(
    lines: list[str], path: Path, is_header: Callable[[list[str]], bool], declared: str | None = None
) -> tuple[int, str]:
    """Returns the index of the header among a file's lines, and the delimiter."""
    if sep_line := _SEP_LINE.fullmatch(lines[0]):
        declared = sep_line[1]
        lines = ["", *lines[1:]]
    start = _header_index(lines, declared, path, is_header)
    return start, declared or _delimiter(lines[start], path)


def read_parquet(path: Path, role: str, **options: str) -> "pandas.DataFrame":
    """A file whose name ends in .gz is decompressed, unless Parquet's own compression gave it that name."""
    import pandas
    import pyarrow

    try:
        content = path.read_bytes() if path.suffix.lower() == ".gz" else b""
        source = io.BytesIO(gzip.decompress(content)) if content.startswith(b"\x1f\x8b") else path.absolute()
        return pandas.read_parquet(source, **options)
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        raise unreadable(path, role, error) from None


def _fitted(cells: list[str], width: int) -> list[str]:
    stripped = [cell.strip() for cell in cells[:width]]
    return stripped + [""] * (width - len(stripped))


def _header_index(lines: list[str], declared: str | None, path: Path, is_header: Callable[[list[str]], bool]) -> int:
    """Returns the first filled line's index, unless that line and those up to a header can only be a title."""
    filled = (index for index, line in enumerate(lines) if line.strip(" ,;\t"))
    candidates = list(itertools.islice(filled, _LONGEST_TITLE + 1))
    widest_above = 0
    for index in candidates:
        line = lines[index][:_LONGEST_HEADER]
        cells = next(csv.reader([line], delimiter=declared or _delimiter(line, path), skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        # Below a line that is as wide, this is a row which happens to hold a column's name.
        if is_header(names) and widest_above < max(2, len(names)):
            if index != candidates[0]:
                warn(f"{path}: line {index + 1} is the header, and the lines above it are skipped as a title.")
            return index
        # A cell goes on in the next line, or Markdown's closing fence would be read as a row.
        if line.count('"') % 2 or line.startswith("```"):
            break
        widest_above = max(widest_above, sum(map(bool, names)))
    return candidates[0] if candidates else 0


def _delimiter(header: str, path: Path) -> str:
    is_tsv = format_suffix(path) == ".tsv"
    if is_tsv and "\t" in header:
        return "\t"
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max("\t,;" if is_tsv else ",;\t", key=unquoted.count)


@contextlib.contextmanager
def _allowing_long_cells() -> Iterator[None]:
    outer_limit = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(outer_limit)


def _reader(lines: list[str], start: int, delimiter: str) -> Any:
    rest = (lines[index] + "\n" for index in range(start, len(lines)))
    return csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)


def _comma_separated(lines: list[str], start: int, delimiter: str, path: Path) -> Rows:
    reader = _reader(lines, start, delimiter)
    try:
        for cells in reader:
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}, is not CSV: {error}.") from None


def _tab_separated(lines: list[str], start: int, path: Path) -> Rows:
    """A quote is an ordinary character, unless the cell is quoted as a spreadsheet would quote it."""
    header = lines[start]
    quotes_all = header.lstrip().startswith('"')
    warn_once = WarnOnce()
    while start < len(lines):
        as_typed = lines[start].split("\t")
        reader = _reader(lines, start, "\t")
        try:
            cells = next(reader)
            row_lines = lines[start : start + reader.line_num]
        except csv.Error:  # no spreadsheet wrote this row
            cells = as_typed
            row_lines = [lines[start]]
        if not quotes_all:
            if len(row_lines) == 1:
                cells = _with_typed_quotes(cells, as_typed)
            elif _are_whole_rows(row_lines, header):
                warn_once(_READ_AS_ROWS.format(path=path, line=start + 1), "rows")
                cells = as_typed
                row_lines = [lines[start]]
            elif "\t" not in header and '"' not in cells[0]:
                warn_once(_READ_AS_ONE_CELL.format(path=path, line=start + 1), "one cell")
        start += len(row_lines)
        yield start, cells


def _with_typed_quotes(cells: list[str], as_typed: list[str]) -> list[str]:
    """Puts back the quotes around the cells that need none."""
    if len(cells) != len(as_typed):  # a quoted cell holds a tab
        return cells
    return [cell if _NEEDS_QUOTES.search(cell) else typed for cell, typed in zip(cells, as_typed, strict=True)]


def _are_whole_rows(lines: list[str], header: str) -> bool:
    """Whether a cell that seems to span these lines is more likely two stray quotes."""
    tabs = header.count("\t")
    return tabs > 0 and all(line.count("\t") == tabs for line in lines if line.strip())
