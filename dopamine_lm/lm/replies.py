"""Reads reasoning and tool calls out of the text that a model wrote."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dopamine_lm.lm.chats import Call, Message, as_reply, calls_of, new_call, parse_json, reasoning_of

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<tool_call>"
_END_TOOL_CALL = "</tool_call>"

_TAGGED = re.compile(f"{TOOL_CALL}(.*?)(?:{_END_TOOL_CALL}|$)", re.DOTALL)  # Qwen's, and ours
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?\s*(\{(?=.*"name"\s*:)(?=.*"parameters"\s*:).*)', re.DOTALL)  # Llama 3's
_BETWEEN_BARE = re.compile(r'(?<=\})\s*;\s*(?=\{\s*"(?:name|type)")')


class ReadReply(NamedTuple):
    message: Message
    said: str  # the text without its reasoning
    fault: str | None = None  # why a call cannot be read. The message then has it as text.


def split_reasoning(text: str, is_open: bool) -> tuple[str, str]:
    """Returns the reasoning and the rest. With `is_open`, the prompt has begun the reasoning."""
    is_begun = text.lstrip().startswith(THINK)
    if not (is_open or is_begun):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return reasoning.strip("\n"), rest.lstrip("\n")


def with_calls(said: str) -> ReadReply:
    """Reads Qwen's tagged calls, or Llama 3's bare ones."""
    if TOOL_CALL in said:
        written = _TAGGED.findall(said)
        content = _TAGGED.sub("", said).strip()
    elif bare := _BARE.fullmatch(said):
        written = _BETWEEN_BARE.split(bare[1])
        content = ""
    else:
        return ReadReply(as_reply(said), said)
    try:
        calls = [_call(parse_json(each)) for each in written]
    except ValueError as error:
        return ReadReply(as_reply(said), said, f"The call cannot be read: {error}.")
    return ReadReply(as_reply(content) | {"tool_calls": calls}, said)


def written_calls(calls: Sequence[Call], are_tagged: bool) -> str:
    """Returns text that `with_calls` reads as these calls."""
    functions = [call["function"] for call in calls]
    if are_tagged:
        return "".join(f"{TOOL_CALL}{json.dumps(each, ensure_ascii=False)}{_END_TOOL_CALL}" for each in functions)
    bare = [{"name": each["name"], "parameters": each["arguments"]} for each in functions]
    return "; ".join(json.dumps(each, ensure_ascii=False) for each in bare)


def as_line(reply: Message) -> str:
    """Returns all of a reply as a plain transcript has it."""
    reasoning = reasoning_of(reply)
    text = f"{THINK}{reasoning}{END_THINK}" if reasoning else ""
    text += reply["content"].strip() + written_calls(calls_of(reply), are_tagged=True)
    return text.replace("\n", " ")


def _call(parsed: Any) -> Call:
    if not (isinstance(parsed, dict) and isinstance(parsed.get("name"), str)):
        raise ValueError('it should be a JSON object with a "name"')
    arguments = parsed.get("arguments", parsed.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments should be a JSON object")
    json.dumps(arguments, allow_nan=False)  # 1e999 has been read as infinity, which no template can write back
    return new_call(parsed["name"], arguments)
