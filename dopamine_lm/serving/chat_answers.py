"""Words a reply, a stream, a list of models and an error as OpenAI's API does."""

import json
import time
import uuid
from collections.abc import Sized
from typing import Any, Protocol

import jsonschema
import referencing
import referencing.exceptions

from dopamine_lm.lm.chats import Call, Message, calls_of
from dopamine_lm.serving.chat_requests import ChatTurn, strict_schemas
from dopamine_lm.serving.listener import Refusal

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 503: "server_error"}


class Written(Protocol):
    """What the policy of a model that writes returns."""

    prompt: Sized  # of tokens
    tokens: Sized
    text: str  # with any calls, as they were written
    message: Message
    has_ended: bool


def completion(turn: ChatTurn, reply: Written, model: str) -> dict[str, Any]:
    calls = calls_of(reply.message)
    if turn.parameters.parallel_tool_calls is False:
        calls = calls[:1]
    schemas = strict_schemas(turn.conversation)
    message: Message = {"role": "assistant", "content": reply.text, "refusal": None}
    finish_reason = "stop" if reply.has_ended else "length"
    if calls and all(_fits(call, schemas) for call in calls):
        message |= {"content": reply.message["content"] or None, "tool_calls": list(map(_as_sent, calls))}
        finish_reason = "tool_calls"
    if "reasoning_content" in reply.message:
        message["reasoning_content"] = reply.message["reasoning_content"]
    usage = {"prompt_tokens": len(reply.prompt), "completion_tokens": len(reply.tokens)}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def as_events(answer: dict[str, Any], turn: ChatTurn) -> str:
    """Returns a completion as server-sent events. Its batch has ended by now, so they all go at once."""
    (choice,) = answer["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    common = {name: answer[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [
        common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        common | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    options = turn.parameters.stream_options
    if options and options.include_usage:
        chunks.append(common | {"choices": [], "usage": answer["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def models(model: str) -> dict[str, Any]:
    return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": "dopamine_lm"}]}


def error(refusal: Refusal) -> tuple[dict[str, Any], int]:
    """Returns the body and the status. OpenAI has 400 for all that is wrong with a request."""
    status = 400 if refusal.status == 422 else refusal.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.parameter, "code": None}}, status


def _fits(call: Call, schemas: dict[str, Any]) -> bool:
    schema = schemas.get(call["function"]["name"], {})
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())  # so that no $ref is fetched
    try:
        return validator.is_valid(call["function"]["arguments"])
    except (referencing.exceptions.Unresolvable, RecursionError):
        return False


def _as_sent(call: Call) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
