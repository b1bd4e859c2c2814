"""An episode's memory where the agent writes: the messages that its model reads, as tokens."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.lm.chats import Message, Prompt, as_text
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.tokenizer import Tokenizer

UNCUT = 2**30


@configurable()
@dataclasses.dataclass
class Dialogue:
    """How much of a conversation the model reads.

    Args:
        max_turns: how many of its own earlier turns it reads, after the first message. With 0, it reads the newest
            observation alone. None is as many as fit.
    """

    max_turns: Count | None = None


class Conversation:
    """A turn is a reply and the messages that followed it. The opening messages are kept when old turns are dropped."""

    allowed = np.zeros(0, bool)  # no action is listed

    def __init__(self, model: LanguageModel, max_turns: int | None) -> None:
        self._model, self._max_turns = model, max_turns
        self._opening: list[Message] = []
        self._turns: list[list[Message]] = []
        self._reply: Message = {}
        self.tokens = np.zeros(0, np.int32)  # up to where the next reply begins

    @property
    def prompt(self) -> Prompt:
        return as_prompt(self._model.tokenizer, [*self._opening, *itertools.chain(*self._turns)])

    def see(self, step: TimeStep) -> None:
        """The observation is a user's message, or from a chat log a list of messages.

        It only rebinds attributes, so a shallow copy can look ahead.
        """
        seen: Any = step.observation
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        if self._opening and self._max_turns != 0:
            self._turns = [*self._turns, [self._reply, *messages]][-(self._max_turns or UNCUT) :]
        else:
            self._opening = messages
        self._tokenize()
        if self._model.tokenizer.has_unknown_words(self.tokens):  # the model itself may have written that token
            text = as_text(messages)
            self._model.warn_of_unknown_words("observation", text, self._model.tokenizer.plain_tokens(text))

    def took(self, action: str) -> None:
        self._reply = {"role": "assistant", "content": str(action)}

    def state(self) -> list[list[Message]]:
        return [self._opening, *self._turns]

    def restore(self, state: list[list[Message]]) -> None:
        self._opening, *self._turns = state
        self._tokenize()

    def _tokenize(self) -> None:
        model = self._model
        limit = model.max_prompt_tokens
        while len(tokens := model.tokenizer.whole(self.prompt)) > limit and len(self._turns) > 1:
            # Half go at once, so that the beginning stays the same for a while, and its cache is reused.
            self._turns = self._turns[len(self._turns) // 2 :]
            model.warn_once(f"A conversation over {limit} tokens loses its oldest turns. {model.limit.reason}")
        if len(tokens) > limit:
            model.warn_once(
                f"The first message and the newest turn exceed {limit} tokens, so the model misses their middle. "
                f"{model.limit.reason}"
            )
        self.tokens = model.truncation.without_middle(model.tokenizer, self.prompt, tokens, limit)


def as_prompt(tokenizer: Tokenizer, messages: list[Message]) -> Prompt:
    """A model without a chat template reads a plain transcript, in which each message ends its line."""
    return messages if tokenizer.has_chat_template else "".join(f"{each['content'].rstrip()}\n" for each in messages)
