"""The worker's side: it runs the functions that it is sent, on objects that it keeps between them.

Messages are pickled, and pass only between a run and its own workers. None is stored.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError, described
from dopamine_lm.workers.notes import FileNotes, Notes

_SECONDS_BETWEEN_NOTES = 0.05  # so that a fast environment leaves none

Failure = tuple[type[Exception], str, str]  # the error to raise, its message, and the traceback


class Reply(NamedTuple):
    """A worker's answer to one message."""

    result: Any
    warnings: list[str]
    has_notes: bool
    failure: Failure | None = None


class Host:
    """Each function gets it as the first argument. One that calls the user's code more than once reports each call."""

    def __init__(self, notes: Notes) -> None:
        self.objects: dict[Any, Any] = {}  # they last as long as the process
        self._notes = notes
        self._has_notes = False
        self._heard_at = 0.0
        self._warnings: list[str] = []
        show = warnings.showwarning

        def pass_ours_on(message: Any, category: type[Warning], *others: Any, **more: Any) -> None:
            if category is RunWarning:
                self._warnings.append(str(message))
            else:
                show(message, category, *others, **more)

        warnings.showwarning = pass_ours_on

    def report_progress(self) -> None:
        """Says that a call has returned, so that the next has the whole time limit."""
        if time.monotonic() - self._heard_at > _SECONDS_BETWEEN_NOTES:
            self.report_results({})

    def report_results(self, results: dict[int, Any]) -> None:
        """Also keeps these results, so that their calls are not made again if this worker dies."""
        self._notes.add(cloudpickle.dumps(results))
        self._has_notes = True
        self._heard_at = time.monotonic()

    def call(self, message: bytes) -> bytes:
        self._has_notes = False
        self._heard_at = time.monotonic()
        try:
            function, arguments = pickle.loads(message)
            result = function(self, *arguments)
            reply = cloudpickle.dumps(Reply(result, self._warnings, self._has_notes))
        except Exception as error:
            failure = _failure_of(error)
            reply = cloudpickle.dumps(Reply(None, self._warnings, self._has_notes, failure))
        self._warnings = []
        return reply


def _failure_of(error: Exception) -> Failure:
    if not isinstance(error, UserError | EnvironmentCrash):
        text = "".join(traceback.format_exception(error))
        return EnvironmentCrash, f"A worker raised {described(error)}", text
    kind = next(each for each in type(error).__mro__ if each.__name__ != "ExceptionProxy")  # gin adds those
    text = "".join(traceback.format_exception(error.__cause__ or error))
    return kind, str(error), text


def serve(pipe: int, notes_file: int) -> None:
    """The main function of a worker process."""
    threading.Thread(target=_end_with_the_run, daemon=True).start()
    connection = Connection(pipe)
    host = Host(FileNotes(notes_file))
    while True:
        try:
            message = connection.recv_bytes()
            connection.send_bytes(host.call(message))
        except (EOFError, OSError):
            _end_with_the_run()


def _end_with_the_run() -> None:
    """Standard input closes when the run ends or dies. The group holds any simulator that an environment started."""
    os.read(0, 1)
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)
