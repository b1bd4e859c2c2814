"""Carries messages to one worker, which is a process of this machine or a Ray actor."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any, Protocol

from dopamine_lm.workers.host import Host
from dopamine_lm.workers.notes import BoardNotes, FileNotes, Notes


class Transport(Protocol):
    """The run's end of its link to one worker."""

    notes: Notes

    def send(self, message: bytes) -> None: ...

    def receive(self, seconds: float) -> bytes:
        """Raises EOFError with the reason if the worker has died, and TimeoutError if it gives no answer."""

    def kill(self) -> None: ...


class Process:
    """A worker on this machine, reached through a pipe."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._notes_file = tempfile.TemporaryFile()  # noqa: SIM115  (`kill` closes it)
        self.notes: Notes = FileNotes(self._notes_file.fileno())
        descriptors = (theirs.fileno(), self._notes_file.fileno())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uc", f"from dopamine_lm.workers import host; host.serve{descriptors}"],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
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
        except (OSError, EOFError):
            raise EOFError(self._how_it_ended()) from None
        raise TimeoutError

    def kill(self) -> None:
        with self._connection, self._notes_file, self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _how_it_ended(self) -> str:
        try:
            code = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


class RayActor:
    """Ray ends an actor when the process that made it ends."""

    def __init__(self, ray: Any, board: Any) -> None:
        self._ray = ray
        self.notes: Notes = BoardNotes(board)
        as_actor = ray.remote(num_cpus=1)
        self._actor = as_actor(Host).remote(self.notes)

    def send(self, message: bytes) -> None:
        self._reply = self._actor.call.remote(message)

    def receive(self, seconds: float) -> bytes:
        try:
            return self._ray.get(self._reply, timeout=seconds)
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError from None
        except self._ray.exceptions.RayError as error:
            reason = " ".join(str(error).split())
            raise EOFError(f"Ray says: {reason}") from None

    def kill(self) -> None:
        self._ray.kill(self._actor)
