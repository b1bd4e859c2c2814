"""Keeps run folders of format 1 reading their inputs as they did in training. See docs/run_folder.md."""

from dopamine_lm.context import ContextValue
from dopamine_lm.errors import UserError, warn

# True while a run folder of format 1 is open.
format_1 = ContextValue(False)


def refuse(message: str) -> None:
    """Refuses a setting that format 1 accepted and ignored. A run of that format still opens, with a warning."""
    if not format_1.get():
        raise UserError(message)
    warn(f"{message} This run began without that check, and goes on as it was.")
