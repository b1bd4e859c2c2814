"""Refuses the numbers and texts that are too large to learn from, or that would keep other clients waiting."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.envs.observations import Layout, Observation
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError

# A loss squares a sum of rewards, and float32 cannot square 2e19. This leaves room for a sum of thousands.
LARGEST_NUMBER = 1e15
_MOST_LONGEST_TEXTS = 8  # valid_actions, or a chat, may be as long as this many of the longest texts


def require_learnable(name: str, number: float) -> None:
    if abs(number) > LARGEST_NUMBER:
        raise UserError(f"{name} is {number:g}, and numbers beyond ±{LARGEST_NUMBER:g} would overflow in training")


def require_short(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise UserError(f"{name} has {len(text):,} characters, and Server.max_text_length is {limit:,}")


def require_short_offer(valid_actions: Sequence[str], limit: int) -> None:
    require_short("one of valid_actions", max(valid_actions, key=len, default=""), limit)
    total = sum(map(len, valid_actions))
    if total > _MOST_LONGEST_TEXTS * limit:
        raise UserError(
            f"valid_actions have {total:,} characters in all, and may have {_MOST_LONGEST_TEXTS} times "
            f"Server.max_text_length, which is {limit:,}"
        )


def require_bounded(name: str, observation: Observation, text_limit: int) -> None:
    """Takes an observation that has been cast."""
    if isinstance(observation, dict):
        for key, entry in observation.items():
            require_bounded(f"{name}'s entry {key!r}", entry, text_limit)
    elif isinstance(observation, str):
        require_short(name, observation, text_limit)
    elif observation.size:
        require_learnable(f"a number of {name}", observation.item(np.abs(observation).argmax()))


def require_short_chat(messages: Any, limit: int) -> None:
    """Takes a list of messages, or a dict that has one beside its tools."""
    for message in messages["messages"] if isinstance(messages, dict) else messages:
        require_short("a message", str(message.get("content")), limit)
    total = len(json.dumps(messages, ensure_ascii=False))
    if total > _MOST_LONGEST_TEXTS * limit:
        raise UserError(
            f"the chat has {total:,} characters as JSON, and may have {_MOST_LONGEST_TEXTS} times "
            f"Server.max_text_length, which is {limit:,}"
        )


def require_numbers(name: str, raw: Any) -> None:
    """Call before NumPy picks a dtype. It pads a list's items to the longest text there, which can take terabytes."""
    if isinstance(raw, list):
        for item in raw:
            require_numbers(name, item)
    elif isinstance(raw, str | dict):
        raise UserError(f"{name} should hold numbers, and has {reprlib.repr(raw)}")


def require_numbered_entries(spec: EnvSpec, raw: Any) -> None:
    """Applies `require_numbers` to an observation's mask and its categories. Its arrays are cast straight to floats."""
    if spec.mask_key and isinstance(raw, dict):
        require_numbers("the action mask", raw.get(spec.mask_key))
    if "columns" not in spec.layout:  # a row's categories are names
        _require_numbered_categories(spec.layout, raw)


def _require_numbered_categories(layout: Layout, raw: Any) -> None:
    if layout["kind"] == "one_hot":
        require_numbers("the observation", raw)
    for key, part in layout.get("parts", ()):
        try:
            entry = raw[key]
        except (TypeError, LookupError):
            raise UserError(f"the observation has no entry {key!r}, and its space has one") from None
        _require_numbered_categories(part, entry)
