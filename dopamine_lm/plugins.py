"""Loads the core, and what the packages beside it plug into it: gin names, kinds of task, and sources."""

import functools
import importlib
from pathlib import Path


@functools.cache
def load_plugins() -> None:
    """Imports each package's `plugin.py`. So a package that is deleted takes its features along, and nothing else."""
    for file in sorted(Path(__file__).parent.glob("*/plugin.py")):
        importlib.import_module(f"{__package__}.{file.parent.name}.plugin")
