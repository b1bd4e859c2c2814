"""The server's socket, and who may send requests to it."""

import contextlib
import dataclasses
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping

from dopamine_lm.errors import UserError

TOKEN_VARIABLE = "DOPAMINE_LM_TOKEN"  # not a flag, which other users could read in the list of processes
BACKLOG = 2048  # the connections that may wait to be accepted
_TOKEN = re.compile(r"[!-~]{16,}")


class Refusal(Exception):
    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter


@dataclasses.dataclass
class Listener:
    socket: socket.socket
    token: str | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def require_allowed(self, headers: Mapping[str, str]) -> None:
        if "origin" in headers or "sec-fetch-site" in headers:  # browsers add these, and a page cannot remove them
            raise Refusal(403, "Requests from web pages are refused.")
        if self.token:
            if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.token}".encode()):
                raise Refusal(401, "Send the server's token, in the header 'Authorization: Bearer TOKEN'.")
        elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            # A web page could otherwise point a name of its own at this address.
            raise Refusal(403, "A server without a token answers only to the Host localhost or a loopback address.")


@contextlib.contextmanager
def listening(host: str, port: int, token: str | None) -> Iterator[Listener]:
    """Binds at once, so that a taken port is reported before the agent is built, and early clients wait."""
    if token and not _TOKEN.fullmatch(token):
        raise UserError(f"{TOKEN_VARIABLE} must be 16 or more ASCII characters, without spaces.")
    if not (token or is_loopback(host)):
        raise UserError(f"Other machines can reach --host {host!r}. Put a secret in the variable {TOKEN_VARIABLE}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit this. Without it, each response waits 40 ms for the client to acknowledge its headers.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with bound:
        yield Listener(bound, token)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
