"""Reads the records of a JSON Lines file, a line at a time, or of a JSON array, an item at a time."""

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from dopamine_lm.errors import UserError
from dopamine_lm.utils.machine_memory import require_memory
from dopamine_lm.utils.text_files import READ_ERRORS, opener, require_no_nul, unreadable

LONGEST_RECORD = 2**29  # characters in a line of JSON Lines
_CHUNK = 2**20
_BLANK = re.compile(r"\s*")
_DECODER = json.JSONDecoder()

Records = Iterator[tuple[str, Any]]  # each with its file and line, for messages
OpensRecord = Callable[[Any], bool]


def read_records(path: Path, role: str, opens_a_record: OpensRecord = lambda item: False) -> Records:
    """A file whose name ends in .gz is decompressed. The text of a file that is not JSON Lines is held in memory.

    Args:
        opens_a_record: given the first item of a top-level list, says whether the list is one record, not an array.
    """
    try:
        with opener(path)(path, "rt", encoding="utf-8-sig") as file:
            require_no_nul(file.read(2), path, role)
            file.seek(0)
            is_json_lines = _is_json_lines(file, opens_a_record)
            file.seek(0)
            if is_json_lines:
                yield from _line_by_line(file, path)
            else:
                yield from _whole_file(file, path, opens_a_record)
    except UnicodeDecodeError:
        raise UserError(f"The {role} {path} is not UTF-8. Save it so, or if it is gzip, end its name in .gz.") from None
    except READ_ERRORS as error:
        raise unreadable(path, role, error) from None


def _is_json_lines(file: IO[str], opens_a_record: OpensRecord) -> bool:
    """Judges by the first line. One that is damaged counts too, so that it is reported before the rest is read."""
    lines = iter(lambda: file.readline(LONGEST_RECORD), "")
    line = next(filter(str.strip, lines), "")
    first = line.strip()
    if _is_array(first, opens_a_record):
        return False
    try:
        _DECODER.raw_decode(first)
    except json.JSONDecodeError as error:
        goes_on_below = error.pos >= len(first) and line.endswith("\n")
        return not goes_on_below
    except (ValueError, RecursionError):
        pass
    return True


def _is_array(text: str, opens_a_record: OpensRecord) -> bool:
    opening = re.match(r"\s*\[\s*", text)
    if not opening:
        return False
    try:
        first_item, _ = _DECODER.raw_decode(text, opening.end())
    except (ValueError, RecursionError):  # it is empty, or reading its items will name the fault
        return True
    return not opens_a_record(first_item)


def _line_by_line(file: IO[str], path: Path) -> Records:
    lines = iter(lambda: file.readline(LONGEST_RECORD + 1), "")
    for number, line in enumerate(lines, start=1):
        text = line.removesuffix("\n")
        if len(text) > LONGEST_RECORD:
            raise UserError(
                f"{path}, line {number}: a record is longer than the limit of {LONGEST_RECORD:,} characters."
            )
        yield from _Text(text, path, number).values()


def _whole_file(file: IO[str], path: Path, opens_a_record: OpensRecord) -> Records:
    content = ""
    for chunk in iter(lambda: file.read(_CHUNK), ""):  # in pieces, because a gzipped file does not tell its size
        content += chunk
        require_memory(2 * sys.getsizeof(content), f"Reading {path} needs over", "Save it as JSON Lines.")
    text = _Text(content, path, line=1)
    return text.items() if _is_array(content, opens_a_record) else text.values()


class _Text:
    """Hands `json` one record at a time. `json.loads` would build them all at once, and not say where each begins."""

    def __init__(self, text: str, path: Path, line: int) -> None:
        self._text = text
        self._path = path
        self._line = line
        self._position = 0
        self._move_to(0)

    def values(self) -> Records:
        while self._position < len(self._text):
            yield self._place(), self._value()

    def items(self) -> Records:
        """Reads one array, or several that were joined into one file."""
        while self._position < len(self._text):
            self._skip("[")
            for number in itertools.count(1):
                if self._text.startswith("]", self._position):
                    break
                if number > 1:
                    self._skip(",")
                yield f"{self._place()}, item {number}", self._value()
            self._skip("]")

    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            line = self._line + self._text.count("\n", self._position, error.pos)
            found_at = f"noticed on line {line}" if line > self._line else f"column {error.colno}"
            raise UserError(f"{self._place()}, is not JSON: {error.msg.removesuffix(' at')} ({found_at}).") from None
        except RecursionError:
            raise UserError(f"{self._place()}, cannot be read as JSON: its brackets nest hundreds deep.") from None
        except ValueError as error:  # an integer of thousands of digits
            raise UserError(f"{self._place()}, cannot be read as JSON: {error}.") from None
        self._move_to(end)
        return value

    def _skip(self, mark: str) -> None:
        found = self._text[self._position : self._position + 1]
        if found != mark:
            shown = repr(found) if found else "the file's end"
            raise UserError(f"{self._place()}, is not JSON: the array needs {mark!r} here, and has {shown}.")
        self._move_to(self._position + 1)

    def _move_to(self, position: int) -> None:
        """Moves on to the first character from there that is not blank."""
        blank = _BLANK.match(self._text, position)
        assert blank is not None
        self._line += self._text.count("\n", self._position, blank.end())
        self._position = blank.end()
