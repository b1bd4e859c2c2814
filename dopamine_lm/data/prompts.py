"""Reads prompts and their extra columns, from a list or from a text, JSON Lines or CSV file."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dopamine_lm.config.statements import SHIPPED
from dopamine_lm.data.chats import as_text, is_message, read_prompt
from dopamine_lm.data.json_files import read_records
from dopamine_lm.errors import UserError, warn
from dopamine_lm.utils.tables import read_table
from dopamine_lm.utils.text_files import read_text

Row = dict[str, Any]  # a "prompt" and any extra columns
Placed = Iterator[tuple[str, Any]]  # records, each with its location for messages

_TABLES = (".csv", ".tsv")


def read_prompts(source: Any, column: str) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        name, records = os.fspath(source), _from_file(Path(source).expanduser(), column)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping) and not hasattr(source, "columns"):
        name, records = "The list", ((f"Prompt {index}", record) for index, record in enumerate(source))
    else:
        raise UserError(
            f"Prompts are a file's path, or a list of strings, chats or dicts, not a {type(source).__name__}. "
            "A DataFrame becomes one with to_dict('records')."
        )
    rows, blank = [], []
    # An empty string in a list or in JSON may be deliberate, but an empty cell is usually a spreadsheet's leftover.
    skips_blank = name.lower().endswith(_TABLES)
    for place, record in records:
        row = _row(place, record, column)
        blank += [] if as_text(row["prompt"]).strip() else [place]
        rows += [row] if as_text(row["prompt"]).strip() or not skips_blank else []
    if blank and isinstance(source, str | os.PathLike):
        fate = "skipped" if skips_blank else "kept"
        warn(f"{blank[0]}: the prompt is blank. Such prompts ({len(blank)} in all) are {fate}.")
    if not rows:
        raise UserError(f"{name} holds no prompts.")
    return rows


def _from_file(path: Path, column: str) -> Placed:
    path = SHIPPED / path if not path.exists() and (SHIPPED / path).is_file() else path
    name = str(path)
    if path.suffix.lower() in _TABLES:
        return _from_table(path, column)
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson")):
        return read_records(path, "prompt file", is_message)
    return ((name, line.strip()) for line in read_text(path, "prompt file").split("\n") if line.strip())


def _from_table(path: Path, column: str) -> Placed:
    (place, header), *rows = read_table(path, "prompt file")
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
    return {**{str(name): value for name, value in record.items() if name != key}, "prompt": prompt}


def _prompt_key(place: str, names: list[Any], column: str) -> Any:
    matches = [column] if column in names else [name for name in names if str(name).lower() == column.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{place} needs one column {column!r}, and has {reprlib.repr(names)}. "
            "Generation.prompt_column names another."
        )
    return matches[0]
