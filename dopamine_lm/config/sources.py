"""Finds the source of the user's code that a run uses."""

import contextlib
import csv
import functools
import importlib.metadata
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dopamine_lm.config import parts, state
from dopamine_lm.errors import warn
from dopamine_lm.utils.closures import globals_of

_INSTALLED = [
    Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
]
_first_seen: dict[str, tuple[Any, bytes]] = {}  # by module: its spec, which a reload replaces, and its source


def users_sources(used: Iterable[Any]) -> dict[str, bytes]:
    """Returns, by name, the source of the modules that gin imports, of the built parts, and of `used`.

    It follows their references into other modules that are no installed package. Of the main program or a notebook,
    it takes single functions and classes, because the rest changes from run to run.
    """
    imported = [sys.modules[name] for name in state.imports if name in sys.modules]
    waiting = [*used, *_configured_code(imported)]
    callbacks = _received_by("Runner").get("callbacks", ())
    seen = set(map(id, callbacks))
    sources: dict[str, bytes] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismodule(value):
            if _is_users(value):
                sources |= _source_of_module(value)
                waiting += vars(value).values()
            elif value in imported and value.__name__.split(".")[0] not in (parts.MODULE, "gin"):
                sources |= _source_of_module(value)
        elif inspect.ismethod(value):
            waiting.append(value.__func__)
        elif not (inspect.isfunction(value) or inspect.isclass(value)):
            waiting.append(type(value))
        elif value.__module__ == "__main__":
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, where Python keeps no source
                sources[f"__main__.{value.__qualname__}"] = _source_of_definition(value).encode(errors="replace")
            waiting += _referred_to(value)
        else:
            waiting.append(sys.modules.get(value.__module__))
    return dict(sorted(sources.items()))


def _configured_code(imported: list[types.ModuleType]) -> Iterator[Any]:
    """Yields the built parts, the imports, the environment's module, and the callables that the parts were given."""
    built = [(scope, selector) for scope, selector in state.operative if not selector.startswith("gin.")]
    for _, selector in built:
        yield state.registry[selector].wrapped
    yield from imported
    environment = _received_by("create_environment").get("name") or ""
    module_name = environment.rpartition(":")[0]
    yield sys.modules.get(module_name)
    for key in built:
        for value in state.received.get(key, {}).values():
            items = value if isinstance(value, tuple) else [value]
            yield from filter(callable, items)


def _received_by(part: str) -> dict[str, Any]:
    return state.received.get(("", f"{parts.MODULE}.{part}"), {})


def is_users_code(module_name: str | None) -> bool:
    """Whether it is the main program, or a module that is neither installed nor ours."""
    module = sys.modules.get(module_name or "")
    return module_name == "__main__" or (module is not None and _is_users(module))


def _is_users(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    if not isinstance(file, str) or module.__name__.split(".")[0] in (parts.MODULE, "__main__"):
        return False
    if any(Path(file).resolve().is_relative_to(folder) for folder in _INSTALLED):
        return False
    # Packages can be installed elsewhere too: by `pip install --target`, or in a folder that a .pth file names.
    path = Path(file).absolute()
    return not any(path.relative_to(folder).as_posix() in _installed_in(folder) for folder in path.parents)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Returns the files that an installer has put there. An editable install lists none of the project's."""
    files: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        record = distribution.read_text("RECORD") or ""
        rows = csv.reader(record.splitlines())
        files.update(row[0] for row in rows if row)
    return frozenset(files)


def _source_of_module(module: types.ModuleType) -> dict[str, bytes]:
    file = Path(vars(module).get("__file__") or "")
    if file.suffix != ".py" or not file.is_file():
        return {}
    source = file.read_bytes().replace(b"\r\n", b"\n")
    spec, loaded = _first_seen.get(module.__name__, (object(), source))
    if spec is not module.__spec__:
        loaded = source
        _first_seen[module.__name__] = (module.__spec__, source)
    if loaded != source:
        warn(f"{file} has been edited since Python imported it, so this run uses the earlier code. Restart Python.")
    return {module.__name__: loaded}


def _source_of_definition(value: Any) -> str:
    """A class is its methods, because Python cannot find a class in a notebook's cells."""
    return "\n".join(inspect.getsource(each) for each in _functions_of(value))


def _functions_of(value: Any) -> list[Any]:
    members = [value]
    if inspect.isclass(value):
        members = [getattr(each, "__func__", each) for each in vars(value).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return [each for each in functions if each.__module__ == "__main__" and each.__code__.co_filename != "<string>"]


def _referred_to(value: Any) -> Iterator[Any]:
    yield from getattr(value, "__bases__", ())
    for function in _functions_of(value):
        yield from globals_of(function).values()
