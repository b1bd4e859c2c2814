"""Reads the chats of public data sets: ShareGPT's, Alpaca's, and questions with answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Message, as_reply, parse_json, read_messages

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class PublicChat(NamedTuple):
    messages: list[Message]  # with the answer, if the record has one
    fields: list[str]  # those of the record that they came from, in lower case


def public_chat(record: Mapping[str, Any]) -> PublicChat | None:
    """Returns None for a record of another format."""
    fields = {str(name).lower(): value for name, value in record.items() if value not in (None, "")}
    if "conversations" in fields:
        turns = fields["conversations"]
        messages = [_from_sharegpt(turn) for turn in turns] if isinstance(turns, list | tuple) else turns
        names = ["conversations"]
    elif "instruction" in fields:
        messages, names = _exchange(fields, ["instruction", "input", "context"], ["output", "response"])
    elif "question" in fields:
        messages, names = _exchange(fields, ["context", "question"], ["answer", "response"])
    else:
        return None
    checked = read_messages(names[0], messages)
    if "system" in fields and checked[0]["role"] != "system":
        system = read_messages("system", [{"role": "system", "content": fields["system"]}])
        return PublicChat(system + checked, [*names, "system"])
    return PublicChat(checked, names)


def _exchange(fields: Mapping[str, Any], of_user: list[str], of_assistant: list[str]) -> PublicChat:
    asked = [name for name in of_user if name in fields]
    answered = [name for name in of_assistant if name in fields][:1]
    for name in asked + answered:
        if not isinstance(fields[name], str | int | float):
            raise UserError(f"the field {name} should be a string, and is a {type(fields[name]).__name__}")
    question = {"role": "user", "content": "\n\n".join(str(fields[name]) for name in asked)}
    return PublicChat([question, *(as_reply(str(fields[name])) for name in answered)], asked + answered)


def _from_sharegpt(turn: Any) -> Any:
    fields = {str(name).lower(): value for name, value in turn.items()} if isinstance(turn, Mapping) else {}
    if not {"from", "value"} <= fields.keys():
        return turn
    speaker = str(fields.pop("from")).lower()
    value = fields.pop("value")
    if speaker != "function_call":
        return fields | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    try:
        return fields | {"role": "assistant", "tool_calls": parse_json(value) if isinstance(value, str) else value}
    except ValueError as error:
        raise UserError(f"a function_call is not JSON: {error}") from None
