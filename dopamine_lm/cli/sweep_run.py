"""The process of one run of a sweep: `dopamine-lm train`, which also stops when the sweep does."""

import contextlib
import os
import signal
import sys
import threading

import filelock

from dopamine_lm import cli
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.sweeps.worker import SECONDS_TO_SAVE


def _stop_with_the_parent() -> None:
    """The pipe closes when the sweep stops or dies, and the run then saves as at any SIGTERM."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train(base_dir: str, *flags: str) -> int:
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    lock = filelock.FileLock(RunFolder(base_dir).lock_file, SECONDS_TO_SAVE)
    with contextlib.suppress(filelock.Timeout), lock:  # waits for an earlier attempt that is still saving
        pass
    return cli.main(["train", f"--base_dir={base_dir}", *flags])


if __name__ == "__main__":
    sys.exit(_train(*sys.argv[1:]))
