"""Tokenizes chat messages through a model's own template."""

import contextlib
import datetime
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Message

_BREAK = "\ufdd0"  # a Unicode noncharacter, which hides a special token's spelling while the template is rendered
# Some templates write today's date, and a run that continues tomorrow must read the same tokens.
_DATE = datetime.datetime(2024, 7, 26)


def chat_tokens(
    name: str, tokenizer: Any, special: Sequence[str], messages: list[Message], to_reply: bool
) -> list[int]:
    """Only the template writes special tokens. A message that spells one is tokenized as text.

    Args:
        tokenizer: transformers' own, which renders the template in Jinja's sandbox.
        to_reply: whether to open the assistant's next message.
    """
    if not tokenizer.chat_template:
        raise UserError(f"{name} has no chat template. Give it plain strings, or use a model that was tuned for chat.")
    longest_first = sorted(special, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "$^"
    spelling = re.compile(f"({alternatives})")
    hidden = _hidden(messages, spelling)
    try:
        text = tokenizer.apply_chat_template(
            hidden, tokenize=False, add_generation_prompt=to_reply, strftime_now=_DATE.strftime
        )
    except Exception as error:  # a template is code, and can raise anything
        raise UserError(f"The chat template of {name} refused {str(messages)[:200]}: {error}") from None
    text = text.encode(errors="replace").decode()
    options = {"add_special_tokens": False, "verbose": False}
    if hidden == messages:
        return list(tokenizer(text, split_special_tokens=False, **options)["input_ids"])
    pieces = [piece.replace(_BREAK, "") for piece in spelling.split(text)]
    tokens = list(tokenizer(pieces[0], split_special_tokens=True, **options)["input_ids"])
    with _within_a_text(tokenizer):
        for index, piece in enumerate(pieces[1:]):
            is_text = index % 2 == 1  # special tokens and texts come in turn
            tokens += tokenizer(piece, split_special_tokens=is_text, **options)["input_ids"]
    return tokens


@contextlib.contextmanager
def _within_a_text(tokenizer: Any) -> Iterator[None]:
    """Keeps a tokenizer that puts a space before a text's first word from putting one before each piece."""
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    if getattr(splitter, "prepend_scheme", None) != "first":
        yield
        return
    splitter.prepend_scheme = "never"
    try:
        yield
    finally:
        splitter.prepend_scheme = "first"


def _hidden(value: Any, spelling: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_hidden(key, spelling): _hidden(item, spelling) for key, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, spelling) for item in value]
    if isinstance(value, str):
        return spelling.sub(lambda match: _BREAK.join(match[0]), value)
    return value
