"""Hands statements to gin, and refuses the misspellings that gin would let pass."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import gin

from dopamine_lm.config import state, user_code
from dopamine_lm.config.statements import Binding, Import, Macro, Origin, Reference, Statement, map_leaves, read_binding
from dopamine_lm.errors import UserError, did_you_mean

PYTHON_OBJECT = "python."  # config.gin writes an object that a Python program passed in as %python.name
SECRET = f"{PYTHON_OBJECT}masked.secret"  # and this in place of an API key or a password


@dataclasses.dataclass(frozen=True)
class Unavailable:
    """A placeholder for a stored value that this process cannot rebuild. It raises only if the value is used."""

    reason: str

    def __deepcopy__(self, memo: Any) -> NoReturn:  # gin copies each value that it passes on
        raise UserError(self.reason)


def replace_config(statements: Sequence[Statement], stored: Sequence[Statement]) -> None:
    """Makes a run's `stored` statements, and then the user's, the whole configuration. Call after `run_imports`.

    If one of them is wrong, the earlier configuration stays.
    """
    skipped = [s.module for s in stored if isinstance(s, Import) and not user_code.may_import(s.module)]
    skipped += [name for name in wrapper_names(stored) if not state.registry.matching_selectors(name)]
    earlier = state.snapshot()
    state.install()
    try:
        state.imports.update({s.module: s.origin for s in (*stored, *statements) if isinstance(s, Import)})
        with gin.unlock_config():
            _bind_stored([s for s in stored if isinstance(s, Binding)], skipped)
            _bind_checked([s for s in statements if isinstance(s, Binding)])
    except BaseException:
        state.install(earlier)
        raise


def inherit(settings: Mapping[str, str], source: str) -> None:
    """Lays settings over the defaults and the shipped configs. A value that the user bound stays, unless it is None."""
    for name, text in settings.items():
        (binding,) = read_binding(f"{name} = {text}")
        assert isinstance(binding, Binding)
        if PYTHON_OBJECT in text or not state.registry.matching_selectors(binding.part):
            continue
        key = (binding.scope, _find_part(binding.part).selector)
        origin = state.origins.get((*key, binding.parameter))
        is_bound = state.bindings.get(key, {}).get(binding.parameter) is not None
        is_users = origin is None or origin.is_users
        if not (is_bound and is_users):
            _bind_stored([dataclasses.replace(binding, origin=Origin(source))], [])


def is_bound(name: str) -> bool:
    """Whether any config or binding has given this 'Part.parameter' a value."""
    part, _, parameter = name.rpartition(".")
    return parameter in state.bindings.get(("", _find_part(part).selector), {})


def run_imports(statements: Sequence[Statement], stored: Sequence[Statement]) -> None:
    """Imports the user's modules, and those of the stored ones that are trusted."""
    if "ipykernel" in sys.modules:
        gin.enter_interactive_mode()  # lets a cell that registers a part run twice
    for statement in statements:
        if isinstance(statement, Import):
            file = statement.origin.file
            beside = file.resolve().parent if file else None
            user_code.import_module(statement.module, beside)
    stored_modules = [s.module for s in stored if isinstance(s, Import)]
    for module in filter(user_code.may_import, stored_modules):
        user_code.import_module(module)
    trusted = [name for name in wrapper_names(stored) if user_code.may_import(name.rpartition(".")[0])]
    for name in (*wrapper_names(statements), *trusted):
        register_wrapper(name)


def _bind_stored(bindings: list[Binding], skipped_modules: list[str]) -> None:
    advice = "Import the code that registers it first."
    if skipped_modules:
        advice = f"It may come from {', '.join(skipped_modules)}, not imported. {user_code.TRUST_ADVICE}"
    for binding in bindings:
        if not state.registry.matching_selectors(binding.part):
            continue  # whatever refers to this part becomes Unavailable
        try:
            value = _resolve(binding.value, {})
        except UserError as error:
            reason = str(error) if PYTHON_OBJECT in str(error) else f"{error} {advice}"
            value = Unavailable(f"This run needs {binding.name}. {reason}")
        origin = Origin(binding.origin.label, implied=True)
        _bind(dataclasses.replace(binding, origin=origin), value)


