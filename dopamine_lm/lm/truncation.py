"""Cuts a text that is too long for a model that writes or scores, so that its opening and its end stay."""

import bisect
import dataclasses

import gin
import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.lm.chats import Message, Prompt
from dopamine_lm.lm.tokenizer import Tokenizer


@configurable()
@dataclasses.dataclass(unsafe_hash=True)
class Truncation:
    """For the tuned model, ClassifierReward and ModelPartner. An encoder of states has its own `max_length`.

    Args:
        default_length: the most tokens, for a model that has more positions and no TransformerEncoder.max_length.
            None is what the memory holds.
        keeps_opening: whether a long prompt loses its middle. If not, it loses its beginning.
    """

    default_length: PositiveCount | None = None
    keeps_opening: bool = True

    @property
    def lost_part(self) -> str:
        return "middle" if self.keeps_opening else "beginning"

    def fitted(self, tokenizer: Tokenizer, text: Prompt, limit: int, to_reply: bool = True) -> tuple[np.ndarray, bool]:
        """Returns at most `limit` tokens, and whether any were cut. A chat first loses its oldest turns."""
        if isinstance(text, str) and not self.keeps_opening:
            return tokenizer.tokenize(text, limit)
        tokens = tokenizer.whole(text, to_reply)
        if len(tokens) <= limit:
            return tokens, False
        if not self.keeps_opening:
            return tokens[-limit:], True
        if not isinstance(text, str):
            tokens = _without_old_turns(tokenizer, text, limit, to_reply)
        return self.without_middle(tokenizer, text, tokens, limit), True

    def without_middle(self, tokenizer: Tokenizer, text: Prompt, tokens: np.ndarray, limit: int) -> np.ndarray:
        """Cuts a text's tokens to `limit`. The system message stays whole, unless it leaves the end under an eighth."""
        if len(tokens) <= limit:
            return tokens
        head = limit // 2
        if self.keeps_opening and not isinstance(text, str):
            head = max(head, min(_opening_length(tokenizer, text, tokens), limit * 7 // 8))
        return np.delete(tokens, slice(head, head + len(tokens) - limit))


def configured_truncation() -> Truncation:
    with gin.config_scope(None):  # one setting for all of a run's models
        return Truncation()


def _without_old_turns(tokenizer: Tokenizer, chat: list[Message], limit: int, to_reply: bool) -> np.ndarray:
    """Drops as few turns as it must. A turn begins with a reply, and the newest stays."""
    messages = chat if to_reply else chat[:-1]  # a reply that is scored stays with what it answers
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not starts:
        return tokenizer.whole(chat, to_reply)

    def resumed_at(start: int) -> np.ndarray:
        return tokenizer.whole(chat[: starts[0]] + chat[start:], to_reply)

    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: len(resumed_at(start)) <= limit)
    return resumed_at(starts[first])


def _opening_length(tokenizer: Tokenizer, chat: list[Message], tokens: np.ndarray) -> int:
    """Counts the tokens before the first user's words: those that stay the same when that message is another."""
    first = next((index for index, each in enumerate(chat) if each["role"] not in ("system", "developer")), len(chat))
    other = tokenizer.whole([*chat[:first], {"role": "user", "content": "?"}])
    shared = min(len(other), len(tokens))
    return int(np.cumprod(other[:shared] == tokens[:shared]).sum())
