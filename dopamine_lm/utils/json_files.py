"""Streams the records of a JSON Lines file or of one JSON array, holding only a few in memory at a time.

The scanner is hand-written because ijson would not open stored data sets whole: it turns a lone surrogate, which
`collect` can write, into '?', and it refuses NaN and integers over 64 bits. It also reports no line numbers.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.utils.text_files import READ_ERRORS, opener, require_no_nul, unreadable

LONGEST_RECORD = 2**29  # characters
_CHUNK = 2**20
_LONGEST_LITERAL = 16  # an error this near the buffer's end may be just a literal or an escape cut in two
_BLANK = re.compile(r"\s*")


def read_records(
    path: Path, role: str, opens_a_record: Callable[[Any], bool] = lambda item: False
) -> Iterator[tuple[str, Any]]:
    """Yields each record with its file and line, for messages. A file whose name ends in .gz is decompressed.

    Args:
        opens_a_record: given the first item of a top-level list, says whether the list is one record, not an array.
    """
    try:
        with opener(path)(path, "rt", encoding="utf-8-sig") as file:
            require_no_nul(file.read(2), path, role)
            file.seek(0)
            scanner = _Scanner(file, path)
            is_array = scanner.takes("[") and (scanner.takes("]") or not opens_a_record(scanner.value()))
            file.seek(0)
            scanner = _Scanner(file, path)
            while scanner.peek():
                yield from _items(scanner) if is_array else [(scanner.place, scanner.value())]
    except UnicodeDecodeError:
        raise UserError(f"The {role} {path} is not UTF-8. Save it so, or if it is gzip, end its name in .gz.") from None
    except READ_ERRORS as error:
        raise unreadable(path, role, error) from None


def _items(scanner: "_Scanner") -> Iterator[tuple[str, Any]]:
    scanner.require("[")
    number = 0
    while not scanner.takes("]"):
        if number:
            scanner.require(",")
        number += 1
        scanner.peek()
        yield f"{scanner.place}, item {number}", scanner.value()


class _Scanner:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path, self._decoder = file, path, json.JSONDecoder()
        self._buffer, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or '' at the end of the file."""
        while True:
            self._move_to(_BLANK.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position == len(self._buffer):
                self._buffer, self._position = self._file.read(_CHUNK), 0
                if self._buffer:
                    continue
            return self._buffer[self._position : self._position + 1]

    def takes(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def require(self, mark: str) -> None:
        if not self.takes(mark):
            found = repr(self.peek()) if self.peek() else "the file's end"
            raise UserError(f"{self.place}, is not JSON: the array needs {mark!r} here, and has {found}.")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._buffer) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                if not (may_go_on and self._read_rest_of_value()):
                    found_at = f" (noticed on line {line})" if line > self._line else ""
                    raise UserError(f"{self.place}, is not JSON: {error.msg.removesuffix(' at')}{found_at}.") from None
            except RecursionError:
                raise UserError(f"{self.place}, cannot be read as JSON: its brackets nest hundreds deep.") from None
            except ValueError as error:  # an integer of thousands of digits
                raise UserError(f"{self.place}, cannot be read as JSON: {error}.") from None
            else:
                if end - self._position > LONGEST_RECORD:
                    raise self._too_long()
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _too_long(self) -> UserError:
        return UserError(f"{self.place}: a record is longer than the limit of {LONGEST_RECORD:,} characters.")

    def _read_rest_of_value(self) -> bool:
        """Buffers the value up to its closing bracket, so that an overlong record is refused before it is parsed."""
        pieces, brackets = [self._buffer[self._position :]], _Brackets()
        length = len(pieces[0])
        while not brackets.close_in(pieces[-1]):
            if length >= LONGEST_RECORD:
                raise self._too_long()
            if not (more := self._file.read(min(_CHUNK, LONGEST_RECORD - length))):
                break
            pieces.append(more)
            length += len(more)
        self._buffer, self._position = "".join(pieces), 0
        return len(pieces) > 1


class _Brackets:
    """Tracks the bracket depth of a JSON value that is read in pieces."""

    _UNMARKED = bytes(set(range(256)) - set(b'"[]{}'))
    _STEPS = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)

    def __init__(self) -> None:
        self._depth, self._in_string, self._backslash = 0, False, b""

    def close_in(self, text: str) -> bool:
        unpaired = (self._backslash + text.encode()).replace(b"\\\\", b"")
        self._backslash = b"\\" * unpaired.endswith(b"\\")
        marks = np.frombuffer(unpaired.replace(b'\\"', b"").translate(None, self._UNMARKED), np.uint8)
        if not len(marks):
            return False
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        depths = self._depth + np.cumsum(self._STEPS[marks] * ~in_string, dtype=np.int32)
        self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        return bool(((depths <= 0) & ~in_string).any())
