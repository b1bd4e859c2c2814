"""Registers the server's gin name."""

from dopamine_lm.serving import settings  # noqa: F401
