"""samples.jsonl, a line for each scored sample of a run that writes text."""

from collections.abc import Iterable
from typing import Any

from dopamine_lm.errors import warn
from dopamine_lm.runs import files
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils import strict_json

SampleLine = dict[str, Any]


class SampleLog:
    """A checkpoint holds the file's length. What lies past that is cut off, because the run will write it again."""

    def __init__(self, folder: RunFolder, every: int | None) -> None:
        self._path = folder.path / "samples.jsonl"
        self._every = every
        self._bytes = 0
        self._count = 0

    def match(self) -> None:
        found = self._path.stat().st_size if self._path.exists() else 0
        if found > self._bytes:
            with self._path.open("r+b") as file:
                file.truncate(self._bytes)
        elif found < self._bytes:
            warn(f"{self._path} has lost samples since the checkpoint. The new ones are added to what is left.")
            self._bytes = found

    def append(self, samples: Iterable[SampleLine]) -> None:
        lines = []
        for sample in samples:
            if self._every and self._count % self._every == 0:
                lines.append(strict_json.dumps(sample) + "\n")
            self._count += 1
        if lines:
            content = "".join(lines).encode()
            files.write_durably(self._path, content, "ab")
            self._bytes += len(content)

    def state(self) -> list[int]:
        return [self._bytes, self._count]

    def restore(self, state: list[int]) -> None:
        self._bytes, self._count = state
