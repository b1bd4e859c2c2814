"""Renders a conversation through a model's template, in Jinja's sandbox, and reads the model's reply."""

import dataclasses
import datetime
import functools
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from dopamine_lm.config import parts
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm import preambles
from dopamine_lm.lm.chats import Conversation, Message, as_reply, calls_of, new_call, reasoning_of
from dopamine_lm.lm.replies import END_THINK, THINK, TOOL_CALL, ReadReply, split_reasoning, with_calls, written_calls
from dopamine_lm.utils.text_files import read_text

# Unicode's noncharacters, which no text means.
BREAK = "\ufdd0"  # hides a special token's spelling from the tokenizer
_MARK = "\ufdd1"  # stands for a text while the template is rendered
# Some templates write today's date, and a run that continues tomorrow must read the same tokens.
_DATE = datetime.datetime(2024, 7, 26)
_OTHER_ROLES = {"developer": "system", "ipython": "tool", "function": "tool"}  # most templates drop these in silence
_OUR_FIELDS = {"role", "content", "tool_calls", "function_call", "tool_call_id", "weight", "reward"}
_OUR_FIELDS |= {"reasoning_content", "reasoning", "thinking"}

_PROBE_CALL = new_call("probe_tool", {"text": "a"})
_PROBE_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
_PROBE_TOOL = {"name": "probe_tool", "description": "A probe.", "parameters": _PROBE_PARAMETERS}
_PROBE = Conversation([{"role": "user", "content": "?"}], [{"type": "function", "function": _PROBE_TOOL}])


@parts.configurable()
@dataclasses.dataclass
class Chat:
    """How the tuned model reads a chat.

    Args:
        system_prompt: opens every chat that has no system message of its own.
        template: a Jinja file, or its text, in place of the model's own template.
        template_kwargs: the template's arguments, unless a chat has its own `chat_template_kwargs`.
        separates_reasoning: whether a reply's `<think>` block is no part of its content. None asks the template.
    """

    system_prompt: str | None = None
    template: str | os.PathLike | None = None
    template_kwargs: Mapping[str, pydantic.JsonValue] | None = None
    separates_reasoning: bool | None = None

    def __post_init__(self) -> None:
        if self.template is not None and not re.search(r"\{[{%]", os.fspath(self.template)):
            self.template = read_text(self.template, "chat template")
            parts.record("Chat", "template", self.template)  # so that the run outlives the file


