"""A logged episode, and the checked reading of a record's fields."""

import dataclasses
import functools
import itertools
import reprlib
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from dopamine_lm.envs.observations import LARGEST_FLOAT32
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Conversation, Message, Prompt, as_reply, is_message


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
    # A chat up to its first reply. Each later observation holds a reply, and the messages that followed it.
    chat: Conversation | None = None
    is_rejected: bool = False  # its record has `"label": false`
    unlearned_reward: float | None = None  # of one more action, of which the logs do not say where it led

    @property
    def logged_rewards(self) -> list[float]:
        """All that make its return."""
        return self.rewards if self.unlearned_reward is None else [*self.rewards, self.unlearned_reward]

    @property
    def is_of_text(self) -> bool:
        """Whether a language model can read it."""
        has_texts = all(isinstance(action, str) for action in self.actions)
        return has_texts and (self.is_completion or all(map(_is_text_or_chat, self.observations)))

    def prompts(self) -> Iterator[Prompt]:
        """Yields each completion's prompt."""
        if self.chat is None:
            return iter(self.observations[:-1])
        return itertools.accumulate(self.observations[1:-1], Conversation.followed_by, initial=self.chat)

    def replies(self) -> list[Message]:
        if self.chat is None:
            return list(map(as_reply, self.actions))
        return [messages[0] for messages in self.observations[1:]]

    def as_learned(self) -> "LoggedEpisode | None":
        """Makes context of the replies whose `weight` is 0. Returns None if that leaves nothing to learn."""
        if self.is_rejected or not self.actions:
            return None
        if self.chat is None:
            return self
        chat = self.chat
        later: list[list[Message]] = []
        rewards: list[float] = []
        for messages, reward in zip(self.observations[1:], self.rewards, strict=True):
            if messages[0].get("weight") != 0:
                later.append(messages)
                rewards.append(reward)
            elif later:
                later[-1] = later[-1] + messages
                rewards[-1] += reward
            else:
                chat = chat.followed_by(messages)
        if not later:
            return None
        actions = [messages[0]["content"] for messages in later]
        observations = [chat.messages, *later]
        return dataclasses.replace(self, observations=observations, actions=actions, rewards=rewards, chat=chat)


def _is_text_or_chat(observation: Any) -> bool:
    if isinstance(observation, list):
        return any(map(is_message, observation))
    return isinstance(observation, str) or (isinstance(observation, dict) and "messages" in observation)


class Kind:
    """A type that pydantic checks strictly, and the words for it in a message."""

    def __init__(self, wording: str, annotation: Any) -> None:
        self.wording = wording
        self._annotation = annotation

    @functools.cached_property
    def check(self) -> Callable[[Any], Any]:
        return _validator(self._annotation)

    @functools.cached_property
    def check_list(self) -> Callable[[Any], Any]:
        return _validator(list_of(self._annotation))


def _validator(annotation: Any) -> Callable[[Any], Any]:
    adapter = pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(strict=True))
    return adapter.validator.validate_python


def list_of(item: Any) -> Any:
    return Annotated[list[item], Field(fail_fast=True)]


def satisfying(test: Callable[[Any], bool]) -> pydantic.AfterValidator:
    def checked(value: Any) -> Any:
        if not test(value):
            raise ValueError  # `Fields` words the message
        return value

    return pydantic.AfterValidator(checked)


_Real = Annotated[float, Field(ge=-LARGEST_FLOAT32, le=LARGEST_FLOAT32, allow_inf_nan=False)]
_Integer = Annotated[int, Field(ge=-int(LARGEST_FLOAT32), le=int(LARGEST_FLOAT32))]
_WholeReal = Annotated[_Real, satisfying(float.is_integer)]
_MultiDiscrete = Annotated[list[int], Field(min_length=1)] | Annotated[list[list[int]], Field(min_length=1)]
FIRST_THAT_FITS = Field(union_mode="left_to_right")

Number = Annotated[_Real | bool, FIRST_THAT_FITS]
Flag = bool | Literal[0, 1]  # which 0.0 and 1.0 equal

ANYTHING = Kind("anything", Any)
TEXT = Kind("a string", str)
NUMBER = Kind("a finite number", Number)
FLAG = Kind("true or false", Flag)
ACTION = Kind(
    "a string, a whole number or a list of whole numbers",
    Annotated[_Integer | str | bool | _WholeReal | _MultiDiscrete, FIRST_THAT_FITS],
)


class Fields:
    """An object's fields, by name in any letter case.

    Values are returned as the file has them, not as pydantic converts them: a stored run's digest tells 1 from 1.0.
    """

    def __init__(self, record: Any, prefix: str = "") -> None:
        if not isinstance(record, dict):
            raise UserError(f"{prefix.rstrip('.') or 'a record'} should be an object, and is {reprlib.repr(record)}")
        self._values = {name.lower(): value for name, value in record.items()}
        self._prefix = prefix
        self.unread = set(self._values)
        if len(self._values) < len(record):
            raise UserError(f"the fields {reprlib.repr(list(record))} differ only in letter case")

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def __str__(self) -> str:
        return reprlib.repr(list(self._values))

    def whole(self) -> dict[str, Any]:
        """Returns them all, without counting any as read."""
        return dict(self._values)

    def one(self, name: str, kind: Kind) -> Any:
        value = self._take(name)
        try:
            kind.check(value)
        except pydantic.ValidationError:
            raise self._unfit(name, kind.wording, value) from None
        return value

    def each(self, name: str, kind: Kind, *lengths: int) -> list[Any]:
        """Returns a list, which must have one of the lengths if any is given."""
        items = self._take(name)
        try:
            kind.check_list(items)
        except pydantic.ValidationError as error:
            location = error.errors()[0]["loc"]
            if not location:
                raise self._unfit(name, "a list", items) from None
            index = location[0]
            raise self._unfit(f"{name}[{index}]", kind.wording, items[index]) from None
        if lengths and len(items) not in lengths:
            wanted = " or ".join(map(str, lengths))
            raise UserError(f"the field {self._prefix}{name} should have {wanted} items, and has {len(items)}")
        return list(items)

    def _take(self, name: str) -> Any:
        if name not in self._values:
            raise UserError(f"the field {self._prefix}{name} is missing")
        self.unread.discard(name)
        return self._values[name]

    def _unfit(self, name: str, wording: str, value: Any) -> UserError:
        return UserError(f"the field {self._prefix}{name} should be {wording}, and is {reprlib.repr(value)}")
