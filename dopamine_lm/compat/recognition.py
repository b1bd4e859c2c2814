"""Recognizes the gin statements that use Dopamine's names, and expands their macros."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dopamine_lm.compat import vocabulary
from dopamine_lm.config import state
from dopamine_lm.config.statements import Binding, Import, Macro, Reference, Statement, map_leaves
from dopamine_lm.errors import UserError, did_you_mean, located


def is_dopamine_import(statement: Statement) -> bool:
    return isinstance(statement, Import) and f"{statement.module}.".startswith(("dopamine.", "gin.tf."))


def require_known_module(statement: Import) -> None:
    module = statement.module.removeprefix("dopamine.").removeprefix("tf.")
    if module not in vocabulary.MODULES and not module.startswith("gin.tf"):
        known = [f"dopamine.{name}" for name in vocabulary.MODULES]
        advice = "" if module.startswith(("jax.", "labs.")) else did_you_mean(statement.module, known)
        raise UserError(
            f"In {statement.origin.label}: we cannot honour {statement.module}. "
            f"Only the gin files of Dopamine's TensorFlow agents are translated.{advice}"
        )


def dopamine_name(selector: str) -> str | None:
    """Returns the bare name of one of Dopamine's configurables, unless the user has registered that name."""
    selector = selector.rpartition("/")[2]
    qualifier, _, name = selector.rpartition(".")
    modules = {state.registry[match].module or "" for match in state.registry.matching_selectors(selector)}
    is_users = any(module.split(".")[0] not in ("dopamine", "dopamine_lm", "tf") for module in modules)
    is_qualified = qualifier.rpartition(".")[2] in vocabulary.QUALIFIERS
    return name if not is_users and (is_qualified or (not qualifier and name in vocabulary.NAMES)) else None


def is_dopamines_alone(statement: Statement) -> bool:
    """Whether the statement uses a name that exists in Dopamine and not here."""
    if isinstance(statement, Import):
        return is_dopamine_import(statement)
    value, part = statement.value, statement.part
    if (isinstance(value, Reference) and dopamine_name(value.name)) or _constant_name(value):
        return True
    if part in vocabulary.SHARED_PARTS:
        return statement.parameter in vocabulary.PARTS[part].keys() - vocabulary.SHARED_PARAMETERS
    return bool(statement.parameter and dopamine_name(part))


def without_macros(bindings: Sequence[Binding]) -> list[Binding]:
    """Expands macros and Dopamine's constants. A misspelt macro is left in place, to be reported when it is bound."""
    macros = {binding.name: binding.value for binding in bindings if not binding.parameter}
    used: set[str] = set()

    def filled(value: Any) -> Any:
        if isinstance(value, Macro) and value.name in macros:
            used.add(value.name)
            return map_leaves(filled, macros[value.name])
        return vocabulary.CONSTANTS.get(_constant_name(value) or "", value)

    def without(binding: Binding) -> Binding:
        with located(f"In {binding.origin.label}"):
            return dataclasses.replace(binding, value=map_leaves(filled, binding.value))

    bindings = list(map(without, bindings))
    return [binding for binding in bindings if binding.parameter or binding.name not in used]


def _constant_name(value: Any) -> str | None:
    *qualifiers, name = value.name.split(".") if isinstance(value, Macro) else [""]
    return name if name in vocabulary.CONSTANTS and qualifiers[-1:] == ["gym_lib"] else None
