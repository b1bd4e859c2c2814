"""Ties a run to the revision of the model that it began with."""

import os

from dopamine_lm.config import parts
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import ModelFiles, find_model


def recorded_model(part: str, model_name: str | os.PathLike[str], revision: str | None, use: Use) -> ModelFiles:
    """Finds the model that a part names, at the revision that a continued run had, and records what it got."""
    name = os.fspath(model_name)
    if name == parts.resumed_value(part, "model_name"):
        revision = revision or parts.resumed_value(part, "revision")
    files = find_model(name, revision, use)
    parts.record(part, "model_name", files.name)
    parts.record(part, "revision", files.revision)
    return files
