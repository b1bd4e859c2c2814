"""Reads prompts and their extra columns, from a list or from a text, JSON Lines, CSV or Parquet file."""

import ast
import contextlib
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dopamine_lm.config.statements import SHIPPED
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.chat_formats import public_chat
from dopamine_lm.lm.chats import Conversation, Message, Prompt, as_text, is_message, parse_json, read_prompt
from dopamine_lm.utils.json_files import read_records
from dopamine_lm.utils.tables import TABLE_SUFFIXES, read_parquet, read_table
from dopamine_lm.utils.text_files import JSON_SUFFIXES, format_suffix, read_text, require_not_binary

Row = dict[str, Any]  # a "prompt" and any extra columns
Placed = Iterator[tuple[str, Any]]  # records, each with its location for messages

_ROLE = "prompt file"
_OTHER_COLUMNS = ("messages", "conversations", "instruction", "question")  # from which a prompt is made
_OPENS_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_WHAT_WE_READ = "Prompts are read from .txt, .jsonl, .json, .csv and .tsv files, gzipped or not, and from .parquet."


def read_prompts(source: Any, column: str, is_optional: bool = False) -> list[Row]:
    """With `is_optional`, a row that has no prompt gets an empty one."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        records = _from_file(Path(source).expanduser(), column, is_optional)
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
        row = _row(place, record, column, is_optional)
        if not (is_optional or as_text(row["prompt"]).strip()):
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


def _from_file(path: Path, column: str, is_optional: bool) -> Placed:
    if not path.exists() and (SHIPPED / path).is_file():
        path = SHIPPED / path
    # pandas's manual names a file that is compressed inside 'df.parquet.gzip'.
    if path.name.lower().endswith((".parquet", ".pq", ".parquet.gz", ".parquet.gzip")):
        return _from_parquet(path)
    require_not_binary(path, _ROLE, _WHAT_WE_READ)
    if format_suffix(path) in TABLE_SUFFIXES:
        return _from_table(path, column, is_optional)
    if format_suffix(path) in JSON_SUFFIXES:
        return read_records(path, _ROLE, is_message)
    return _from_text(path, column)


def _from_text(path: Path, column: str) -> Placed:
    """A line is a prompt, unless the file is JSON Lines or a table under another name."""
    lines = [line.strip() for line in read_text(path, _ROLE).split("\n") if line.strip()]
    if lines and _is_record(lines[0], column):
        return read_records(path, _ROLE, is_message)
    if lines and _names_prompts(lines[0].split("\t"), column):
        return _from_table(path, column, is_optional=False, delimiter="\t")
    has_commas = bool(lines) and _names_prompts(re.split("[,;]", lines[0]), column)
    if has_commas or (len(lines) > 1 and all("\t" in line for line in lines[1:])):
        raise UserError(
            f"{path} looks like a table, and each line of a text file is one prompt. Name it .csv or .tsv, with a "
            f"header that has {column!r}. If those lines are the prompts, pass them as a list, or as JSON Lines."
        )
    return ((str(path), line) for line in lines)


def _is_record(line: str, column: str) -> bool:
    try:
        value = parse_json(line)
    except ValueError:
        return False
    return _names_prompts(list(value), column) if isinstance(value, dict) else _is_chat(value)


def _names_prompts(names: list[str], column: str) -> bool:
    known = {column.lower(), *(_OTHER_COLUMNS if column == "prompt" else ())}
    return any(name.strip(' "').lower() in known for name in names)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _from_parquet(path: Path) -> Placed:
    # With Arrow's types, a chat is a list of dicts, and whole numbers stay whole beside a missing one.
    frame = read_parquet(path, _ROLE, dtype_backend="pyarrow")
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


def _from_table(path: Path, column: str, is_optional: bool, delimiter: str | None = None) -> Placed:
    def is_header(names: list[str]) -> bool:
        return _names_prompts(names, column)

    (place, header), *rows = read_table(path, _ROLE, is_header, delimiter)
    if not (is_optional or is_header(header)):
        _prompt_key(f"{place} (the header)", header, column)
    for place, cells in rows:
        named = {name: cell for name, cell in zip(header, cells, strict=True) if name}
        yield place, {name: _from_cell(place, cell) if is_header([name]) else cell for name, cell in named.items()}


def _from_cell(place: str, cell: str) -> Any:
    """A chat in a cell is JSON, or Python's literal as pandas writes it."""
    if not _OPENS_CHAT.match(cell):
        return cell
    for parse in (parse_json, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(cell)
    raise UserError(f"{place}: the cell begins as a chat, and is not JSON: {reprlib.repr(cell)}.")


def _row(place: str, record: Any, column: str, is_optional: bool) -> Row:
    if isinstance(record, str):
        return {"prompt": str(record)}
    if isinstance(record, list | tuple):
        return {"prompt": _unanswered(f"{place}: the chat", record, {})}
    if not isinstance(record, Mapping):
        raise UserError(f"{place} should be a string or an object with {column!r}, and is {reprlib.repr(record)}.")
    names = {str(name).lower() for name in record}
    if column.lower() not in names and is_message(record):
        raise UserError(f"{place} is one message. A chat prompt is a list of them.")
    columns = {str(name): value for name, value in record.items()}
    is_chat = column == "prompt" and names & {"prompt", "messages"} == {"messages"}
    if column == "prompt" and not names & {"prompt", "messages"}:
        if is_optional:
            return columns | {"prompt": ""}
        with located(place):
            if public := public_chat(record):
                return _from_public(public.messages, columns)
    key = _prompt_key(place, list(record), "messages" if is_chat else column)
    del columns[str(key)]
    read = _unanswered if is_chat else read_prompt
    return columns | {"prompt": read(f"{place}: {key!r}", record[key], record)}


def _unanswered(name: str, given: Any, record: Mapping[str, Any]) -> Prompt:
    """Only under the name `prompt` is a last reply surely a prefill. Elsewhere it is more often the answer."""
    prompt = read_prompt(name, given, record)
    if isinstance(prompt, Conversation) and prompt.is_prefilled:
        raise UserError(
            f"{name} ends with the assistant's message. Remove it, so that the model can write it. If the model is to "
            "go on from it, give the chat as a record's 'prompt'."
        )
    return prompt


def _from_public(messages: list[Message], columns: Row) -> Row:
    """The answer stays a column, for the reward function."""
    if messages[-1]["role"] == "assistant":
        *messages, answer = messages
        columns = {"answer": answer["content"]} | columns
    return columns | {"prompt": read_prompt("the chat", messages, columns)}


def _prompt_key(place: str, names: list[Any], column: str) -> Any:
    matches = [column] if column in names else [name for name in names if str(name).lower() == column.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{place} needs one column {column!r}, and has {reprlib.repr(names)}. "
            "Generation.prompt_column names another."
        )
    return matches[0]
