"""The JSON bodies of the requests. docs/reference/serving.md describes them."""

import dataclasses
from typing import Annotated, Any

import pydantic
from pydantic import Field

from dopamine_lm.serving.listener import Refusal

MOST_VALID_ACTIONS = 10_000


class Request(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    episode: Annotated[str, Field(min_length=1, max_length=128)]


class StartEpisode(Request):
    training_enabled: bool = True


class GetAction(Request):
    step: Annotated[int, Field(ge=0)]  # the number of actions that the episode has taken
    observation: Any
    reward: float = 0.0  # of the last of those
    action_mask: list[Any] | None = None
    valid_actions: Annotated[list[str], Field(max_length=MOST_VALID_ACTIONS)] | None = None


class LogAction(GetAction):
    action: Any


class LogReturns(Request):
    """For a chat, whose turns another program asks for."""

    number: Annotated[int, Field(ge=0)]  # of such requests that the episode has taken
    reward: float


class EndEpisode(GetAction):
    step: Annotated[int, Field(ge=0)] = 0  # a chat's is not checked
    observation: Any = None
    truncated: bool = False
    info: dict[str, float | bool] = Field(default_factory=dict)


ROUTES: dict[str, type[Request]] = {
    "start_episode": StartEpisode,
    "get_action": GetAction,
    "log_action": LogAction,
    "log_returns": LogReturns,
    "end_episode": EndEpisode,
}


@dataclasses.dataclass(slots=True)
class Call:
    """A request on its way from the HTTP thread to the agent, and its answer on the way back."""

    request: Any
    digest: int  # of the route and the body, by which a request that is sent again is known
    answered: Any = None  # the future that the HTTP thread awaits
    answer: dict[str, Any] | Refusal | None = None


def parsed(route: str, body: bytes) -> Call:
    try:
        return Call(ROUTES[route].model_validate_json(body), hash((route, body)))
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:200] or "The body"
        message = f"{place}: {first['msg']}."
        if first["type"] != "json_invalid":
            raise Refusal(422, message) from None
        if "hex escape" in message:
            message += " A text may not hold half of a surrogate pair."
        raise Refusal(400, message) from None
