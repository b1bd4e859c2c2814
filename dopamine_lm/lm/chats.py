"""The one type of chat, which prompts, logs, dialogues and the server all read into."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pydantic_core

from dopamine_lm.errors import UserError

Message = dict[str, Any]  # a "role", a "content", and whatever else a chat template may read
Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}
Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": {...}}}

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclasses.dataclass(frozen=True)
class Conversation:
    """All that a chat template is given."""

    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = dataclasses.field(default_factory=list)
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_prefilled: bool = False  # whether the last message is the beginning of the reply

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(map(has_calls, self.messages))

    def with_messages(self, messages: Sequence[Message]) -> Self:
        return dataclasses.replace(self, messages=messages)

    def followed_by(self, messages: Sequence[Message]) -> Self:
        """Adds a reply, and what came after it."""
        if not self.is_prefilled:
            return self.with_messages([*self.messages, *messages])
        *earlier, prefill = self.messages
        reply, *later = messages
        whole = prefill | reply | {"content": prefill["content"] + reply["content"]}
        return dataclasses.replace(self, messages=[*earlier, whole, *later], is_prefilled=False)

    def options(self) -> dict[str, Any]:
        """Returns the fields that a record has beside its messages."""
        fields = {"tools": list(self.tools), "chat_template_kwargs": dict(self.template_kwargs)}
        return {name: value for name, value in fields.items() if value}


Prompt = str | Conversation
PlainPrompt = str | list[Message]  # as users' functions and files have it


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a client wants one reply to be sampled. What is None is the run's own setting."""

    temperature: float | None = None
    max_tokens: int | None = None
    stop_strings: Sequence[str] = ()
    seed: int | None = None


def is_message(item: Any) -> bool:
    names = {str(name).lower() for name in item} if isinstance(item, Mapping) else set()
    return "role" in names and bool(names & {"content", "tool_calls", "function_call"})


def read_prompt(name: str, prompt: Any, record: Mapping[str, Any] | None = None) -> Prompt:
    """Reads a string, or a chat that awaits a reply. `record` may have its tools and its template's arguments."""
    if isinstance(prompt, str):
        return prompt
    return read_conversation(name, prompt, record or {})


def read_conversation(name: str, items: Any, record: Mapping[str, Any]) -> Conversation:
    """Like `read_prompt`. A last message of the assistant's is a prefill, as in TRL."""
    messages = read_messages(name, items)
    is_prefilled = messages[-1]["role"] == "assistant"
    if is_prefilled and has_calls(messages[-1]):
        raise UserError(f"{name} ends with a tool call. Add its result, or remove the call.")
    return dataclasses.replace(read_options(record), messages=messages, is_prefilled=is_prefilled)


def read_observation(observation: Any) -> Conversation:
    """Reads an episode's first observation: a string, a list of messages, or a record that has `messages`."""
    if isinstance(observation, str | Conversation):
        return as_conversation(observation)
    if isinstance(observation, Mapping):
        return read_conversation("messages", observation.get("messages"), observation)
    return read_conversation("The observation", observation, {})


def read_options(record: Mapping[str, Any]) -> Conversation:
    """Returns a conversation without messages, that has a record's tools and template's arguments."""
    fields = {str(name).lower(): value for name, value in record.items()}
    tools = _from_json("tools", fields.get("tools") or fields.get("functions") or [])
    kwargs = _from_json("chat_template_kwargs", fields.get("chat_template_kwargs") or {})
    if not isinstance(kwargs, Mapping):
        raise UserError(f"chat_template_kwargs should be an object, and is {reprlib.repr(kwargs)}.")
    if not isinstance(tools, list | tuple):
        raise UserError(f"tools should be a list of functions' JSON schemas, and is {reprlib.repr(tools)}.")
    return Conversation((), [_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools)], dict(kwargs))


def read_messages(name: str, items: Any) -> list[Message]:
    """Returns checked copies, with the field names and roles in lower case. `name` begins an error's message."""
    if not isinstance(items, list | tuple) or not items:
        raise UserError(f"{name} should be a string or a list of messages, and is {reprlib.repr(items)}.")
    return [_message(f"{name}[{index}]", item) for index, item in enumerate(items)]


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def has_calls(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("function_call"))


def calls_of(message: Message, name: str = "A message") -> list[Call]:
    """Returns a message's calls in one form, whichever of OpenAI's or transformers' it has."""
    if not has_calls(message):
        return []
    given = _from_json(f"{name}.tool_calls", message.get("tool_calls") or [message["function_call"]])
    calls = []
    for call in given if isinstance(given, list | tuple) else [given]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise UserError(f"{name} has a call without a function's name: {reprlib.repr(call)}.")
        arguments = _from_json(f"{name}'s arguments", function.get("arguments") or {})
        if not isinstance(arguments, Mapping):
            raise UserError(f"{name}'s arguments should be an object, and are {reprlib.repr(arguments)}.")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(identity | new_call(function["name"], dict(arguments)))
    return calls


def new_call(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def reasoning_of(message: Message) -> str:
    """DeepSeek and Qwen, vLLM, and Ollama each have a name for it."""
    given = (message.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    return next((text for text in given if text and isinstance(text, str)), "")


def parse_json(text: str) -> Any:
    """Raises ValueError also for NaN, half of a surrogate pair, and deep nesting, which would fail later."""
    return pydantic_core.from_json(text.encode(errors="replace"), allow_inf_nan=False)


def as_plain(prompt: Prompt) -> PlainPrompt:
    return prompt if isinstance(prompt, str) else list(prompt.messages)


def as_conversation(prompt: Prompt) -> Conversation:
    """A string is a user's message."""
    return Conversation([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt


def as_reply(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_key(prompt: Prompt) -> str:
    """Returns a string that tells prompts apart by their words."""
    return prompt if isinstance(prompt, str) else json.dumps(prompt.messages, sort_keys=True, default=str)


def as_text(prompt: Prompt | PlainPrompt) -> str:
    """Returns the words alone, a line for each message."""
    if isinstance(prompt, str):
        return prompt
    messages = prompt.messages if isinstance(prompt, Conversation) else prompt
    return "\n".join(message["content"] for message in messages)


def _message(name: str, item: Any) -> Message:
    if not is_message(item):
        raise UserError(f"{name} should have a role and a content, and is {reprlib.repr(item)}.")
    message = {str(key).lower(): value for key, value in item.items()}
    if len(message) < len(item):
        raise UserError(f"{name} has fields that differ only in letter case.")
    role = str(message["role"]).lower()
    if role not in _ROLES:
        raise UserError(f"{name} has the role {reprlib.repr(role)}. The roles are {', '.join(_ROLES)}.")
    calls_of(message, name)  # a fault is named here, where its place is known
    content = message.get("content")
    if content is None and role == "assistant" and (has_calls(message) or reasoning_of(message)):
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(_text_of_part(name, part) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{name} should have a string as its content: {reprlib.repr(content)}.")
    return message | {"role": role, "content": content}


def _text_of_part(name: str, part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    raise UserError(f"{name} should have a string or parts of text as its content, and has {reprlib.repr(part)}.")


def _tool(name: str, tool: Any) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f"{name} should be a function's JSON schema, with a name, and is {reprlib.repr(tool)}.")
    return {"type": "function", "function": dict(function)}


def _from_json(name: str, value: Any) -> Any:
    """OpenAI's API and most tables hold these as a string."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{name} should be JSON, and is {reprlib.repr(value)}: {error}.") from None
