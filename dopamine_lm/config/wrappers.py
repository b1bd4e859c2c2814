"""Lets a gin file name any importable wrapper, as in `create_environment.wrappers = [@minigrid.wrappers.Name]`."""

import importlib
from collections.abc import Iterator, Sequence

import gin

from dopamine_lm.config import state, user_code
from dopamine_lm.config.statements import Binding, Reference, Statement
from dopamine_lm.errors import UserError, did_you_mean


def wrapper_names(statements: Sequence[Statement]) -> Iterator[str]:
    """Yields the wrappers that are named with their module."""
    bindings = [each for each in statements if isinstance(each, Binding)]
    values = [each.value for each in bindings if each.name.endswith("create_environment.wrappers")]
    lists = [value for value in values if isinstance(value, list | tuple)]
    references = [item for wrappers in lists for item in wrappers if isinstance(item, Reference)]
    for reference in references:
        name = reference.name.rpartition("/")[2]
        if "." in name:
            yield name


def register_wrapper(name: str) -> None:
    if state.registry.matching_selectors(name):
        return
    module_name, _, attribute = name.rpartition(".")
    user_code.import_module(module_name)
    module = importlib.import_module(module_name)
    wrapper = getattr(module, attribute, None)
    if not callable(wrapper):
        raise UserError(f"{module_name} has no wrapper {attribute!r}.{did_you_mean(attribute, dir(module))}")
    if not state.registry.matching_selectors(name):  # the import may have registered it
        gin.external_configurable(wrapper, attribute, module_name)
        state.imported_by_name.add(name)
