"""A logged episode, and the checked reading of a record's fields."""

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from dopamine_lm.envs.observations import LARGEST_FLOAT32
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Prompt


@dataclasses.dataclass
class LoggedEpisode:
    observations: list[Any]  # one more than the actions
    actions: list[Any]  # as the environment's `step` takes them
    rewards: list[float]
    terminated: bool  # otherwise it was truncated, and the learner bootstraps from its last observation
    valid_actions: list[list[Any]] | None = None  # for each observation
    has_rewards: bool = True
    is_completion: bool = False  # a prompt and its direct continuation, or a chat; other texts are a dialogue's turns
    place: str = ""  # its file and line, for messages
    unread_fields: Collection[str] = ()
    is_move: bool = False  # one move of a game that is logged with a record for each move
    next_record_follows: bool = False  # the next record has the state after that move

    def prompts(self) -> Iterator[Prompt]:
        """Yields each completion's prompt. In a chat, an observation holds the messages since the one before."""
        return itertools.accumulate(self.observations[:-1])


class Kind(NamedTuple):
    wording: str
    fits: Callable[[Any], bool]


ANYTHING = Kind("anything", lambda value: True)
TEXT = Kind("a string", lambda value: isinstance(value, str))
NUMBER = Kind("a finite number", lambda value: isinstance(value, int | float) and abs(value) <= LARGEST_FLOAT32)
FLAG = Kind("true or false", lambda value: isinstance(value, int | float) and value in (0, 1))
WHOLE = Kind("a whole number", lambda value: NUMBER.fits(value) and value == int(value))
ACTION = Kind(
    "a string, a whole number or a list of whole numbers",
    lambda value: isinstance(value, str) or WHOLE.fits(value) or _is_multi_discrete(value),
)


class Fields:
    """An object's fields, by name in any letter case."""

    def __init__(self, record: Any, prefix: str = "") -> None:
        if not isinstance(record, dict):
            raise UserError(f"{prefix.rstrip('.') or 'a record'} should be an object, and is {reprlib.repr(record)}")
        self._values, self._prefix = {name.lower(): value for name, value in record.items()}, prefix
        self.unread = set(self._values)
        if len(self._values) < len(record):
            raise UserError(f"the fields {reprlib.repr(list(record))} differ only in letter case")

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def __str__(self) -> str:
        return reprlib.repr(list(self._values))

    def one(self, name: str, kind: Kind) -> Any:
        if name not in self._values:
            raise UserError(f"the field {self._prefix}{name} is missing")
        self.unread.discard(name)
        return _required(self._prefix + name, self._values[name], kind)

    def each(self, name: str, kind: Kind, *lengths: int) -> list[Any]:
        """Returns a list, which must have one of the lengths if any is given."""
        items = self.one(name, Kind("a list", lambda value: type(value) is list))
        if lengths and len(items) not in lengths:
            wanted = " or ".join(map(str, lengths))
            raise UserError(f"the field {self._prefix}{name} should have {wanted} items, and has {len(items)}")
        if not all(map(kind.fits, items)):
            for index, item in enumerate(items):
                _required(f"{self._prefix}{name}[{index}]", item, kind)
        return list(items)


def _required(name: str, value: Any, kind: Kind) -> Any:
    if not kind.fits(value):
        raise UserError(f"the field {name} should be {kind.wording}, and is {reprlib.repr(value)}")
    return value


def _is_multi_discrete(value: Any) -> bool:
    rows = value if type(value) is list and all(type(row) is list for row in value) else [value]
    return bool(value) and all(type(row) is list and all(type(item) is int for item in row) for row in rows)
