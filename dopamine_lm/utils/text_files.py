"""Reads a text file that a user wrote."""

import os

from dopamine_lm.errors import UserError


def read_text(path: str | os.PathLike[str], role: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise UserError(f"The {role} {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"The {role} {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    require_no_nul(text, path, role)
    return text


def require_no_nul(text: str, path: str | os.PathLike[str], role: str) -> None:
    """Detects UTF-16, whose ASCII letters decode as valid UTF-8 with a NUL beside each."""
    if "\0" in text:
        raise UserError(f"The {role} {path} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
