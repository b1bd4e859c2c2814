"""How many tokens a model reads at most, and how a longer text is cut so that its opening and its end stay."""

import bisect
import dataclasses
import itertools
from typing import NamedTuple

import gin
import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Conversation, Prompt, is_system
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Footprint
from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.tokenizer import Tokenizer

_ENCODERS_DEFAULT = 512  # an encoder reads every state, so a long default would cost every step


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
            opening = _opening_length(tokenizer, text, tokens)
            head = max(head, min(opening, limit * 7 // 8))
        excess = len(tokens) - limit
        return np.delete(tokens, slice(head, head + excess))


def configured_truncation() -> Truncation:
    with gin.config_scope(None):  # one setting for all of a run's models
        return Truncation()


class Limit(NamedTuple):
    """The most tokens that a model reads, and why."""

    tokens: int
    reason: str  # a sentence for the message about a cut
    is_set: bool = False  # whether a setting gave it, so that no estimate of the memory lowers it


def length_limit(files: ModelFiles, max_length: int | None, positions: int | None, footprint: Footprint) -> Limit:
    """XLA and GPUs would read past a position table in silence, so the limit is never above `positions`."""
    name = files.name
    if max_length and positions and max_length > positions:
        raise UserError(f"TransformerEncoder.max_length is {max_length}, and {name} reads {positions} tokens at most.")
    if max_length:
        limit = Limit(max_length, f"TransformerEncoder.max_length is {max_length}.", is_set=True)
    elif files.use is Use.ENCODE:
        limit = Limit(_ENCODERS_DEFAULT, "TransformerEncoder.max_length is not set.")
    elif length := configured_truncation().default_length:
        limit = Limit(length, f"Truncation.default_length is {length}.", is_set=True)
    else:
        length = footprint.longest_read()
        limit = Limit(length, f"The memory holds about {length} tokens. Truncation.default_length overrides that.")
    if positions and positions <= limit.tokens:
        return limit._replace(tokens=positions, reason=f"{name} has only {positions} positions, its max_length.")
    return limit


def _without_old_turns(tokenizer: Tokenizer, chat: Conversation, limit: int, to_reply: bool) -> np.ndarray:
    """Drops as few turns as it must. A turn begins with a reply, and the newest stays."""
    messages = list(chat.messages)
    # A reply that is scored or prefilled stays with what it answers.
    earlier = messages if to_reply and not chat.is_prefilled else messages[:-1]
    starts = [index for index, message in enumerate(earlier) if message["role"] == "assistant"]
    if not starts:
        return tokenizer.whole(chat, to_reply)

    def resumed_at(start: int) -> np.ndarray:
        return tokenizer.whole(chat.with_messages(messages[: starts[0]] + messages[start:]), to_reply)

    def fits(start: int) -> bool:
        return len(resumed_at(start)) <= limit

    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return resumed_at(starts[first])


def _opening_length(tokenizer: Tokenizer, chat: Conversation, tokens: np.ndarray) -> int:
    """Counts the tokens before the first user's words: those that stay the same when that message is another."""
    opening = itertools.takewhile(is_system, chat.messages)
    other = tokenizer.whole(
        Conversation([*opening, {"role": "user", "content": "?"}], chat.tools, chat.template_kwargs)
    )
    shared = min(len(other), len(tokens))
    differences = np.flatnonzero(other[:shared] != tokens[:shared])
    return int(differences[0]) if len(differences) else shared
