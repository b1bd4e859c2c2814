"""Streams the records of a JSON Lines file, or of one JSON array, in the memory of a few of them."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from dopamine_lm.errors import UserError

LONGEST_RECORD = 2**29  # characters
_CHUNK = 2**20
_LONGEST_LITERAL = 16  # an error this near the buffer's end may be a word or an escape that is cut in two
_BLANK = re.compile(r"\s*")


def read_records(
    path: Path, role: str, opens_a_record: Callable[[Any], bool] = lambda item: False
) -> Iterator[tuple[str, Any]]:
    """Yields each record with where it stands. A name that ends in .gz is unpacked.

    Args:
        opens_a_record: whether a list that begins with this item is itself a record, and not the file's array.
    """
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            scanner = _Scanner(file, path)
            is_array = scanner.takes("[") and (scanner.takes("]") or not opens_a_record(scanner.value()))
            file.seek(0)
            scanner = _Scanner(file, path)
            while scanner.peek():
                yield from _items(scanner) if is_array else [(scanner.place, scanner.value())]
    except UnicodeDecodeError:
        raise UserError(f"The {role} {path} is not UTF-8. Save it so, or if it is gzip, end its name in .gz.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"The {role} {path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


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
        """Passes blank space. Returns the next character, or nothing at the file's end."""
        while True:
            self._move_to(_BLANK.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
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
                if not (may_go_on and self._read_more()):
                    found_at = f" (noticed on line {line})" if line > self._line else ""
                    raise UserError(f"{self.place}, is not JSON: {error.msg.removesuffix(' at')}{found_at}.") from None
            except (RecursionError, ValueError) as error:  # the second is an integer of thousands of digits
                raise UserError(f"{self.place}, cannot be read as JSON: {error}.") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is left, so that a long record is parsed a few times only."""
        left = len(self._buffer) - self._position
        if left >= LONGEST_RECORD:
            raise UserError(f"{self.place}: a record is longer than the limit of {LONGEST_RECORD:,} characters.")
        more = self._file.read(min(max(left, _CHUNK), LONGEST_RECORD - left))
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
