"""Reads a text file that a user wrote, and names the files that are not text."""

import gzip
import os
import zlib
from pathlib import Path
from typing import Any

from dopamine_lm.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
READ_ERRORS = (OSError, EOFError, zlib.error)  # the last two are a damaged gzip file's

_BINARY_KINDS = {
    "a Parquet table": (".parquet", ".pq"),
    "an Arrow table": (".arrow", ".feather"),
    "a spreadsheet": (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"),
    "a file of NumPy arrays": (".npz", ".npy"),
    "an HDF5 file": (".h5", ".hdf5"),
    "a pickle": (".pkl", ".pickle"),
    "a formatted document": (".docx", ".doc", ".odt", ".rtf", ".pdf"),
    "an archive that must be unpacked": (".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"),
}


def read_text(path: str | os.PathLike[str], role: str) -> str:
    """A file whose name ends in .gz is decompressed."""
    file_path = Path(os.path.expanduser(path))
    require_not_binary(file_path, role, "Save it as plain text in UTF-8.")
    try:
        with opener(file_path)(file_path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except READ_ERRORS as error:
        raise unreadable(path, role, error) from None
    except UnicodeDecodeError as error:
        raise UserError(
            f"The {role} {path} is not UTF-8 (byte {error.start}). Save it as UTF-8, or if it is gzip, end its name "
            "in .gz."
        ) from None
    require_no_nul(text, path, role)
    return text


def opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open


def format_suffix(path: Path) -> str:
    """Returns the suffix that says what a file holds: '.csv' for a.CSV, a.csv.gz, and the a.csv.txt of Notepad."""
    stem, suffix = os.path.splitext(path.name.lower().removesuffix(".gz"))
    inner = os.path.splitext(stem)[1]
    return inner if suffix == ".txt" and inner in (*JSON_SUFFIXES, ".csv", ".tsv") else suffix


def unreadable(path: str | os.PathLike[str], role: str, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return UserError(f"The {role} {path} cannot be read: {cause}.")


def require_not_binary(path: Path, role: str, advice: str) -> None:
    for kind, suffixes in _BINARY_KINDS.items():
        if format_suffix(path) in suffixes:
            raise UserError(f"The {role} {path} is {kind}. {advice}")


def require_no_nul(text: str, path: str | os.PathLike[str], role: str) -> None:
    """Detects UTF-16, whose ASCII letters decode as valid UTF-8 with a NUL beside each."""
    if "\0" in text:
        raise UserError(f"The {role} {path} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
