"""Chat messages, as a prompt or a logged conversation has them."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from dopamine_lm.errors import UserError

Message = dict[str, Any]  # a "role", a "content", and whatever else a chat template may read
Prompt = str | list[Message]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and {"role", "content"} <= {str(name).lower() for name in item}


def read_messages(name: str, items: Any) -> list[Message]:
    """Returns checked copies, with the field names and roles in lower case. `name` begins an error's message."""
    if not isinstance(items, list | tuple) or not items:
        raise UserError(f"{name} should be a string or a list of messages, and is {reprlib.repr(items)}.")
    messages = []
    for index, item in enumerate(items):
        if not is_message(item):
            raise UserError(f"{name}[{index}] should have a role and a content, and is {reprlib.repr(item)}.")
        message = {str(key).lower(): value for key, value in item.items()}
        if len(message) < len(item):
            raise UserError(f"{name}[{index}] has fields that differ only in letter case.")
        if not isinstance(message["content"], str):
            raise UserError(f"{name}[{index}] should have a string as its content: {reprlib.repr(message['content'])}.")
        role = str(message["role"]).lower()
        if role not in _ROLES:
            raise UserError(f"{name}[{index}] has the role {reprlib.repr(role)}. The roles are {', '.join(_ROLES)}.")
        messages.append(message | {"role": role})
    return messages


def read_prompt(name: str, prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    messages = read_messages(name, prompt)
    if messages[-1]["role"] == "assistant":
        raise UserError(f"{name} ends with the assistant's message. Remove it, so that the model can write it.")
    return messages


def as_completion(prompt: Prompt, text: str) -> Prompt:
    """The completion of a chat is a list of one message, as in TRL."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def as_key(prompt: Prompt) -> str:
    """Returns a string that tells prompts apart."""
    return prompt if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=str)


def as_text(prompt: Prompt) -> str:
    """Returns the words alone, a line for each message."""
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)
