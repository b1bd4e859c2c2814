"""Carries messages to one worker, which is a process of this machine or a Ray actor."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from typing import Any, Protocol

from dopamine_lm.workers.host import Host


class Transport(Protocol):
    def send(self, message: bytes) -> None: ...

    def receive(self, seconds: float) -> bytes:
        """Raises EOFError if the worker has died, and TimeoutError if it gives no answer."""

    def kill(self) -> None: ...


class Process:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uc", f"from dopamine_lm.workers import host; host.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that Ctrl-C reaches the run alone, which then saves
            )

    def send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self._connection.send_bytes(message)

    def receive(self, seconds: float) -> bytes:
        try:
            if self._connection.poll(seconds):
                return self._connection.recv_bytes()
        except OSError:
            raise EOFError from None
        raise TimeoutError

    def kill(self) -> None:
        with self._connection, self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class RayActor:
    """Ray ends an actor when the process that made it ends."""

    def __init__(self, ray: Any) -> None:
        self._ray, self._actor = ray, ray.remote(num_cpus=1)(Host).remote()

    def send(self, message: bytes) -> None:
        self._reply = self._actor.call.remote(message)

    def receive(self, seconds: float) -> bytes:
        try:
            return self._ray.get(self._reply, timeout=seconds)
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError from None
        except self._ray.exceptions.RayError:
            raise EOFError from None

    def kill(self) -> None:
        self._ray.kill(self._actor)
