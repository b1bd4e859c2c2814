"""Packs a function together with the gin configuration and the import path that it needs in another process."""

import contextlib
import functools
import importlib
import io
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gin

from dopamine_lm.config import parts, state, user_code
from dopamine_lm.config.binding import register_wrapper
from dopamine_lm.errors import UserError, described


class Shipment:
    """It holds the bindings of `create_environment`, of the user's modules, and of the parts that those refer to.

    Our other parts are left out, so that a worker need not import TensorFlow.
    """

    def __init__(self, content: Any, label: str) -> None:
        self._folder = os.getcwd()
        self._path = [*sys.path, *user_code.folders]
        self._scope = gin.current_scope()
        homes = {selector: part.wrapped.__module__ for selector, part in state.registry.items()}
        wanted = [selector for _, selector in state.bindings if _is_importable_users(homes[selector])]
        wanted.append(f"{parts.MODULE}.create_environment")
        bindings: dict[Any, Any] = {}
        for selector in wanted:  # which grows
            own = {key: bound for key, bound in state.bindings.items() if key[1] == selector}
            referred = {reference.configurable.selector for reference in gin.config.iterate_references(own)}
            wanted += sorted(referred - set(wanted))
            bindings |= own
        for selector in wanted:
            if homes[selector] == "__main__":
                raise UserError(
                    f"Workers cannot import {selector}, which the main program defines. Move it to a module."
                )
        self._wrappers = [each for each in wanted if each in state.imported_by_name]
        modules = list(state.imports)
        modules += [homes[each] for each in wanted if each not in self._wrappers]
        self._modules = [module for module in modules if module in sys.modules]
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump((content, bindings, dict(state.resumed)))
        except Exception as error:
            raise UserError(
                f"{label} cannot be sent to workers ({described(error)}). Define it in a module, and have it make "
                "what it needs there. Or set Runner.num_workers = 0."
            ) from None
        self._pickled = buffer.getvalue()

    def unpack(self) -> Any:
        """Call in the worker."""
        os.chdir(self._folder)
        sys.path += [folder for folder in self._path if folder not in sys.path]
        for module in self._modules:
            importlib.import_module(module)
        for name in self._wrappers:
            register_wrapper(name)
        content, bindings, resumed = pickle.loads(self._pickled)
        state.bindings.update(bindings)
        state.resumed.update(resumed)
        return content

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with gin.config_scope(self._scope):
            yield


class _Pickler(cloudpickle.Pickler):
    """Sends gin's references by name, and its macros and constants by value."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, gin.config.ConfigurableReference):
            return super().reducer_override(value)
        if value.configurable.selector in ("gin.macro", "gin.constant"):
            return functools.partial(_itself, value.scoped_configurable_fn()), ()
        name = "/".join([*value.scopes, value.configurable.selector])
        return gin.config.ConfigurableReference, (name, value.evaluate)


def _itself(value: Any) -> Any:
    return value


def _is_importable_users(module: str) -> bool:
    return module.split(".")[0] not in (parts.MODULE, "gin", "__main__")
