"""A run folder: its format version, its lock and its config.gin."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dopamine_lm.config import statements
from dopamine_lm.errors import UserError
from dopamine_lm.runs import files, migrate
from dopamine_lm.runs.checkpoint import FORMAT_VERSION, Checkpoint
from dopamine_lm.runs.checkpoints import Checkpoints

_CONFIG_HEADER = "# The settings that took effect in this run.\n\n"


class RunFolder:
    """The files of one run, which need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.gin"
        self.metrics_file = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.lock_file = self.path / ".lock"
        self._format_file = self.path / "format.json"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if not folder.holds_run():
            raise UserError(f"There is no run in {folder.path}: it has no format.json.")
        return folder

    def holds_run(self) -> bool:
        """Also refuses a run whose format this release cannot read."""
        return self._versions() is not None

    @property
    def began_in(self) -> int:
        """The format that the run began in."""
        versions = self._versions()
        if versions is None or not self.checkpoints.any_saved():
            return FORMAT_VERSION
        _, began_in = versions
        return began_in

    def policy(self, which: str | int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the manifest and the stored weights of 'latest', 'best' or an iteration."""
        manifest, weights = self.checkpoints.policy(which)
        return migrate.manifest(manifest, self.began_in), weights

    def upgrade_format(self) -> None:
        """Call before a save, so that an earlier release refuses the new checkpoint instead of misreading it."""
        version, began_in = self._versions() or (None, FORMAT_VERSION)
        if version != FORMAT_VERSION:
            content = json.dumps({"format_version": FORMAT_VERSION, "began_in": began_in})
            files.replace_atomically(self._format_file, content.encode())

    def _versions(self) -> tuple[int, int] | None:
        """Returns the run's format, and the format that it began in."""
        if not self._format_file.is_file():
            return None
        try:
            content = json.loads(self._format_file.read_bytes())
            version = int(content["format_version"])
            began_in = int(content.get("began_in", version))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise UserError(
                f'{self._format_file} is damaged. This release writes it as {{"format_version": {FORMAT_VERSION}}}.'
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {version}, which is newer than the {FORMAT_VERSION} "
                "that this release reads. Upgrade dopamine_lm."
            )
        return version, began_in

    def resume(self) -> Checkpoint | None:
        """Returns the checkpoint to continue from. None means that nothing was ever saved here."""
        if self.checkpoints.any_saved():
            return migrate.checkpoint(self.checkpoints.resume(), self.began_in)
        if self.metrics_file.exists() and self.metrics_file.stat().st_size:
            raise UserError(
                f"{self.path} has metrics and no checkpoint, so it cannot be continued, and we will not restart it "
                "from zero. Restore its checkpoints folder, or use a new base_dir."
            )
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for this process. The system frees the lock when the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.lock_file).acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"{self.path} is in use by another process. Stop it, or use another base_dir.") from None
        except OSError as error:
            raise UserError(f"{self.path} cannot be the base_dir: {error.strerror}.") from None
        with lock:
            yield

    def require_ours(self) -> None:
        if self.holds_run():
            return
        ours = ("config.gin", "metrics.jsonl", "checkpoints", "samples.jsonl", "code.json")
        foreign = [name for name in ours if (self.path / name).exists()]
        if foreign:
            raise UserError(
                f"{self.path} has {' and '.join(foreign)} but no format.json, so it is not a run of ours "
                "and we will not write over it. Use another base_dir."
            )

    def read_config(self) -> list[statements.Statement]:
        if not self.config_file.is_file():
            raise UserError(f"{self.config_file} is missing. Running the run's train command again restores it.")
        return list(statements.read_file(self.config_file))

    def write_config(self, gin_text: str) -> None:
        with self.writing():
            if not self.checkpoints.any_saved():
                content = json.dumps({"format_version": FORMAT_VERSION})
                files.replace_atomically(self._format_file, content.encode())
            files.replace_atomically(self.config_file, (_CONFIG_HEADER + gin_text).encode())

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Writing to {self.path} failed: {error.strerror or error}. What was saved before is intact. "
                "Mend that, and run the same command again to continue."
            ) from error


def runs_in(root: Path) -> Iterator[Path]:
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        subfolders.sort()
        if RunFolder(folder).holds_run():
            subfolders.clear()
            yield Path(folder)
