"""A run's record of the user's code: code.json, and a copy of each version in code/, without its secrets."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs import files
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils import masking

Versions = dict[str, tuple[str | None, ...]]  # by module, the hashes that it has had. None is code before any record.


def record_code(folder: RunFolder, sources: Mapping[str, bytes], step: int) -> None:
    """Notes the code that trains from this step on, and warns of each edit since the last time."""
    had_record = (folder.path / "code.json").exists()
    # A version that began at this step or later has left nothing in the checkpoint.
    record = {}
    for name, versions in _read(folder.path).items():
        record[name] = [each for each in versions if each["from_step"] < step]
    with folder.writing():
        for name, source in sources.items():
            versions = record.setdefault(name, [])
            # Beside the copy, a hash of the whole source would let a password be guessed. And a new key is no edit.
            masked = masking.masked_source(source, masking.is_secret)
            digest = hashlib.sha256(masked).hexdigest()
            unmasked_digest = hashlib.sha256(source).hexdigest()
            if versions and versions[-1]["sha256"] in (digest, unmasked_digest):
                continue
            stem = re.sub(r"[^A-Za-z0-9_.]", "", name)[:200]
            copy = f"code/{stem}.{digest[:12]}.py"
            if versions:
                warn(
                    f"{file_of(name)} has been edited since step {versions[-1]['from_step']}, and the run goes on with "
                    f"the new code. {folder.path / versions[-1]['copy']} has the earlier code."
                )
            elif step and not had_record:
                versions.append({"from_step": 0, "sha256": None, "copy": None})
            (folder.path / "code").mkdir(exist_ok=True)
            files.replace_atomically(folder.path / copy, masking.masked_source(source, masking.may_be_secret))
            versions.append({"from_step": step, "sha256": digest, "copy": copy})
        record = {name: versions for name, versions in record.items() if versions}
        content = json.dumps(record, indent=1)
        files.replace_atomically(folder.path / "code.json", content.encode())


def code_versions(run: Path) -> Versions:
    return {name: tuple(each["sha256"] for each in versions) for name, versions in _read(run).items()}


def differing_files(first: Versions, second: Versions, on_one_task: bool = True) -> list[str]:
    """Runs on different tasks may well use different modules, so those are compared in what they share."""
    names = first.keys() | second.keys() if on_one_task else first.keys() & second.keys()
    return [file_of(name) for name in sorted(names) if first.get(name) != second.get(name)]


def file_of(name: str) -> str:
    if name.startswith("__main__."):
        return f"{name.removeprefix('__main__.')} of the main program"
    return f"{name.replace('.', '/')}.py"


def _read(run: Path) -> dict[str, list[dict[str, Any]]]:
    try:
        record = json.loads((run / "code.json").read_bytes())
        return {
            name: [
                {"from_step": int(each["from_step"]), "sha256": each["sha256"], "copy": each["copy"]}
                for each in versions
            ]
            for name, versions in record.items()
        }
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f"{run / 'code.json'} is damaged. Without that file, the run's code counts as unknown."
        ) from None
