"""A run's workers. One that dies is replaced, and one that hangs is named."""

import contextlib
import dataclasses
import functools
import logging
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from dopamine_lm.config import state, user_code
from dopamine_lm.errors import EnvironmentCrash, UserError, import_extra, warn
from dopamine_lm.workers.notes import Board
from dopamine_lm.workers.transports import Process, RayActor, Transport

_MOST_DEATHS = 3  # in answer to one call
_SECONDS_TO_START = 120
_SECONDS_BETWEEN_LOOKS = 1.0  # at a busy worker's notes


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, as text."""


@dataclasses.dataclass
class _Job:
    """What a worker has been asked to do, kept so that its replacement can be asked again."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    calls: dict[int, Any] | None = None  # for `start_calls`, those that are still to be made
    saved: dict[int, Any] = dataclasses.field(default_factory=dict)  # the results of workers that have died

    def message(self) -> bytes:
        arguments = self.arguments if self.calls is None else (self.calls, *self.arguments)
        return pickle.dumps((self.function, arguments))

    def take(self, results: dict[int, Any]) -> None:
        self.saved |= results
        if self.calls:
            self.calls = {number: call for number, call in self.calls.items() if number not in results}


class Worker:
    """Runs `function(host, *arguments)` in its `Host`. The time limit is for each call that the function reports."""

    def __init__(self, name: str, new_transport: Callable[[], Transport], timeout: float) -> None:
        self.name = name
        self.rebuilders: list[Callable[[], None]] = []  # each puts an object back, in a replacement
        self.is_busy = False
        self._new_transport = new_transport
        self._timeout = timeout
        self._transport = new_transport()
        self._is_new = True
        self._is_rebuilding = False

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._send(_Job(function, arguments))

    def start_calls(self, function: Callable[..., Any], calls: dict[int, Any], *arguments: Any) -> None:
        """Starts `function(host, calls, *arguments)`, which reports each call's result, and returns all by number.

        If the worker dies, the next gets only the calls that have no result yet.
        """
        self._send(_Job(function, arguments, dict(calls)))

    def finish(self, doing: str) -> Any:
        """Waits for the result. `doing` names the work in a message."""
        job = self._job
        deaths = 0
        while True:
            try:
                if deaths:
                    self._replace()
                    self._send(job)
                result = self._result(doing)
                return result if job.calls is None else job.saved | result
            except EOFError as death:
                if self._is_rebuilding:
                    raise
                saved = self._reported_results()
                job.take(saved)
                deaths = 1 if saved else deaths + 1
                if deaths == _MOST_DEATHS:
                    raise EnvironmentCrash(
                        f"{self.name} died {deaths} times in a row while {doing} ({death})."
                    ) from None
                warn(f"{self.name} died while {doing} ({death}). A new one takes over.")

    def kill(self) -> None:
        self._transport.kill()

    def _send(self, job: _Job) -> None:
        self._job = job
        self.is_busy = True
        self._transport.send(job.message())

    def _reported_results(self) -> dict[int, Any]:
        results: dict[int, Any] = {}
        for note in self._transport.notes.read():
            results |= pickle.loads(note)
        return results

    def _replace(self) -> None:
        self.kill()
        self._transport = self._new_transport()
        self._is_new = True
        self._is_rebuilding = True
        try:
            for rebuild in self.rebuilders:
                rebuild()
        finally:
            self._is_rebuilding = False
            self.is_busy = True

    def _result(self, doing: str) -> Any:
        reply = pickle.loads(self._receive(doing))
        if reply.has_notes:
            self._transport.notes.clear()
        self._is_new = False
        self.is_busy = False
        for message in reply.warnings:
            warn(message)
        if reply.failure:
            kind, message, traceback = reply.failure
            raise kind(message) from WorkerTraceback(f"in {self.name.lower()}\n{traceback}")
        return reply.result

    def _receive(self, doing: str) -> bytes:
        """Waits for as long as new notes come within the time limit."""
        limit = self._timeout
        if self._is_new:
            limit += _SECONDS_TO_START
        deadline = time.monotonic() + limit
        seen = 0
        while True:
            with contextlib.suppress(TimeoutError):
                return self._transport.receive(min(limit, _SECONDS_BETWEEN_LOOKS))
            count = len(self._transport.notes.read())
            if count > seen:
                seen = count
                deadline = time.monotonic() + limit
            elif time.monotonic() >= deadline:
                raise EnvironmentCrash(
                    f"{self.name} has given no answer for {limit:g} s while {doing} (Runner.worker_timeout)."
                )


@contextlib.contextmanager
def started_workers(count: int, ray_address: str | None, timeout: float) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as resources:
        new_transport: Callable[[], Transport] = Process
        if ray_address:
            ray = _ray(ray_address, count, resources)
            as_actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
            board = as_actor(Board).remote()
            resources.callback(ray.kill, board)
            new_transport = functools.partial(RayActor, ray, board)
        workers = []
        for number in range(count):
            worker = Worker(f"Worker {number}", new_transport, timeout)
            workers.append(worker)
            resources.callback(worker.kill)
        yield workers


def shares(items: int, workers: int) -> list[range]:
    """Splits the items evenly among as many workers as get one."""
    count = min(items, workers)
    return [range(index * items // count, (index + 1) * items // count) for index in range(count)]


def connect_to_ray(address: str) -> Any:
    """Connects this process to a cluster, and returns the module `ray`."""
    ray = import_extra("ray", "ray")
    try:
        target = urlsplit(f"//{address}")
        if target.port:  # Ray would retry a mistyped address for many minutes
            socket.create_connection((target.hostname, target.port), timeout=30).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot connect to Ray at {address}: {error}") from None
    return ray


def _ray(address: str, count: int, resources: contextlib.ExitStack) -> Any:
    origin = state.origins.get(("", "dopamine_lm.Runner", "ray_address"))
    if user_code.only_modules.get() is not None and origin and origin.implied:
        raise UserError(
            f"This run names the Ray cluster {address}, which could run code here. {user_code.TRUST_ADVICE}"
        )
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        connect_to_ray(address)
        resources.callback(ray.shutdown)
    elif address not in ("auto", ray.get_runtime_context().gcs_address):
        raise UserError(
            "This process is connected to Ray already. Set Runner.ray_address = 'auto' to use that cluster."
        )
    cpus = ray.cluster_resources().get("CPU", 0)
    if cpus < count:
        warn(f"Each of the {count} workers needs a CPU, and the Ray cluster has {cpus:g}. They wait for more nodes.")
    return ray
