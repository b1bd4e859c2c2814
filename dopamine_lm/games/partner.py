"""The other side of a conversation: any function from the messages so far to its next one."""

import reprlib
from collections.abc import Callable
from typing import Any

from dopamine_lm.errors import UserError, described

Partner = Callable[[list[dict[str, str]]], str]


class PartnerCrash(RuntimeError):
    """The partner raised an exception, which is this one's `__cause__`, or returned no string."""


def checked_partner(partner: Any) -> Partner | None:
    if partner is None or callable(partner):
        return partner
    raise UserError(
        f"The partner should be a function of the messages, and is {partner!r}. For a Hub model, give "
        "{'partner': @ModelPartner()} as the kwargs, and bind ModelPartner.model_name."
    )


class PartnerChat:
    """An episode as the partner sees it. The system message has its secret, and the agent is the user."""

    def __init__(self, partner: Partner, briefing: str) -> None:
        self._partner = partner
        self._messages = [{"role": "system", "content": briefing}]

    def answer(self, text: str) -> str:
        self._messages.append({"role": "user", "content": text})
        try:
            reply = self._partner([dict(message) for message in self._messages])
        except Exception as error:
            raise PartnerCrash(f"the partner raised {described(error)}") from error
        if not isinstance(reply, str):
            raise PartnerCrash(f"the partner should return a string, and returned {reprlib.repr(reply)}")
        self._messages.append({"role": "assistant", "content": reply})
        return reply.strip()
