"""Runs one attempt at one run in a subprocess. The local pool's threads and Ray's workers both call `attempt`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal, NamedTuple

from dopamine_lm.errors import UserError
from dopamine_lm.sweeps import folder
from dopamine_lm.sweeps.grid import Job, digest_of

_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
SECONDS_TO_SAVE = 300  # how long to wait for a run's checkpoint after telling it to stop


class Ending(NamedTuple):
    """How an attempt ended."""

    kind: Literal["done", "failed", "died"]  # only a run that died is tried again
    reason: str = ""


def attempt(
    job: Job, threads: int, working_dir: Path, stop: threading.Event | None = None, gpus: str | None = None
) -> Ending:
    """Trains the job in a subprocess. Ray passes no `stop`: it raises KeyboardInterrupt here, or kills the worker.

    Args:
        gpus: the subprocess's CUDA_VISIBLE_DEVICES. With None, it inherits ours.
    """
    if not (folder.is_enrolled(job) and working_dir.is_dir()):
        missing = working_dir if folder.is_enrolled(job) else job.folder
        return Ending("failed", f"{socket.gethostname()} cannot see {missing}. Every node needs it at that path.")
    os.chdir(working_dir)
    with contextlib.suppress(UserError):  # the training process reports errors in the gin files
        if digest_of(job.gin_files, job.gin_bindings) != job.digest:
            return Ending("failed", "Its gin files have changed since the sweep began.")
    command = [sys.executable, "-m", "dopamine_lm.cli.sweep_run", str(job.folder), f"--seed={job.seed}"]
    command += [f"--gin_files={name}" for name in job.gin_files]
    command += [f"--gin_bindings={binding}" for binding in job.gin_bindings]
    if stop is None and os.name == "posix":  # an exiting Ray worker kills its children, but not grandchildren
        command = ["sh", "-c", '"$@"; exit $?', "sh", *command]
    variables = {**os.environ, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    if gpus is not None:
        variables["CUDA_VISIBLE_DEVICES"] = gpus
    with (job.folder / folder.LOG).open("a+", encoding="utf-8", errors="replace") as log:
        place = f"GPU {gpus} of {socket.gethostname()}" if gpus else socket.gethostname()
        print(f"Starting on {place}, with {threads} thread(s).", file=log, flush=True)
        began_at = log.tell()
        # start_new_session keeps the terminal's Ctrl-C from the subprocess, so it is told to stop only once, by us.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
        ) as process:
            _wait(process, stop)  # leaving the block closes the pipe, and waits for the save
        log.seek(began_at)
        return _ending(process.returncode, log.read())


def _wait(process: subprocess.Popen, stop: threading.Event | None) -> None:
    if stop is None:  # a Ray that was started in a shell's background ignores SIGINT, by which it cancels tasks
        signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while process.poll() is None and not (stop and stop.is_set()):
            time.sleep(0.2)


def _ending(status: int, output: str) -> Ending:
    if status == 0:
        return Ending("done")
    if status < 0 or status > 128:
        return Ending("died", f"Its process was ended by signal {abs(status) % 128}.")
    _, is_ours, message = f"\n{output}".rpartition("\nError: ")
    if is_ours:
        return Ending("failed", message.strip())
    last_line = output.strip().rpartition("\n")[2]
    return Ending("failed", last_line)
