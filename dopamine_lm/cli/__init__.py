"""The command line, with one module for each command."""

from dopamine_lm.cli.dispatch import main

__all__ = ["main"]
