"""Speaks HTTP on a thread of its own, and hands the requests to the agent's thread in batches."""

import asyncio
import contextlib
import functools
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dopamine_lm.serving import chat_answers
from dopamine_lm.serving.chat_requests import ChatTurn, chat_turn
from dopamine_lm.serving.connections import Connection, allow_open_files
from dopamine_lm.serving.listener import BACKLOG, Listener, Refusal
from dopamine_lm.serving.protocol import ROUTES, Call, parsed
from dopamine_lm.serving.settings import Server

_SECONDS_BETWEEN_CHECKS = 0.1  # for a signal, while no request comes
_SECONDS_TO_STAND_BACK = 0.01
_SECONDS_TO_FILL_A_BATCH = 0.1  # agents ask again at nearly one time, and a batch is far cheaper than its rows
_SPARE_CONNECTIONS = 256
_OF_OPENAI = re.compile(r"(?:episodes/(?P<episode>.+)/)?v1/(?P<route>.*)")


class HttpFront:
    """`model` names the language model that writes, if there is one."""

    def __init__(
        self, listener: Listener, limits: Server, status: Callable[[], dict[str, Any]], model: str = ""
    ) -> None:
        self._model = model
        self._listener = listener
        self._limits = limits
        self._status = status
        self._arrived: list[Call] = []
        self._batches: queue.SimpleQueue[list[Call]] = queue.SimpleQueue()
        self._is_idle = threading.Event()  # whether the agent's thread waits for requests
        self._is_ready = asyncio.Event()  # from the first `receive` on. Before it, the run is still being restored.
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._is_stopping = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        most = self._limits.max_episodes + _SPARE_CONNECTIONS
        allow_open_files(most + 4 * BACKLOG)  # a backlog is accepted at once, and closed a few turns of the loop later
        protocol: Any = functools.partial(Connection, set(), most)
        config = uvicorn.Config(
            Starlette(routes=[Route("/{route:path}", self._respond, methods=["GET", "POST"])]),
            http=protocol,
            backlog=BACKLOG,
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            limit_concurrency=most + 1,  # which bounds the bodies in memory. It counts the one that it refuses.
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=self._loop.run_until_complete, args=[server.serve([self._listener.socket])])
        thread.start()
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._refuse_the_rest)
            server.should_exit = True
            thread.join()
            self._loop.close()

    def receive(self) -> list[Call]:
        """Returns all the requests that wait, or none after a short time."""
        if not self._is_ready.is_set():
            self._loop.call_soon_threadsafe(self._is_ready.set)
        if self._batches.empty():
            self._is_idle.set()
        try:
            calls = self._batches.get(timeout=_SECONDS_BETWEEN_CHECKS)
        except queue.Empty:
            return []
        if any(isinstance(call.request, ChatTurn) for call in calls):
            time.sleep(_SECONDS_TO_FILL_A_BATCH)
        for _ in range(self._batches.qsize()):
            calls += self._batches.get()
        return calls

    def send(self, calls: list[Call]) -> None:
        if calls:
            self._loop.call_soon_threadsafe(_release, [call.answered for call in calls])

    def _gather(self, counted: int = 0) -> None:
        """Ends a batch when a turn of the loop has brought no new request. A connection adds one at most."""
        if len(self._arrived) > counted:
            self._loop.call_later(0, self._gather, len(self._arrived))  # which runs after that turn's reads
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        """Stands back briefly, because two busy threads that take turns at Python's lock are slower than one."""
        was_idle = self._is_idle.is_set()
        self._is_idle.clear()
        self._batches.put(self._arrived)
        self._arrived = []
        if was_idle:
            self._is_idle.wait(_SECONDS_TO_STAND_BACK)

    def _refuse_the_rest(self) -> None:
        self._is_stopping = True
        self._is_ready.set()
        _release(list(self._unanswered))

    async def _respond(self, request: Request) -> Response:
        of_openai = _OF_OPENAI.fullmatch(request.path_params["route"])
        try:
            self._listener.require_allowed(dict(request.headers.items()))
            if of_openai:
                return await self._answer_as_openai(request, of_openai["episode"], of_openai["route"])
            return JSONResponse(await self._answer(request))
        except Refusal as refusal:
            if of_openai:
                return JSONResponse(*chat_answers.error(refusal))
            return JSONResponse({"error": str(refusal)}, refusal.status)

    async def _answer(self, request: Request) -> dict[str, Any]:
        route = request.path_params["route"]
        if (request.method, route) == ("GET", ""):
            with request.state.connection.waiting_for_us():
                await self._is_ready.wait()
            return self._status()
        if request.method != "POST" or route not in ROUTES:
            raise Refusal(404, f"The routes are GET /, and POST /{', /'.join(ROUTES)}.")
        return await self._from_the_agent(request, parsed(route, await self._body(request)))

    async def _answer_as_openai(self, request: Request, episode: str | None, route: str) -> Response:
        if not self._model:
            raise Refusal(404, "This run chooses among actions, and writes no chat. Use /get_action.")
        if (request.method, route) == ("GET", "models"):
            return JSONResponse(chat_answers.models(self._model))
        if (request.method, route) != ("POST", "chat/completions"):
            raise Refusal(404, "Of OpenAI's routes, this server has POST /v1/chat/completions and GET /v1/models.")
        body = await self._body(request)
        # The openai package counts its tries. So an agent may ask the same twice, and get two replies.
        turn = chat_turn(episode, body, is_first_try=request.headers.get("x-stainless-retry-count") == "0")
        answer = await self._from_the_agent(request, Call(turn, hash((route, body))))
        if turn.parameters.stream:
            return Response(chat_answers.as_events(answer, turn), media_type="text/event-stream")
        return JSONResponse(answer)

    async def _from_the_agent(self, request: Request, call: Call) -> dict[str, Any]:
        if not self._is_stopping:
            call.answered = self._loop.create_future()
            self._unanswered.add(call.answered)
            if not self._arrived:
                self._loop.call_soon(self._gather)
            self._arrived.append(call)
            with request.state.connection.waiting_for_us():
                await call.answered
            self._unanswered.remove(call.answered)
        if isinstance(call.answer, dict):
            return call.answer
        raise call.answer or Refusal(503, "The server is stopping, and has not taken this request.")

    async def _body(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "Send the header 'Content-Type: application/json'.")
        announced = int(request.headers.get("content-length", 0))
        body = bytearray()
        limit = self._limits.max_body_bytes
        if announced <= limit:
            try:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        break
            except ClientDisconnect:
                raise Refusal(400, "The body is incomplete.") from None
        if max(announced, len(body)) > limit:
            raise Refusal(413, f"The body is larger than Server.max_body_bytes, {limit:,}.")
        return bytes(body)


def _release(futures: list[asyncio.Future[Any]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
