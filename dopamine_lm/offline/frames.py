"""Loads a table into pandas with its cells as they were saved. The index holds each row's file and number."""

import csv
import io
import itertools
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas

from dopamine_lm.envs.rows import label
from dopamine_lm.errors import UserError
from dopamine_lm.utils.json_files import read_records
from dopamine_lm.utils.tables import TABLE_SUFFIXES, below_the_title, read_parquet
from dopamine_lm.utils.text_files import format_suffix, read_text, require_not_binary

TEXT = "string[pyarrow]"
PARQUET_SUFFIXES = (".parquet", ".pq")
_ROLE = "data set"
_RECORDS_AT_ONCE = 50_000  # as dicts they take ten times the memory

TableSource: TypeAlias = str | os.PathLike[str] | pandas.DataFrame


def is_table(source: TableSource) -> bool:
    """Whether it can be nothing else. JSON may hold rows or episodes."""
    return isinstance(source, pandas.DataFrame) or format_suffix(Path(source)) in (*TABLE_SUFFIXES, *PARQUET_SUFFIXES)


def name_of(source: TableSource) -> str:
    return "The DataFrame" if isinstance(source, pandas.DataFrame) else str(source)


def read_frame(source: TableSource, known_names: set[str]) -> pandas.DataFrame:
    """Returns the rows that are not empty. A header is known by one of these names, in lower case."""
    if isinstance(source, pandas.DataFrame):
        frame = _numbered(source, first=0)  # as `iloc` counts
    else:
        frame = _from_file(Path(source).expanduser(), known_names)
    frame.columns = [str(name).strip() for name in frame.columns]
    frame = frame.dropna(how="all")
    if frame.empty:
        raise UserError(f"{name_of(source)} has no rows.")
    return pandas.concat({name_of(source): frame})


def with_plain_types(frame: pandas.DataFrame) -> pandas.DataFrame:
    """Returns columns that Parquet would keep as they are. Python objects may be of several types, and become text."""
    plain = frame.copy()
    for name, cells in frame.items():
        if isinstance(cells.dtype, pandas.CategoricalDtype):
            plain[name] = cells.map(label, na_action="ignore").astype("category")
        elif cells.dtype == object and not holds_lists(cells):
            plain[name] = cells.astype(TEXT)
    return plain


def holds_lists(cells: pandas.Series) -> bool:
    return any(isinstance(cell, list | tuple | np.ndarray) for cell in cells.dropna().head(1))


def _from_file(path: Path, known_names: set[str]) -> pandas.DataFrame:
    suffix = format_suffix(path)
    if suffix in PARQUET_SUFFIXES:
        return _numbered(read_parquet(path, _ROLE), first=1)
    require_not_binary(path, _ROLE, "Save it as CSV in UTF-8, or as Parquet.")
    if suffix in (*TABLE_SUFFIXES, ".txt"):
        return _from_csv(path, known_names)
    return _numbered(_from_json(path), first=1)


def _numbered(frame: pandas.DataFrame, first: int) -> pandas.DataFrame:
    named_levels = [name for name in frame.index.names if name and name not in frame.columns]
    frame = frame.reset_index(named_levels) if named_levels else frame
    return frame.set_axis(range(first, first + len(frame)))


def _from_csv(path: Path, known_names: set[str]) -> pandas.DataFrame:
    """Rows have the numbers that a spreadsheet shows."""
    lines = read_text(path, _ROLE).split("\n")
    start, delimiter = below_the_title(lines, path, lambda names: not known_names.isdisjoint(map(str.lower, names)))
    try:
        cells = pandas.read_csv(
            io.BytesIO("\n".join([""] * start + lines[start:]).encode()),
            sep=delimiter,
            skiprows=start,
            header=None,  # pandas would rename a column that stands twice
            dtype=TEXT,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pandas.errors.ParserError, pandas.errors.EmptyDataError, csv.Error) as error:
        raise UserError(f"{path} cannot be read as a table: {str(error).rpartition('error: ')[2].strip()}.") from None
    rows = cells.iloc[1:].set_axis(cells.iloc[0].fillna(""), axis="columns")
    return _numbered(rows, first=start + 2)


def _from_json(path: Path) -> pandas.DataFrame:
    records = read_records(path, _ROLE)
    frames = [pandas.DataFrame()]
    while chunk := list(itertools.islice(records, _RECORDS_AT_ONCE)):
        for place, record in chunk:
            if not isinstance(record, dict):
                raise UserError(f"{place}: a row should be an object, with a field for each column.")
        frames.append(pandas.DataFrame([record for _, record in chunk]))
    return pandas.concat(frames[1:] or frames)
