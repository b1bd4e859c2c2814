"""Reads a table that a user wrote, or saved from a spreadsheet."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from dopamine_lm.errors import UserError, WarnOnce, warn
from dopamine_lm.utils.text_files import format_suffix, read_text

TABLE_SUFFIXES = (".csv", ".tsv")
LONGEST_CELL = 2**29  # characters
_LONGEST_HEADER = 2**16  # characters that are searched for a column's name, which is within the csv module's limit
_LONGEST_TITLE = 20  # lines

Rows = Iterator[tuple[int, list[str]]]  # each row's cells, with the number of the line on which the row ends

_SEP_LINE = re.compile(r'"?sep=([,;|\t])"?[ ,;\t]*', re.IGNORECASE)  # by which Excel is told the delimiter
_QUOTED_CELL = re.compile(r' *"((?:[^"]++|"")*+)"(?=[\t\n])')
_PLAIN_CELL = re.compile(r"[^\t\n]*")
_READ_AS_ROWS = (
    "{path}, line {line}, opens a quote that a later line closes. Each of those lines is a whole row, so such quotes "
    "are read as text. If they enclose one cell, save the table as .csv."
)
_READ_AS_ONE_CELL = (
    "{path}, line {line}, opens a quote that a later line closes, so those lines are one cell. If each is a row of its "
    "own, use a .txt file."
)


def read_table(
    path: Path, role: str, is_header: Callable[[list[str]], bool] = lambda names: True
) -> list[tuple[str, list[str]]]:
    """Returns the header and the non-empty rows, padded to one width, each with its file and line for messages.

    Args:
        is_header: given a line's cells up to its last filled one, says whether they can be the header. A title above
            the header is skipped.
    """
    lines = read_text(path, role).split("\n")
    declared = None
    if sep_line := _SEP_LINE.fullmatch(lines[0]):
        declared = sep_line[1]
        lines[0] = ""
    start = _header_index(lines, declared, path, is_header)
    header = lines[start]
    delimiter = declared or _delimiter(header, path)
    text = "\n" * start + "\n".join(lines[start:])  # messages keep the file's line numbers
    by_tabs = delimiter == "\t"
    parsed = _tab_separated(text, header, path) if by_tabs else _comma_separated(text, delimiter, path)
    rows = [(f"{path}, line {line}", cells) for line, cells in parsed if "".join(cells).strip()]
    if not rows:
        raise UserError(f"The {role} {path} is empty.")
    width = max(index for index, name in enumerate(rows[0][1], start=1) if name.strip())
    for place, cells in rows:
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{place}: more cells than the header, {rows[0][1]}, has. If that is a title, delete it. "
                f"Otherwise, quote a text that holds {delimiter!r}."
            )
    names = [name.strip() for name in rows[0][1] if name.strip()]
    if len(set(names)) < len(names):
        raise UserError(f"{rows[0][0]}: the header names a column twice.")
    return [(place, [cell.strip() for cell in cells[:width]] + [""] * (width - len(cells))) for place, cells in rows]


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


def _comma_separated(text: str, delimiter: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    outer_limit = csv.field_size_limit(LONGEST_CELL)
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None
    finally:
        csv.field_size_limit(outer_limit)


def _tab_separated(text: str, header: str, path: Path) -> Rows:
    """Parses TSV. A quote is an ordinary character, unless the cell is quoted as a spreadsheet would quote it."""
    text, quotes_all = text + "\n", header.lstrip().startswith('"')
    position, line, cells, warn_once = 0, 1, [], WarnOnce()
    while position < len(text):
        cell = _QUOTED_CELL.match(text, position)
        is_quoted = bool(cell and (quotes_all or re.search('["\t\n,;]', cell[1])))
        if cell and is_quoted and not quotes_all and _spans_rows(text, cell, header):
            is_quoted = False
            warn_once(_READ_AS_ROWS.format(path=path, line=line), "rows")
        if cell and is_quoted:
            if "\n" in cell[1] and "\t" not in header and not (quotes_all or '"' in cell[1]):
                warn_once(_READ_AS_ONE_CELL.format(path=path, line=line), "one cell")
            cells.append(cell[1].replace('""', '"'))
            line += cell[1].count("\n")
        else:
            cell = _PLAIN_CELL.match(text, position)
            assert cell is not None
            cells.append(cell[0])
        position = cell.end() + 1
        if text[cell.end()] == "\n":
            yield line, cells
            line, cells = line + 1, []


def _spans_rows(text: str, cell: re.Match[str], header: str) -> bool:
    """Whether a seemingly quoted cell is really two stray quotes, because each line that it spans is a full row."""
    if "\n" not in cell[1] or "\t" not in header:
        return False
    lines = text[text.rfind("\n", 0, cell.start()) + 1 : text.index("\n", cell.end())].split("\n")
    return all(line.count("\t") == header.count("\t") for line in lines if line.strip())
