"""Gin's process-wide tables and ours beside them. The only module that reads gin's internals."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gin
from gin import config as internals

from dopamine_lm.config.statements import Origin

PartKey = tuple[str, str]  # scope, full selector
Tables = list[Any]

registry = internals._REGISTRY
constants = internals._CONSTANTS
bindings: dict[PartKey, dict[str, Any]] = internals._CONFIG
operative: dict[PartKey, dict[str, Any]] = internals._OPERATIVE_CONFIG  # the bindings that gin passed on
received: dict[PartKey, dict[str, Any]] = {}  # what our own parts were given, by gin or by Python
origins: dict[tuple[str, str, str], Origin] = {}
imports: dict[str, Origin] = {}
resumed: dict[str, str] = {}  # the settings of the run that is being continued
started_from: dict[str, str] = {}  # those of the run that a new one takes its weights from
imported_by_name: set[str] = set()  # the parts that config.gin must name with their module

_TABLES: Tables = [bindings, operative, received, origins, imports, resumed, started_from, internals._SINGLETONS]


def registration(part: Any) -> Any:
    """Returns gin's record of a class or function, or None."""
    return internals._inverse_lookup(part, allow_decorators=True) if callable(part) else None


def gin_name(selector: str) -> str:
    return selector if selector in imported_by_name else registry.minimal_selector(selector)


def snapshot() -> Tables:
    return [_copied(table) for table in _TABLES]


def _copied(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: copy.copy(value) if type(value) is dict else value for key, value in table.items()}


def install(tables: Tables | None = None) -> None:
    """Replaces the configuration with a snapshot, or with an empty one."""
    for index, table in enumerate(_TABLES):
        table.clear()
        if tables:
            table.update(tables[index])


@contextlib.contextmanager
def isolated(tables: Tables | None = None) -> Iterator[None]:
    """Runs a block under a copy of a snapshot, and then gives the caller its configuration back."""
    outer = snapshot()
    install(tables)
    install(snapshot())
    try:
        with gin.unlock_config():
            yield
    finally:
        install(outer)
