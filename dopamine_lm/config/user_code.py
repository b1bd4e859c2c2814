"""Imports the modules that a configuration names, where the caller allows it."""

import importlib
import sys
from contextvars import ContextVar
from pathlib import Path

from dopamine_lm.errors import UserError

# While an untrusted run folder supplies the configuration, only these modules, named by the caller, may be imported.
only_modules: ContextVar[frozenset[str] | None] = ContextVar("only_modules", default=None)

folders: set[str] = set()  # beside Python's path, where modules have been looked for

TRUST_ADVICE = "If you trust the run folder, pass --trust_code (in Python, trust_code=True)."


def may_import(module: str) -> bool:
    allowed = only_modules.get()
    return allowed is None or module in allowed or module.split(".")[0] == "dopamine_lm"


def import_module(module: str, beside: Path | None = None) -> None:
    """Imports `module` from Python's path, the folder `beside`, or the working directory."""
    if not may_import(module):
        raise UserError(f"This run names the module {module!r}, and importing it runs code. {TRUST_ADVICE}")
    places = [str(folder) for folder in (beside, Path.cwd()) if folder]
    folders.update(places)
    sys.path.extend(places)
    importlib.invalidate_caches()
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"There is no module {module!r} on Python's path or in {' or '.join(places)}.") from None
    finally:
        for folder in places:
            sys.path.remove(folder)