def _bind_checked(bindings: list[Binding]) -> None:
    macros = {binding.name: binding for binding in bindings if not binding.parameter}
    leaves: list[Any] = []
    map_leaves(leaves.append, [binding.value for binding in bindings])
    used_macros = {leaf.name for leaf in leaves if isinstance(leaf, Macro)}
    for binding in bindings:
        if binding.parameter:
            try:
                _bind(binding, _resolve(binding.value, macros))
            except UserError as error:
                raise UserError(f"In {binding.origin.label}: {error}") from None
    unused_macros = macros.keys() - used_macros
    if unused_macros:
        name = unused_macros.pop()
        parameters = [f"{part.name}.{parameter}" for part in _parts() for parameter in _parameters(part)]
        suggestion = did_you_mean(name, used_macros) or did_you_mean(name, parameters)
        raise UserError(
            f"In {macros[name].origin.label}: this defines the macro {name!r}, which nothing uses.{suggestion}"
        )


def _bind(binding: Binding, value: Any) -> None:
    part = _find_part(binding.part)
    known = _parameters(part)
    if binding.parameter not in known:
        suggestion = did_you_mean(binding.parameter, known)
        takes_any_name = any(p.kind is p.VAR_KEYWORD for p in signature_of(part).parameters.values())
        if suggestion or not takes_any_name:
            choices = suggestion or f" It has: {', '.join(known) or 'none'}."
            raise UserError(f"{part.name} has no parameter {binding.parameter!r}.{choices}")
    key = (binding.scope, part.selector, binding.parameter)
    gin.bind_parameter(key, value)
    state.origins[key] = binding.origin


def _resolve(value: Any, macros: dict[str, Binding]) -> Any:
    """Expands macros, and turns references into gin's."""
    return map_leaves(lambda leaf: _resolve_leaf(leaf, macros), value)


def _resolve_leaf(value: Any, macros: dict[str, Binding]) -> Any:
    match value:
        case Reference(name, called):
            _find_part(name.rsplit("/", 1)[-1])
            return gin.config.ConfigurableReference(name, called)
        case Macro(name) if name in macros:
            return _resolve(macros[name].value, macros)
        case Macro(name) if name == SECRET:
            raise UserError(
                f"%{name} stands for a key or a password, which a run folder does not hold. Bind that setting again, "
                "or have your code read the secret from an environment variable."
            )
        case Macro(name) if name.startswith(PYTHON_OBJECT):
            raise UserError(
                f"%{name} stands for an object that a Python program passed in. Use that program, "
                "or register the object with @gin.configurable and bind it by name."
            )
        case Macro("gin.REQUIRED"):
            return Unavailable("A binding marked %gin.REQUIRED was never given a value.")
        case Macro(name):
            if len(state.constants.matching_selectors(name)) != 1:
                raise UserError(f"The macro %{name} is not defined.{did_you_mean(name, macros)}")
            return gin.config.ParserDelegate().macro(name)
    return value


def _parts() -> list[Any]:
    return [part for _, part in state.registry.items() if part.module != "gin"]


def _find_part(name: str) -> Any:
    matches = state.registry.matching_selectors(name)
    if not matches:
        raise UserError(f"Nothing is registered as {name!r}.{did_you_mean(name, (p.name for p in _parts()))}")
    if len(matches) > 1:
        raise UserError(f"{name!r} could be any of {', '.join(sorted(matches))}. Write one of those.")
    return state.registry[matches[0]]


def signature_of(part: Any) -> inspect.Signature:
    function = part.wrapped.__init__ if inspect.isclass(part.wrapped) else part.wrapped
    return inspect.signature(function)


def _parameters(part: Any) -> list[str]:
    names = [
        name
        for name, parameter in signature_of(part).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    if part.allowlist:
        names = [name for name in names if name in part.allowlist]
    denied = part.denylist or ()
    return [name for name in names if name != "self" and name not in denied]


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
