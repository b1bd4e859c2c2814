"""A run's workers. One that dies is replaced, and one that hangs is named."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from dopamine_lm.config import state, user_code
from dopamine_lm.errors import EnvironmentCrash, UserError, import_extra, warn
from dopamine_lm.workers.cluster import connect_to_ray
from dopamine_lm.workers.transports import Process, RayActor, Transport

_MOST_DEATHS = 3  # in answer to one call
_SECONDS_TO_START = 120


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, as text."""


class Worker:
    """Runs `function(objects, *arguments)`, where `objects` is a dict that lasts as long as the worker's process."""

    def __init__(self, name: str, new_transport: Callable[[], Transport], timeout: float) -> None:
        self.name, self._new_transport, self._timeout = name, new_transport, timeout
        self.rebuilders: list[Callable[[], None]] = []  # each puts an object back, in a replacement
        self.is_busy = False
        self._transport, self._is_new, self._is_rebuilding = new_transport(), True, False

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._message, self.is_busy = pickle.dumps((function, arguments)), True
        self._transport.send(self._message)

    def finish(self, doing: str) -> Any:
        """Waits for the result. `doing` names the work in a message."""
        message = self._message
        for deaths in range(_MOST_DEATHS):
            try:
                if deaths:
                    self._replace()
                    self._transport.send(message)
                return self._result(doing)
            except EOFError:
                if self._is_rebuilding:
                    raise
                warn(f"{self.name} died while {doing}. A new one takes over.")
        self.is_busy = True
        raise EnvironmentCrash(f"{self.name} died {_MOST_DEATHS} times in a row while {doing}.")

    def kill(self) -> None:
        self._transport.kill()

    def _replace(self) -> None:
        self.kill()
        self._transport, self._is_new, self._is_rebuilding = self._new_transport(), True, True
        try:
            for rebuild in self.rebuilders:
                rebuild()
        finally:
            self._is_rebuilding, self.is_busy = False, True

    def _result(self, doing: str) -> Any:
        seconds = self._timeout + _SECONDS_TO_START * self._is_new
        try:
            reply = pickle.loads(self._transport.receive(seconds))
        except TimeoutError:
            raise EnvironmentCrash(
                f"{self.name} has given no answer for {seconds:g} s while {doing} (Runner.worker_timeout)."
            ) from None
        self._is_new = self.is_busy = False
        for message in reply.warnings:
            warn(message)
        if reply.failure:
            kind, message, traceback = reply.failure
            raise kind(message) from WorkerTraceback(f"in {self.name.lower()}\n{traceback}")
        return reply.result


@contextlib.contextmanager
def started_workers(count: int, ray_address: str | None, timeout: float) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as resources:
        new_transport: Callable[[], Transport] = Process
        if ray_address:
            new_transport = functools.partial(RayActor, _ray(ray_address, count, resources))
        workers = []
        for number in range(count):
            workers.append(Worker(f"Worker {number}", new_transport, timeout))
            resources.callback(workers[-1].kill)
        yield workers


def shares(items: int, workers: int) -> list[range]:
    """Splits the items evenly among as many workers as get one."""
    count = min(items, workers)
    return [range(index * items // count, (index + 1) * items // count) for index in range(count)]


def _ray(address: str, count: int, resources: contextlib.ExitStack) -> Any:
    origin = state.origins.get(("", "dopamine_lm.Runner", "ray_address"))
    if user_code.only_modules.get() is not None and origin and origin.implied:
        raise UserError(
            f"This run names the Ray cluster {address}, which could run code here. {user_code.TRUST_ADVICE}"
        )
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        resources.callback(connect_to_ray(address).shutdown)
    elif address not in ("auto", ray.get_runtime_context().gcs_address):
        raise UserError(
            "This process is connected to Ray already. Set Runner.ray_address = 'auto' to use that cluster."
        )
    if (cpus := ray.cluster_resources().get("CPU", 0)) < count:
        warn(f"Each of the {count} workers needs a CPU, and the Ray cluster has {cpus:g}. They wait for more nodes.")
    return ray