class ChatTemplate:
    """In the texts that it renders, only the template spells special tokens. A message's are broken by `BREAK`.

    Args:
        tokenizer: transformers' own.
        settings: None for a model that the run does not tune.
    """

    def __init__(self, name: str, tokenizer: Any, special: Sequence[str], settings: Chat | None) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._warn_once = WarnOnce()
        alternatives = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "$^"
        self.spelling = re.compile(f"({alternatives})")
        given = settings and settings.template
        self.exists = bool(given or tokenizer.chat_template)
        self._given = str(given) if given else None
        self._own = self._source(tools=None)
        self._separates_reasoning = THINK in self._own
        self._defaults = ""
        if settings:
            self._take(settings)

    def exported(self) -> str | None:
        """Returns a template that renders as this does, or None if the model's own will do."""
        if not self.exists or not (self._given or self._defaults or self._ignores_tools):
            return None
        return self._defaults + self._for_tools

    def prompt(self, conversation: Conversation) -> str:
        """Renders up to where the reply begins, or goes on."""
        if not conversation.is_prefilled:
            return self._render(conversation, to_reply=True)
        return self.whole(conversation.followed_by([as_reply(_MARK)])).rpartition(_MARK)[0]

    def whole(self, conversation: Conversation) -> str:
        return self._render(conversation, to_reply=False)

    def reply(self, conversation: Conversation, reply: Message) -> str:
        """Returns what follows the prompt in the template's own rendering of the reply."""
        reasoning = reasoning_of(reply)
        content = reply["content"]
        if self._separates_reasoning and not (reasoning or conversation.is_prefilled):
            reasoning, content = split_reasoning(content, is_open=False)
        bare = as_reply(content) | {"tool_calls": calls_of(reply)}
        prompt = self.prompt(conversation)
        whole = self.whole(conversation.followed_by([reply | bare | {"reasoning_content": reasoning}]))
        text = whole.removeprefix(prompt)
        if whole.startswith(prompt) and (not reasoning or END_THINK in text):
            return text
        # The template drops the reasoning, or writes the prompt otherwise once a reply follows.
        whole = self.whole(conversation.followed_by([bare]))
        marked = self.whole(conversation.followed_by([as_reply(_MARK)]))
        shared = os.path.commonprefix([whole, marked])  # noqa: RUF071  (they are texts, and no paths)
        return self._reasoning_after(prompt, self._hidden(reasoning)) + whole.removeprefix(shared)

    def read_reply(self, conversation: Conversation, text: str) -> ReadReply:
        """Makes a message of what the model wrote. Only a conversation that offers tools has calls."""
        reasoning = ""
        if self._separates_reasoning:
            is_open = self.prompt(conversation).rstrip().endswith(THINK)
            reasoning, text = split_reasoning(text, is_open)
        read = ReadReply(as_reply(text), text)
        if conversation.tools:
            self.require_readable_calls()
            read = with_calls(text)
        if reasoning.strip():
            read.message["reasoning_content"] = reasoning
        return read

    def require_readable_calls(self) -> None:
        if with_calls(self._probed_call).message.get("tool_calls") != [_PROBE_CALL]:
            raise UserError(
                f"The chat template of {self._name} writes a call as {self._probed_call!r}, and we read those of Qwen "
                "and Llama 3. Bind Chat.template to one of theirs, or to one without tools, which then gets ours."
            )

    def _take(self, settings: Chat) -> None:
        kwargs = settings.template_kwargs or {}
        self._require_arguments(kwargs)
        if unread := [name for name in kwargs if not self._reads(name)]:
            raise UserError(f"Chat.template_kwargs has {unread[0]!r}, which the template of {self._name} never reads.")
        self._defaults = preambles.with_defaults(settings.system_prompt, kwargs)
        if settings.separates_reasoning is not None:
            self._separates_reasoning = settings.separates_reasoning

    def _source(self, tools: Sequence[Any] | None) -> str:
        """A model may have a second template, for chats with tools."""
        return self._tokenizer.get_chat_template(self._given, tools) if self.exists else preambles.TRANSCRIPT

    @functools.cached_property
    def _ignores_tools(self) -> bool:
        try:
            return "probe_tool" not in self._apply(self._source(_PROBE.tools), _PROBE, to_reply=True)
        except Exception:  # a template is code, and can raise anything
            return True

    @functools.cached_property
    def _for_tools(self) -> str:
        return preambles.PLAIN_TOOLS + self._own if self._ignores_tools else self._source(_PROBE.tools)

    @functools.cached_property
    def _probed_call(self) -> str:
        call = {"id": "probe0001"} | _PROBE_CALL
        text = self.reply(_PROBE, as_reply("") | {"tool_calls": [call]})
        return self.spelling.sub("", text).rpartition(END_THINK)[2].strip()

    def _reasoning_after(self, prompt: str, reasoning: str) -> str:
        if prompt.rstrip().endswith(THINK):
            return f"{reasoning}\n{END_THINK}\n\n"
        if not reasoning:
            return ""
        if prompt.rstrip().endswith(END_THINK):
            self._warn_once("The chat template's arguments turn reasoning off, so the logs' reasoning is not learned.")
            return ""
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n"

    def _render(self, conversation: Conversation, to_reply: bool) -> str:
        self._require_arguments(conversation.template_kwargs)
        self._warn_of_unread(conversation)
        source = self._defaults + (self._for_tools if conversation.uses_tools else self._own)
        plain = conversation.with_messages([self._for_template(each) for each in conversation.messages])
        try:
            return self._apply(source, plain, to_reply)
        except Exception as error:
            refusal = f"The chat template of {self._name} refused {str(conversation.messages)[:200]}: {error}"
        try:
            return self._around_replies(source, plain, to_reply)
        except Exception:
            raise UserError(refusal) from None

    def _around_replies(self, source: str, conversation: Conversation, to_reply: bool) -> str:
        """Shows the template a mark for each reply, so that it cannot refuse what a model wrote."""
        replies = [each for each in conversation.messages if each["role"] == "assistant"]
        marked = [as_reply(_MARK) if each["role"] == "assistant" else each for each in conversation.messages]
        first, *pieces = self._apply(source, conversation.with_messages(marked), to_reply).split(_MARK)
        texts = [each["content"] + written_calls(calls_of(each), TOOL_CALL in source) for each in replies]
        return first + "".join(self._hidden(text) + piece for text, piece in zip(texts, pieces, strict=True))

    def _apply(self, source: str, conversation: Conversation, to_reply: bool) -> str:
        text = self._tokenizer.apply_chat_template(
            self._hidden(list(conversation.messages)),
            tools=self._hidden(list(conversation.tools)) or None,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=to_reply,
            strftime_now=_DATE.strftime,
            **self._hidden(dict(conversation.template_kwargs)),
        )
        return text.encode(errors="replace").decode()

    def _for_template(self, message: Message) -> Message:
        """Gives a message the one form that transformers' templates expect."""
        aliases = ("tool_calls", "function_call", "reasoning", "reasoning_content")
        plain = {name: value for name, value in message.items() if value is not None and name not in aliases}
        plain["role"] = _OTHER_ROLES.get(message["role"], message["role"])
        if calls := calls_of(message):
            plain["tool_calls"] = calls
        if reasoning := reasoning_of(message):
            plain["reasoning_content"] = reasoning
        return plain

    def _require_arguments(self, kwargs: Mapping[str, Any]) -> None:
        """Refuses those that transformers would take for its own, such as another template."""
        for name in kwargs:
            if name in self._reserved or not str(name).isidentifier():
                raise UserError(f"{name!r} cannot be an argument of a chat template.")

    @functools.cached_property
    def _reserved(self) -> set[str]:
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*parameters, *self._tokenizer.special_tokens_map, "messages", "conversations", "strftime_now"}

    def _warn_of_unread(self, conversation: Conversation) -> None:
        names = set(conversation.template_kwargs)
        for message in conversation.messages:
            ours = _OUR_FIELDS | {"name"} if message["role"] in ("tool", "function") else _OUR_FIELDS
            names.update(name for name, value in message.items() if value and name not in ours)
        if unread := sorted(name for name in names if not self._reads(name)):
            listed = ", ".join(map(repr, unread))[:200]
            self._warn_once(f"A chat has {listed}, which the template of {self._name} never reads.", "unread")

    def _reads(self, name: str) -> bool:
        return name in self._words

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._own))

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        if isinstance(value, str):
            return self.spelling.sub(lambda match: BREAK.join(match[0]), value)
        return value
