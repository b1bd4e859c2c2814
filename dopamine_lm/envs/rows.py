"""Observations that are rows of a table. Their layout has `columns`, and is otherwise that of what `grouped` makes."""

import math
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict, cast

import numpy as np

from dopamine_lm.errors import UserError, did_you_mean

NUMBERS = "numbers"
CATEGORIES = "categories"
VALUES = "other columns"  # the entry that joins those two, where there are texts as well

Kind = Literal["number", "category", "text"]


class Column(TypedDict):
    """One of the columns that make an observation."""

    name: str
    kind: Kind
    shape: NotRequired[list[int]]  # of a number's cell, which may hold a list of them
    categories: NotRequired[dict[str, int]]  # the place of each in its one-hot


def row_layout(columns: list[Column]) -> dict[str, object]:
    """Returns the layout of one vector that holds the numbers and the one-hot categories, beside each text."""
    count = sum(math.prod(column["shape"]) for column in columns if column["kind"] == "number")
    sizes = [len(column["categories"]) for column in columns if column["kind"] == "category"]
    parts: list[list[object]] = []
    if count:
        parts.append([NUMBERS, {"kind": "array", "shape": [count], "dtype": "float32"}])
    if sizes:
        parts.append([CATEGORIES, {"kind": "one_hot", "sizes": sizes, "starts": [0] * len(sizes)}])
    values = {"kind": "joined", "parts": parts}
    texts = [[column["name"], {"kind": "text"}] for column in columns if column["kind"] == "text"]
    if not texts:
        return {**values, "columns": columns}
    entries = [[VALUES, values], *texts] if parts else texts
    return {"kind": "entries", "parts": entries, "columns": columns}


def grouped(columns: Sequence[Column], row: object) -> dict[str, object]:
    """Sorts a row's cells into the parts of `row_layout`."""
    numbers: list[float] = []
    places = []
    texts = {}
    for column, cell in zip(columns, _cells(columns, row), strict=True):
        if column["kind"] == "number":
            numbers += _numbers(column, cell)
        elif column["kind"] == "category":
            places.append(_place(column, cell))
        elif isinstance(cell, str):
            texts[column["name"]] = cell.strip()
        else:
            raise _unfit(column, "a text", cell)
    values = {NUMBERS: numbers, CATEGORIES: places}
    return {VALUES: values, **texts} if texts else dict(values)


def label(cell: object) -> str:
    """Names a category or an action alike, whether it comes as 3, 3.0 or '3', or as True or 'TRUE'."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    text = unicodedata.normalize("NFC", str(cell).strip())
    return text.lower() if text.lower() in ("true", "false") else text


def _cells(columns: Sequence[Column], row: object) -> Sequence[object]:
    """A row has its cells by name, as a dict or a pandas Series does, or lists them in the columns' order."""
    if hasattr(row, "keys"):
        return [_cell(cast(Mapping, row), column["name"]) for column in columns]
    is_list = isinstance(row, tuple | list) or np.ndim(cast(np.ndarray, row)) > 0
    cells = cast(Sequence[object], row)
    if len(columns) == 1 and not (is_list and len(cells) == 1):
        return [row]
    if is_list and len(cells) == len(columns):
        return cells
    names = [column["name"] for column in columns]
    raise UserError(f"the observation should be a row with the columns {names}, and is {reprlib.repr(row)}")


def _cell(row: Mapping, name: str) -> object:
    if name in row:
        return row[name]
    keys = list(row.keys())  # a Series would yield its values
    for key in keys:
        if str(key).strip().lower() == name.lower():
            return row[key]
    raise UserError(f"the observation has no column {name!r}.{did_you_mean(name, map(str, keys))}")


def _numbers(column: Column, cell: object) -> list[float]:
    wanted = f"{math.prod(column['shape'])} numbers" if column["shape"] else "a number"
    try:
        if type(cell) is float and not column["shape"]:  # the usual case, in a tenth of the time
            numbers = [cell]
        else:
            numbers = np.array(cell, float).reshape(column["shape"]).ravel().tolist()
    except (TypeError, ValueError, OverflowError):
        raise _unfit(column, wanted, cell) from None
    if not all(map(math.isfinite, numbers)):
        raise _unfit(column, wanted, cell)
    return numbers


def _place(column: Column, cell: object) -> int:
    place = column["categories"].get(label(cell))
    if place is None:
        raise _unfit(column, f"a category of the logs, {reprlib.repr(list(column['categories']))}", cell)
    return place


def _unfit(column: Column, wanted: str, cell: object) -> UserError:
    return UserError(f"the column {column['name']!r} should hold {wanted}, and holds {reprlib.repr(cell)}")
