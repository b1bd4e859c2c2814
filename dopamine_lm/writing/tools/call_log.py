"""tool_calls.jsonl, by which a continued run knows which calls it may make a second time."""

import contextlib
import json
from collections.abc import Callable, Sequence

from dopamine_lm.errors import warn
from dopamine_lm.lm.chats import Call
from dopamine_lm.runs import files
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils import strict_json


class CallLog:
    """A call is on the disk before it runs, and no resume takes it out again."""

    def __init__(self, folder: RunFolder, steps: Callable[[], int]) -> None:
        self._folder = folder
        self._path = folder.path / "tool_calls.jsonl"
        self._steps = steps

    def add(self, calls: Sequence[Call], trains: bool) -> None:
        place = {"step": self._steps(), "phase": "train" if trains else "eval"}
        lines = [strict_json.dumps(place | call["function"]) + "\n" for call in calls]
        with self._folder.writing():
            files.write_durably(self._path, "".join(lines).encode(), "ab")

    def warn_of_repeats(self, saved: Checkpoint | None) -> None:
        """Of the calls at a checkpoint's own step, only those of an iteration's evaluation came before it."""
        if not self._path.exists():
            return
        steps = saved.manifest["steps"] if saved else 0
        is_evaluated = saved is not None and saved.manifest["ends_iteration"] is not None
        count = 0
        with self._path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a line that a crash has cut
                    call = json.loads(line)
                    is_saved_evaluation = is_evaluated and call["phase"] == "eval" and call["step"] == steps
                    count += call["step"] >= steps and not is_saved_evaluation
        if count:
            warn(
                f"The run goes on from step {steps}, and {count} tool calls had begun since. They may now run again, "
                f"with their side effects. {self._path} lists them."
            )
