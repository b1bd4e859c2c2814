"""The checkpoints/ folder: finding a usable checkpoint, adding one atomically, and dropping old ones."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import lz4.frame
import numpy as np
import safetensors.numpy

from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs import files
from dopamine_lm.runs.checkpoint import (
    FORMAT_VERSION,
    MANIFEST,
    POLICY,
    TRAINING,
    Checkpoint,
    Chunks,
    Damaged,
    checksum,
    sealed,
)

T = TypeVar("T")

_REPLAY = "replay"
_OWN_FILE = re.compile(rf"(\d+|{_REPLAY})/\w[\w.-]*")  # the only paths that a manifest may ask to delete
_BEFORE_THE_FIRST: dict[str, Any] = {"chunks": {}, "best": None, "kept": [], "needs": [], "guards": []}


class Checkpoints:
    """A run's checkpoints, which share the chunks of replay that have not changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._previous = _BEFORE_THE_FIRST  # the manifest last saved or resumed from

    @property
    def saved_chunks(self) -> Iterable[str]:
        return list(self._previous["chunks"])

    def any_saved(self) -> bool:
        if self._folders():
            return True
        chunks = self._root.glob(f"{_REPLAY}/*")
        writers = (chunk.name.split("-")[0] for chunk in chunks)  # the checkpoint that wrote each
        return any(not self._partial(name).exists() for name in writers)

    def policy(self, which: str | int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the manifest and the weights of 'latest', 'best' or an iteration."""
        choice = str(which).lower()
        if choice == "latest":
            return self._newest_usable(lambda checkpoint: (checkpoint.manifest, checkpoint.policy()))
        try:
            checkpoint = self._best() if choice == "best" else self._of_iteration(choice)
            return checkpoint.manifest, checkpoint.policy()
        except Damaged as error:
            raise UserError(f"The checkpoint {which!r} is damaged: {error}.") from None

    def resume(self) -> Checkpoint:
        """Returns the newest intact checkpoint, and makes it the predecessor of the next one saved."""
        checkpoint = self._newest_usable(Checkpoint.verified)
        self._previous = checkpoint.manifest
        return checkpoint

    def save(
        self,
        about: dict[str, Any],
        policy: dict[str, np.ndarray],
        training: dict[str, Any],
        chunks: Chunks,
        score: float | None = None,
        keep: bool = False,
    ) -> None:
        """Adds a checkpoint. Its policy survives pruning if `keep` is set, or while `score` is the best so far."""
        previous = self._previous
        newest = max((int(folder.name) for folder in self._folders()), default=0)
        name = f"{newest + 1:06d}"
        self._discard_unfinished()
        self._delete(previous.get("drops", []))  # in case the last process ended before deleting them
        try:
            self._partial(name).mkdir(parents=True)
            manifest: dict[str, Any] = about | {"format_version": FORMAT_VERSION}
            manifest |= self._write_files(name, policy, training, chunks)
            manifest |= _retention(name, manifest["checksums"], previous, score, keep)
            files.write_durably(self._partial(name) / MANIFEST, sealed(manifest))
            files.sync_folder(self._partial(name))
            self._partial(name).rename(self._root / name)  # this atomic rename commits the checkpoint
            files.sync_folder(self._root)
        except OSError:
            with contextlib.suppress(OSError):
                self._discard_unfinished()  # gives a full disk its space back
            raise
        self._previous = manifest
        self._delete(manifest["drops"])

    def _write_files(
        self, name: str, policy: dict[str, np.ndarray], training: dict[str, Any], chunks: Chunks
    ) -> dict[str, Any]:
        checksums = {}
        chunk_paths = {}
        contents = {POLICY: safetensors.numpy.save(policy), TRAINING: files.pack(training)}
        for file, content in contents.items():
            files.write_durably(self._partial(name) / file, content)
            checksums[f"{name}/{file}"] = checksum(content)
        (self._root / _REPLAY).mkdir(exist_ok=True)
        for chunk, rows in chunks.items():
            path = self._previous["chunks"].get(chunk)
            if path:
                checksums[path] = self._previous["checksums"][path]
            else:
                path = f"{_REPLAY}/{name}-{chunk}.lz4"
                content = lz4.frame.compress(files.pack(rows()))
                files.write_durably(self._root / path, content)
                checksums[path] = checksum(content)
            chunk_paths[chunk] = path
        files.sync_folder(self._root / _REPLAY)
        return {"checksums": checksums, "chunks": chunk_paths}

    def _folders(self) -> list[Path]:
        """Returns the checkpoint folders, newest first."""
        numbered = [path for path in self._root.glob("*") if path.name.isdecimal()]
        return sorted(numbered, key=lambda path: -int(path.name))

    def _partial(self, name: str) -> Path:
        return self._root / f"{name}{files.PARTIAL}"

    def _newest_usable(self, read: Callable[[Checkpoint], T]) -> T:
        faults = []
        for folder in self._folders():
            try:
                checkpoint = Checkpoint(folder)
                result = read(checkpoint)
            except Damaged as error:
                faults.append(str(error))
                continue
            if faults:
                warn(
                    f"The newest checkpoint is damaged ({'; '.join(faults)}), and is left in place. "
                    f"Falling back to {folder}, from step {checkpoint.manifest['steps']}."
                )
            return result
        if not faults:
            raise UserError(f"There is no checkpoint in {self._root}.")
        raise UserError(
            f"No checkpoint in {self._root} is usable: {'; '.join(dict.fromkeys(faults[:2]))}. Nothing was changed. "
            "Restore the files from a copy, or start a new run from weights that are intact, with Runner.init_from."
        )

    def _best(self) -> Checkpoint:
        best = self._newest_usable(lambda checkpoint: checkpoint.manifest["best"])
        if best is None:
            raise UserError(f"There is no best checkpoint in {self._root}, because nothing has been evaluated.")
        return Checkpoint(self._root / best["name"])

    def _of_iteration(self, iteration: str) -> Checkpoint:
        by_iteration: dict[str, Checkpoint] = {}
        for folder in reversed(self._folders()):
            with contextlib.suppress(Damaged):
                checkpoint = Checkpoint(folder)
                if checkpoint.manifest["ends_iteration"] is not None:
                    by_iteration[str(checkpoint.manifest["ends_iteration"])] = checkpoint
        if iteration not in by_iteration:
            raise UserError(
                f"There is no usable checkpoint {iteration!r} in {self._root}. There are: "
                f"{', '.join(['latest', 'best', *by_iteration])}. Runner.keep_every keeps more."
            )
        return by_iteration[iteration]

    def _discard_unfinished(self) -> None:
        for partial in self._root.glob(f"*{files.PARTIAL}"):
            for chunk in self._root.glob(f"{_REPLAY}/{partial.stem}-*"):
                chunk.unlink()
            shutil.rmtree(partial)

    def _delete(self, paths: list[str]) -> None:
        for path in filter(_OWN_FILE.fullmatch, paths):
            (self._root / path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # removes the folder only if it is now empty
                (self._root / path).parent.rmdir()


def _retention(
    name: str, own_files: Iterable[str], previous: dict[str, Any], score: float | None, keep: bool
) -> dict[str, Any]:
    """Works out which files to keep: those that this checkpoint or the previous one needs.

    Only files listed in the previous manifest's `guards` are ever dropped, so a checkpoint that was
    skipped as damaged is never touched.
    """
    best = previous["best"]
    if score is not None and (best is None or score >= best["score"]):
        best = {"name": name, "score": score}
    kept = [*previous["kept"], name] if keep else previous["kept"]
    policies = {name, *kept}
    if best:
        policies.add(best["name"])
    policy_files = {f"{policy}/{file}" for policy in policies for file in (MANIFEST, POLICY)}
    needs = set(own_files) | policy_files
    guards = needs | set(previous["needs"])
    drops = set(previous["guards"]) - guards
    return {
        "best": best,
        "kept": kept,
        "needs": sorted(needs),
        "guards": sorted(guards),
        "drops": sorted(drops),
    }
