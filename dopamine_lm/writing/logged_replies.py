"""Tokenizes logged replies, and lets a policy that learns from them write replies as long."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dopamine_lm.errors import UserError, located
from dopamine_lm.lm.chats import Message, Prompt, as_reply, read_observation
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.replies import as_line
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.writing.decoding import Decoding


class LoggedReply(NamedTuple):
    closed: list[int]  # the text's tokens, and then those that end it
    length: int  # of the text's alone

    @classmethod
    def of(cls, model: LanguageModel, prompt: Prompt, reply: Message, closing: list[int]) -> "LoggedReply":
        """A reply in a chat ends as the template ends a turn. Any other ends with `closing`."""
        tokens = model.tokenizer.reply_tokens(prompt, reply)
        model.warn_of_unknown_words("logged completion", reply["content"], tokens)
        if tokens and tokens[-1] in model.tokenizer.end_tokens:
            return cls(tokens, len(tokens) - 1)
        if not (tokens or closing):
            raise UserError("a completion is empty, and the model has no end token to stand for it")
        return cls(tokens + closing, len(tokens))

    def within(self, room: int, max_new_tokens: int | None = None) -> tuple[list[int], bool]:
        """Returns the tokens that fit, and whether the text had to be cut.

        A text that fills `max_new_tokens` gets no ending past it, because sampling may have stopped it there.
        """
        if max_new_tokens and self.length <= max_new_tokens:
            room = min(room, max_new_tokens)
        return self.closed[:room], self.length > room


def lost_ends_message(model: LanguageModel, replies: str) -> str:
    by_logits = model.room_for_completion(0) < model.limit.tokens
    advice = " The memory bounds a reply's own length too. Lower DQNAgent.batch_size for more." if by_logits else ""
    return f"{replies} lose their end. {model.limit.reason}{advice}"


class NewTokens(NamedTuple):
    longest_reply: int  # in the logs, with its ending
    room: int  # as many of its tokens as the logs' prompts leave room for


def new_tokens_for(
    episodes: Iterable[LoggedEpisode], model: LanguageModel, decoding: Decoding, in_dialogue: bool, joins_prompt: bool
) -> NewTokens | None:
    """Returns how many new tokens the logged replies need, or None if `decoding` allows them all."""
    tokenizer = model.tokenizer
    is_transcript = in_dialogue and not tokenizer.has_chat_template
    closing = Endings(tokenizer, decoding.stop_strings, ends_with_line=is_transcript).closing_tokens()
    longest_prompt = 0
    longest_reply = 0
    for episode in episodes:
        with located(episode.place):
            for prompt, message in _turns(model, episode, in_dialogue):
                is_apart = isinstance(prompt, str) and not joins_prompt
                reply = LoggedReply.of(model, "" if is_apart else prompt, message, closing)
                longest_prompt = max(longest_prompt, len(tokenizer.whole(prompt)))
                if reply.length > decoding.max_new_tokens:
                    longest_reply = max(longest_reply, len(reply.closed))
    if not longest_reply:
        return None
    # Each new token takes a place from every prompt, so long prompts keep half.
    room = model.room_for_completion(min(longest_prompt, model.limit.tokens // 2))
    return NewTokens(longest_reply, max(decoding.max_new_tokens, min(longest_reply, room)))


def _turns(model: LanguageModel, episode: LoggedEpisode, in_dialogue: bool) -> Iterator[tuple[Prompt, Message]]:
    """Yields each reply with its prompt. In an episode that is one observation, as old turns can be dropped."""
    if not episode.is_of_text:  # which the filler refuses
        return
    prompts = episode.prompts() if episode.is_completion else episode.observations
    for prompt, reply in zip(prompts, episode.replies(), strict=False):
        if in_dialogue:
            is_partial = isinstance(prompt, list)  # a template may refuse a tool's result without its call
            chat = read_observation(episode.observations[0] if is_partial else prompt)
            has_template = model.tokenizer.has_chat_template
            yield model.tokenizer.as_prompt(chat), reply if has_template else as_reply(as_line(reply))
        elif episode.is_completion:
            yield prompt, reply
        elif isinstance(prompt, str):
            yield prompt, as_reply(reply["content"].rstrip("\n"))
