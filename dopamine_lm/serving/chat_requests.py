"""Reads a request of OpenAI's Chat Completions API. A parameter takes effect, or the request is refused."""

import dataclasses
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
from pydantic import Field

from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Conversation, Sampling, read_conversation
from dopamine_lm.serving.listener import Refusal

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
# We can honour these at one value, which is what they have when they are left out.
_NEUTRAL = {
    "n": 1,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "store": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "service_tier": "auto",
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which have no bearing on the reply


class StreamOptions(pydantic.BaseModel, strict=True, extra="forbid"):
    include_usage: bool | None = None


class Parameters(pydantic.BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    """The body. Any parameter but the messages may be null."""

    model: str | None = None
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # as vLLM takes them
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@dataclasses.dataclass(frozen=True)
class ChatTurn:
    """A request for a reply."""

    episode: str | None  # None outside an episode
    parameters: Parameters
    conversation: Conversation
    is_first_try: bool  # whether its client says that it has not sent this one before

    @property
    def observation(self) -> dict[str, Any]:
        return {"messages": list(self.conversation.messages), **self.conversation.options()}

    @property
    def sampling(self) -> Sampling:
        given = self.parameters
        return Sampling(
            temperature=given.temperature,
            max_tokens=given.max_completion_tokens or given.max_tokens,
            stop_strings=[given.stop] if isinstance(given.stop, str) else given.stop or (),
            seed=None if given.seed is None else given.seed % 2**64,
        )


def chat_turn(episode: str | None, body: bytes, is_first_try: bool) -> ChatTurn:
    try:
        parameters = Parameters.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{name or 'The body'}: {first['msg']}.", name) from None
    _require_neutral(parameters.model_extra or {})
    tools = None if parameters.tool_choice == "none" else parameters.tools
    options = {"tools": tools, "chat_template_kwargs": parameters.chat_template_kwargs}
    try:
        conversation = read_conversation("messages", parameters.messages, options)
        for schema in strict_schemas(conversation).values():
            jsonschema.Draft202012Validator.check_schema(schema)
    except UserError as error:
        raise Refusal(400, str(error)) from None
    except jsonschema.SchemaError as error:
        raise Refusal(400, f"A strict tool's parameters are no JSON schema: {error.message[:200]}.", "tools") from None
    return ChatTurn(episode, parameters, conversation, is_first_try)


def strict_schemas(conversation: Conversation) -> dict[str, Any]:
    """Returns by name the parameters of the tools whose calls must fit them."""
    functions = [tool["function"] for tool in conversation.tools]
    return {each["name"]: each.get("parameters") or {} for each in functions if each.get("strict")}


def _require_neutral(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is None or name in _LABELS:
            continue
        if name not in _NEUTRAL:
            raise Refusal(400, f"This server cannot honour the parameter {name[:100]!r}. Leave it out.", name[:100])
        if value != _NEUTRAL[name]:
            raise Refusal(400, f"This server can honour {name!r} only as {_NEUTRAL[name]!r}. Leave it out.", name)
