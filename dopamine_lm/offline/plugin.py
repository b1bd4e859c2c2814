"""Plugs learning from logs into the core."""

# ruff: noqa: F401
from dopamine_lm.core.runner import SOURCE_BUILDERS
from dopamine_lm.offline import losses, source

SOURCE_BUILDERS["dataset"] = source.build_source
