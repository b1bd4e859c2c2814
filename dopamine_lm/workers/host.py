"""The worker's side: it runs the functions that it is sent, on objects that it keeps between them.

Messages are pickled, and pass only between a run and its own workers. None is stored.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError, described


class Reply(NamedTuple):
    result: Any
    warnings: list[str]
    failure: tuple[type[Exception], str, str] | None = None  # the error to raise, its message, and the traceback


class Host:
    def __init__(self) -> None:
        self._objects: dict[Any, Any] = {}
        self._warnings: list[str] = []
        show = warnings.showwarning

        def pass_ours_on(message: Any, category: type[Warning], *others: Any, **more: Any) -> None:
            if category is RunWarning:
                self._warnings.append(str(message))
            else:
                show(message, category, *others, **more)

        warnings.showwarning = pass_ours_on

    def call(self, message: bytes) -> bytes:
        try:
            function, arguments = pickle.loads(message)
            reply = cloudpickle.dumps(Reply(function(self._objects, *arguments), self._warnings))
        except Exception as error:
            is_ours = isinstance(error, UserError | EnvironmentCrash)
            kind = next(each for each in type(error).__mro__ if each.__name__ != "ExceptionProxy")  # gin adds those
            text = "".join(traceback.format_exception((is_ours and error.__cause__) or error))
            failure = (kind, str(error)) if is_ours else (EnvironmentCrash, f"A worker raised {described(error)}")
            reply = cloudpickle.dumps(Reply(None, self._warnings, (*failure, text)))
        self._warnings = []
        return reply


def serve(descriptor: int) -> None:
    """The main function of a worker process."""
    threading.Thread(target=_end_with_the_run, daemon=True).start()
    connection, host = Connection(descriptor), Host()
    while True:
        try:
            connection.send_bytes(host.call(connection.recv_bytes()))
        except (EOFError, OSError):
            _end_with_the_run()


def _end_with_the_run() -> None:
    """Standard input closes when the run ends or dies. The group holds any simulator that an environment started."""
    os.read(0, 1)
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)
