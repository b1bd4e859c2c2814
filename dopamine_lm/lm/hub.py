"""Fetches a model's files from the Hugging Face Hub, or finds them in its cache."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError

from dopamine_lm.errors import UserError, warn

_SECONDS_TO_ANSWER = 10


def fetch(
    name: str,
    revision: str | None,
    patterns: Sequence[str],
    vet: Callable[[Path], object],
    hint: str,
    asks_for: Sequence[str],
) -> Path:
    """Returns the model's folder, named after its commit. `vet` checks config.json before the rest is downloaded.

    `hint` ends the error's message if the Hub has no model of that name. The Hub is asked for the optional files in
    `asks_for` even at a pinned commit, because another program may have filled the cache without them.
    """
    cached = _complete_in_cache(name, revision)
    is_pinned = re.fullmatch("[0-9a-f]{40}", revision or "")
    if cached and is_pinned and not _missing(cached, asks_for):  # a commit cannot have changed
        return cached
    try:
        return _download(name, revision, patterns, vet)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        if cached:
            if not isinstance(error, OfflineModeIsEnabled):
                warn(f"Using the cached {name}, at revision {cached.name}, because {_cause(error)}.")
            return cached
        at = f" at revision {revision}" if revision else ""
        is_unknown = isinstance(error, RepositoryNotFoundError | ValueError) or _status(error) in (403, 404)
        fault = f"The model {name!r}{at} is not a folder or in the cache, and {_cause(error)}."
        raise UserError(fault + hint if is_unknown else fault) from None


def _download(name: str, revision: str | None, patterns: Sequence[str], vet: Callable[[Path], object]) -> Path:
    # snapshot_download lists the files too, but waits for a silent Hub without end, and hides a failure to list them.
    listed = huggingface_hub.model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER).siblings or []
    files = [each.rfilename for each in listed]
    wanted = {file for file in files if any(_matches(file, pattern) for pattern in patterns)}
    folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent
    vet(folder)
    weights = {file for file in wanted if file.endswith(".safetensors")}
    for group in (wanted - weights, weights):  # the weights come last, so that a cache that has them is complete
        if missing := _missing(folder, group):
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=missing)
        if missing := _missing(folder, group):
            raise ConnectionError(f"{missing[0]} did not arrive")
    return folder


def _matches(file: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(file, pattern) and file.count("/") == pattern.count("/")


def _missing(folder: Path, files: Iterable[str]) -> list[str]:
    return sorted(file for file in files if not (folder / file).exists())


def _complete_in_cache(name: str, revision: str | None) -> Path | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True))
        index = folder / "model.safetensors.index.json"
        weights = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        readers = ("tokenizer.json", "vocab.*", "*.model", "preprocessor_config.json")
        can_read = any(any(folder.glob(pattern)) for pattern in readers)
        if can_read and not _missing(folder, {"config.json", *weights}):
            return folder
    return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: BaseException) -> str:
    while _status(error) is None and error.__cause__:  # huggingface_hub wraps a failed download in "not in the cache"
        error = error.__cause__
    match error:
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
        case GatedRepoError():
            return "it is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN"
        case RepositoryNotFoundError():
            return "the Hugging Face Hub has no such model, or it is private and needs HF_TOKEN"
        case RevisionNotFoundError():
            return "the Hugging Face Hub has no such revision"
    if _status(error) == 429:
        return "the Hugging Face Hub answered 429 (too many requests); wait, or set HF_TOKEN"
    if _status(error):
        return f"the Hugging Face Hub answered {_status(error)} ({error.response.reason})"  # type: ignore[attr-defined]
    return f"fetching it from the Hugging Face Hub failed ({type(error).__name__}: {str(error).strip().rstrip('.')})"
