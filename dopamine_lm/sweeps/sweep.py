"""Submits a sweep's runs, shows their progress, and restarts those whose process dies."""

import concurrent.futures
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.live import Live

from dopamine_lm.errors import UserError, for_terminal, warn
from dopamine_lm.runs.code_record import Versions, code_versions, differing_files
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.progress import plain_console
from dopamine_lm.runs.stopping import StopSignals
from dopamine_lm.sweeps import folder
from dopamine_lm.sweeps.grid import Job, describe
from dopamine_lm.sweeps.pools import Pool
from dopamine_lm.sweeps.status import Status, table

MOST_DEATHS = 3  # a run fails once its process has died this often within one iteration


def run_sweep(base_dir: Path, jobs: Sequence[Job], create_pool: Callable[[], Pool]) -> list[Status]:
    root = RunFolder(base_dir)
    if root.holds_run():
        raise UserError(f"{root.path} is a run's folder. Give the sweep a base_dir of its own.")
    with root.locked(), root.writing():
        statuses = [Status(job, "done" if folder.is_finished(job) else "waiting") for job in jobs]
        with contextlib.closing(create_pool()) as pool, StopSignals() as signals:
            _Sweep(statuses, pool).run(signals)
    _warn_of_mixed_code(jobs)
    if signals.received:
        raise signals.pop_exception()
    return statuses


def _warn_of_mixed_code(jobs: Sequence[Job]) -> None:
    first: dict[str, Versions] = {}  # by point
    edited: set[str] = set()
    for job in jobs:
        if RunFolder(job.folder).checkpoints.any_saved():
            code = code_versions(job.folder)
            first_at_point = first.setdefault(describe(job.point), code)
            first_of_all = next(iter(first.values()))
            edited.update(differing_files(code, first_at_point))
            edited.update(differing_files(code, first_of_all, on_one_task=False))
    if edited:
        warn(f"This sweep's runs differ in their code: {', '.join(sorted(edited))}. See each one's code.json.")


class _Sweep:
    """Follows the runs' attempts in a pool until all have ended, or a stop signal comes."""

    def __init__(self, statuses: list[Status], pool: Pool) -> None:
        self._statuses = statuses
        self._pool = pool
        self._console = plain_console()
        self._attempts: dict[concurrent.futures.Future, Status] = {}
        self._deaths: Counter[tuple[Path, int | None]] = Counter()  # by run and its last logged step

    def run(self, signals: StopSignals) -> None:
        for status in self._statuses:
            if signals.received:
                return
            if status.state == "done":
                status.refresh()
            else:
                folder.enrol(status.job)
                self._submit(status)
        with Live(console=self._console, auto_refresh=False, redirect_stdout=False) as live:
            while self._attempts and not signals.received:
                ended, _ = concurrent.futures.wait(self._attempts, 1, concurrent.futures.FIRST_COMPLETED)
                for future, status in list(self._attempts.items()):
                    before = status.cells()
                    status.refresh()
                    if future in ended:
                        self._end(future)
                    if status.cells() != before and not self._console.is_terminal:  # a log file cannot show the table
                        self._console.print("  ".join(status.cells()).strip())
                most_rows = max(self._console.height - 4, 1)
                live.update(table(self._statuses, most_rows), refresh=True)
            if not signals.received:
                live.update(table(self._statuses, len(self._statuses)))
        if not self._console.is_terminal:
            self._console.line()

    def _submit(self, status: Status) -> None:
        status.wait()
        future = self._pool.submit(status.job)
        self._attempts[future] = status

    def _end(self, future: concurrent.futures.Future) -> None:
        status = self._attempts.pop(future)
        job = status.job
        ending = self._pool.ending(future)
        status.reason = ending.reason
        place = (job.folder, status.newest.get("steps"))
        if ending.kind == "died":
            self._deaths[place] += 1
        if ending.kind == "done":
            folder.mark_finished(job)
            status.state = "done"
        elif ending.kind == "died" and self._deaths[place] < MOST_DEATHS:
            self._console.print(f"{job.folder}: {status.reason} It continues from its checkpoint.")
            status.restarts += 1
            self._submit(status)
        else:
            self._console.print(for_terminal(f"{job.folder} failed: {status.reason}"))
            status.state = "failed"
