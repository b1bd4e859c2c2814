"""The files that a sweep adds to each run folder: a log, and a record of the run's grid point and completion."""

import json
from pathlib import Path

from dopamine_lm.errors import UserError
from dopamine_lm.runs import files
from dopamine_lm.runs.checkpoint import FORMAT_VERSION
from dopamine_lm.sweeps.grid import Job, Point

LOG = "sweep.log"
_RECORD = "sweep.json"


def enrol(job: Job) -> None:
    """Creates a run's folder and marks the run unfinished. Call it only while no process is training there."""
    job.folder.mkdir(parents=True, exist_ok=True)
    _write(job, finished=None)


def is_enrolled(job: Job) -> bool:
    return (job.folder / _RECORD).is_file()


def mark_finished(job: Job) -> None:
    _write(job, finished=job.digest)


def is_finished(job: Job) -> bool:
    return _read(job.folder).get("finished") == job.digest


def point_of(run: Path) -> Point | None:
    """Returns the run's grid point, or None if the run is not part of a sweep."""
    return _read(run).get("point")


def _write(job: Job, finished: str | None) -> None:
    record = {"format_version": FORMAT_VERSION, "point": job.point, "finished": finished}
    files.replace_atomically(job.folder / _RECORD, json.dumps(record).encode())


def _read(run: Path) -> dict:
    try:
        return dict(json.loads((run / _RECORD).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UserError(f"{run / _RECORD} is damaged. Remove it, and start the sweep again.") from None
