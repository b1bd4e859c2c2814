"""Recognizes the gin statements that use Dopamine's names, and expands their macros."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dopamine_lm.compat import tf_names, vocabulary
from dopamine_lm.config import state
from dopamine_lm.config.statements import Binding, Import, Macro, Reference, Statement, map_leaves
from dopamine_lm.errors import UserError, did_you_mean, located


def is_dopamine_import(statement: Statement) -> bool:
    return isinstance(statement, Import) and f"{statement.module}.".startswith(("dopamine.", "gin.tf."))


def without_dopamines_imports(given: Sequence[Statement]) -> list[Statement]:
    """Dopamine's JAX files also import flax, which they do not use."""
    if not any(map(is_dopamine_import, given)):
        return list(given)
    others = [each for each in given if not is_dopamine_import(each)]
    return [each for each in others if not (isinstance(each, Import) and each.module == "flax")]


def require_known_module(statement: Import) -> None:
    module = statement.module.removeprefix("dopamine.").removeprefix("tf.")
    if module not in vocabulary.MODULES and not module.startswith("gin.tf"):
        known = [f"dopamine.{name}" for name in vocabulary.MODULES]
        is_other_agent = module.startswith(("jax.agents.", "labs.", "continuous_domains."))
        advice = "" if is_other_agent else did_you_mean(statement.module, known)
        raise UserError(
            f"In {statement.origin.label}: we cannot honour {statement.module}. "
            f"Only the gin files of Dopamine's DQN family are translated.{advice}"
        )


def dopamine_name(selector: str) -> str | None:
    """Returns the bare name of one of Dopamine's configurables, unless the user has registered that name."""
    selector = selector.rpartition("/")[2]
    qualifier, _, name = selector.rpartition(".")
    modules = {state.registry[match].module or "" for match in state.registry.matching_selectors(selector)}
    is_users = any(module.split(".")[0] not in ("dopamine", "dopamine_lm", "tf") for module in modules)
    if is_users:
        return None
    if qualifier:
        last_module = qualifier.rpartition(".")[2]
        return name if last_module in vocabulary.QUALIFIERS else None
    return name if name in vocabulary.NAMES else None


def is_dopamines_alone(statement: Statement) -> bool:
    """Whether the statement uses a name that exists in Dopamine and not here."""
    if isinstance(statement, Import):
        return is_dopamine_import(statement)
    value = statement.value
    if isinstance(value, Reference) and dopamine_name(value.name):
        return True
    if _constant_name(value):
        return True
    part = statement.part
    if part in tf_names.SHARED_PARTS:
        return statement.parameter in vocabulary.PARTS[part].keys() - tf_names.SHARED_PARAMETERS
    return bool(statement.parameter and dopamine_name(part))


def without_macros(bindings: Sequence[Binding]) -> list[Binding]:
    """Expands macros and Dopamine's constants. A misspelt macro is left in place, to be reported when it is bound."""
    macros = {binding.name: binding.value for binding in bindings if not binding.parameter}
    used: set[str] = set()

    def filled(value: Any) -> Any:
        if isinstance(value, Macro) and value.name in macros:
            used.add(value.name)
            return map_leaves(filled, macros[value.name])
        constant = _constant_name(value)
        return vocabulary.CONSTANTS[constant] if constant else value

    def without(binding: Binding) -> Binding:
        with located(f"In {binding.origin.label}"):
            return dataclasses.replace(binding, value=map_leaves(filled, binding.value))

    bindings = list(map(without, bindings))
    return [binding for binding in bindings if binding.parameter or binding.name not in used]


def _constant_name(value: Any) -> str | None:
    if not isinstance(value, Macro):
        return None
    module_and_constant = value.name.split(".")[-2:]
    name = ".".join(module_and_constant)
    return name if name in vocabulary.CONSTANTS else None
