"""Reads prompts and their extra columns, from a list or from a text, JSON Lines, CSV or Parquet file."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dopamine_lm.config.statements import SHIPPED
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.chats import as_text, is_message, read_prompt
from dopamine_lm.utils.json_files import read_records
from dopamine_lm.utils.tables import TABLE_SUFFIXES, read_table
from dopamine_lm.utils.text_files import format_suffix, read_text, require_not_binary, unreadable

Row = dict[str, Any]  # a "prompt" and any extra columns
Placed = Iterator[tuple[str, Any]]  # records, each with its location for messages

_ROLE = "prompt file"
_WHAT_WE_READ = "Prompts are read from .txt, .jsonl, .json, .csv and .tsv files, gzipped or not, and from .parquet."


def read_prompts(source: Any, column: str) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        records = _from_file(Path(source).expanduser(), column)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping) and not hasattr(source, "columns"):
        name = "The list"
        records = ((f"Prompt {index}", record) for index, record in enumerate(source))
    else:
        raise UserError(
            f"Prompts are a file's path, or a list of strings, chats or dicts, not a {type(source).__name__}. "
            "A DataFrame becomes one with to_dict('records')."
        )
    rows = []
    blank = []
    # An empty string in a list or in JSON may be deliberate, but an empty cell is usually a spreadsheet's leftover.
    skips_blank = format_suffix(Path(name)) in TABLE_SUFFIXES
    for place, record in records:
        row = _row(place, record, column)
        if not as_text(row["prompt"]).strip():
            blank.append(place)
            if skips_blank:
                continue
        rows.append(row)
    if blank and isinstance(source, str | os.PathLike):
        fate = "skipped" if skips_blank else "kept"
        warn(f"{blank[0]}: the prompt is blank. Such prompts ({len(blank)} in all) are {fate}.")
    if not rows:
        raise UserError(f"{name} holds no prompts.")
    return rows


def _from_file(path: Path, column: str) -> Placed:
    if not path.exists() and (SHIPPED / path).is_file():
        path = SHIPPED / path
    # pandas's manual names a file that is compressed inside 'df.parquet.gzip'.
    if path.name.lower().endswith((".parquet", ".pq", ".parquet.gz", ".parquet.gzip")):
        return _from_parquet(path)
    require_not_binary(path, _ROLE, _WHAT_WE_READ)
    if format_suffix(path) in TABLE_SUFFIXES:
        return _from_table(path, column)
    if format_suffix(path) in (".jsonl", ".json", ".ndjson"):
        return read_records(path, _ROLE, is_message)
    return ((str(path), line.strip()) for line in read_text(path, _ROLE).split("\n") if line.strip())


def _from_parquet(path: Path) -> Placed:
    import pandas
    import pyarrow

    try:
        # With Arrow's types, a chat is a list of dicts, and whole numbers stay whole beside a missing one.
        frame = pandas.read_parquet(path.absolute(), dtype_backend="pyarrow")
    except (OSError, pyarrow.ArrowException) as error:
        raise unreadable(path, _ROLE, error) from None
    if any(frame.index.names):
        frame = frame.reset_index()
    for number, record in enumerate(frame.to_dict("records"), start=1):
        yield f"{path}, row {number}", {name: _without_absent_fields(value) for name, value in record.items()}


def _without_absent_fields(value: Any) -> Any:
    """Parquet gives each message the fields of all the others, as None. A chat template would take them as present."""
    if isinstance(value, list):
        return [_without_absent_fields(item) for item in value]
    if is_message(value):
        return {name: field for name, field in value.items() if field is not None or name == "content"}
    return value


def _from_table(path: Path, column: str) -> Placed:
    (place, header), *rows = read_table(path, _ROLE, lambda names: column.lower() in map(str.lower, names))
    _prompt_key(f"{place} (the header)", header, column)
    for place, cells in rows:
        yield place, {name: cell for name, cell in zip(header, cells, strict=True) if name}


def _row(place: str, record: Any, column: str) -> Row:
    if isinstance(record, str):
        return {"prompt": str(record)}
    if isinstance(record, list | tuple):
        return {"prompt": read_prompt(f"{place}: the chat", record)}
    if not isinstance(record, Mapping):
        raise UserError(f"{place} should be a string or an object with {column!r}, and is {reprlib.repr(record)}.")
    names = {str(name).lower() for name in record}
    if column.lower() not in names and is_message(record):
        raise UserError(f"{place} is one message. A chat prompt is a list of them.")
    is_chat = column == "prompt" and names & {"prompt", "messages"} == {"messages"}
    key = _prompt_key(place, list(record), "messages" if is_chat else column)
    prompt = read_prompt(f"{place}: {key!r}", record[key])
    columns = {str(name): value for name, value in record.items() if name != key}
    return columns | {"prompt": prompt}


def _prompt_key(place: str, names: list[Any], column: str) -> Any:
    matches = [column] if column in names else [name for name in names if str(name).lower() == column.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{place} needs one column {column!r}, and has {reprlib.repr(names)}. "
            "Generation.prompt_column names another."
        )
    return matches[0]
