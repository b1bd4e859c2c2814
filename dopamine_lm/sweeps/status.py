"""The status of each run of a sweep, and the table that shows it."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from rich.table import Table
from rich.text import Text

from dopamine_lm.errors import UserError
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.runs.metrics import Metrics, read_metrics
from dopamine_lm.sweeps import folder
from dopamine_lm.sweeps.grid import Job, describe

State = Literal["failed", "running", "waiting", "done"]
_COLOURS = {"failed": "red", "running": "cyan", "waiting": "dim", "done": "green"}  # in the order of their rows


@dataclasses.dataclass
class Status:
    """How far one run of a sweep is."""

    job: Job
    state: State = "waiting"
    reason: str = ""  # why the last attempt failed or died
    restarts: int = 0
    newest: Metrics = dataclasses.field(default_factory=dict)
    _log_size: int = 0

    def wait(self) -> None:
        self._log_size = self._current_log_size()
        self.state = "waiting"

    def refresh(self) -> None:
        """Updates the status from the run's folder, the only thing that a run on another machine shares with us."""
        if self.state == "waiting" and self._current_log_size() > self._log_size:
            self.state = "running"
        if self.state != "waiting":
            with contextlib.suppress(UserError):  # the run repairs a damaged metrics file when it resumes
                rows = read_metrics(RunFolder(self.job.folder))
                self.newest = rows[-1] if rows else {}

    def summary(self) -> dict[str, object]:
        summary: dict[str, object] = {
            "base_dir": str(self.job.folder),
            "point": self.job.point,
            "seed": self.job.seed,
            "status": self.state,
            "restarts": self.restarts,
            **{name: self.newest.get(name) for name in ("steps", "train_return", "eval_return")},
        }
        if self.state == "failed":
            summary["error"] = self.reason
        return summary

    def cells(self) -> list[str]:
        steps = self.newest.get("steps")
        score = self.newest.get("eval_estimated_return", self.newest.get("eval_return"))
        return [
            describe(self.job.point),
            str(self.job.seed),
            f"{self.state} (restart {self.restarts})" if self.restarts else self.state,
            "" if steps is None else f"{steps:,}",
            "" if score is None else f"{score:.5g}",
        ]

    def _current_log_size(self) -> int:
        log = self.job.folder / folder.LOG
        return log.stat().st_size if log.exists() else 0


def table(statuses: Sequence[Status], most_rows: int) -> Table:
    counts = Counter(status.state for status in statuses)
    caption = ", ".join(f"{count} {state}" for state, count in counts.items())
    shown = Table("Run", "Seed", "Status", "Steps", "Eval return", caption=caption, box=None, caption_justify="left")
    if len(statuses) > most_rows:
        order = list(_COLOURS)
        ranked = sorted(statuses, key=lambda status: order.index(status.state))
        statuses = ranked[:most_rows]
    for status in statuses:
        shown.add_row(*map(Text, status.cells()), style=_COLOURS[status.state])
    return shown
