"""Reads a file that a user wrote."""

import csv
import io
import os
import re
from pathlib import Path

from dopamine_lm.errors import UserError


def read_text(path: str | os.PathLike[str], role: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"The {role} {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"The {role} {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


def read_table(path: str | os.PathLike[str], role: str) -> list[tuple[str, list[str]]]:
    """Returns a CSV file's header and rows, all of one width, each with where it stands. Empty ones are left out."""
    text = read_text(path, role)
    header_line = next((line for line in text.split("\n") if line.strip(" ,;\t")), "")
    delimiter = max(",;\t", key=re.sub(r'"[^"]*"', "", header_line).count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(f"{path}, line {reader.line_num}", cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None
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
