"""Reads a table that a user wrote, or saved from a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.utils.text_files import read_text

LONGEST_CELL = 2**29  # characters

Rows = Iterator[tuple[int, list[str]]]  # each row's cells, with the number of the line on which the row ends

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


def read_table(path: Path, role: str) -> list[tuple[str, list[str]]]:
    """Returns the header and the non-empty rows, padded to one width, each with its file and line for messages."""
    text = read_text(path, role)
    header = next((line for line in io.StringIO(text) if line.strip(" ,;\t\n")), "").rstrip("\n")
    is_tsv = path.suffix.lower() == ".tsv"
    unquoted_header = re.sub(r'"[^"]*"', "", header)
    delimiter = "\t" if is_tsv and "\t" in header else max("\t,;" if is_tsv else ",;\t", key=unquoted_header.count)
    by_tabs = delimiter == "\t"
    parsed = _tab_separated(text, header, path) if by_tabs else _comma_separated(text, delimiter, path)
    rows = [(f"{path}, line {line}", cells) for line, cells in parsed if "".join(cells).strip()]
    if not rows:
        raise UserError(f"The {role} {path} is empty.")
    width = max(index for index, name in enumerate(rows[0][1], start=1) if name.strip())
    for place, cells in rows:
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{place}: more cells than the header, {rows[0][1]}, has. Quote a text that holds {delimiter!r}."
            )
    names = [name.strip() for name in rows[0][1] if name.strip()]
    if len(set(names)) < len(names):
        raise UserError(f"{rows[0][0]}: the header names a column twice.")
    return [(place, [cell.strip() for cell in cells[:width]] + [""] * (width - len(cells))) for place, cells in rows]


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
