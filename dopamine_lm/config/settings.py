"""The settings that took effect, as gin text: for config.gin, and to compare a run with its past."""

import copy
import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import gin
import numpy as np

from dopamine_lm.config import parts, state
from dopamine_lm.config.binding import PYTHON_OBJECT, SECRET, signature_of
from dopamine_lm.config.statements import Binding, Macro, Reference, read_binding
from dopamine_lm.errors import UserError, did_you_mean, warn
from dopamine_lm.utils import masking

Settings = dict[str, str]  # 'scope/Part.parameter' -> its value in gin's syntax

# These do not change what is learned, so they may differ when a run continues.
SAFE_TO_CHANGE = frozenset(
    {
        "Runner.num_iterations",
        "Runner.evaluation_episodes",
        "Runner.evaluation_steps",
        "Runner.checkpoint_period",
        "Runner.keep_every",
        "Runner.log_info_keys",
        "Runner.callbacks",
        "Runner.log_samples_every",
        "Runner.num_workers",
        "Runner.ray_address",
        "Runner.worker_timeout",
        "DQNAgent.epsilon_eval",
        "create_environment.eval_kwargs",
        "Generation.eval_prompts",
        "create_runner.schedule",
        "Server.max_episodes",
        "Server.episode_timeout",
        "Server.max_body_bytes",
        "Server.max_text_length",
    }
)


def forget_built_parts(*, but: tuple[str, ...]) -> None:
    """Forgets the parts that this process built before the run began, so that config.gin leaves them out."""
    for table in (state.operative, state.received):
        for scope, selector in list(table):
            module, _, name = selector.rpartition(".")
            if module == parts.MODULE and name not in but:
                del table[scope, selector]


def effective() -> Settings:
    settings = {}
    for key in _built_parts():
        passed_by_gin = state.operative.get(key, {})
        arguments = passed_by_gin | state.received.get(key, {})
        for parameter, value in arguments.items():
            if any(gin.config.iterate_references(passed_by_gin.get(parameter))):
                value = passed_by_gin[parameter]  # the reference says more than the object made from it
            settings[_name(*key, parameter)] = render(value)
    return without_secrets(dict(sorted(settings.items())))


def without_secrets(settings: Settings) -> Settings:
    """Masks keys and passwords, because settings go into the run folder, into messages and to experiment trackers."""
    masked = dict(settings)
    for name, text in settings.items():
        if not name.endswith(("Generation.prompts", "Generation.eval_prompts")):  # data, which can be long
            (binding,) = read_binding(f"{name} = {text}")
            assert isinstance(binding, Binding)
            value = _masked(binding.parameter, binding.value)
            if value != binding.value:
                masked[name] = render(value)
    return masked


def _masked(name: str, value: Any) -> Any:
    if isinstance(value, str) and (masking.is_secret(name, value) or masking.without_known_forms(value) != value):
        return Macro(SECRET)
    if isinstance(value, dict):
        return {key: _masked(str(key), item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_masked(name, item) for item in value)
    return value


def as_gin(settings: Settings) -> str:
    homes = {
        state.registry[selector].wrapped.__module__
        for _, selector in _built_parts()
        if selector not in state.imported_by_name
    }
    outside = {module for module in homes if module.split(".")[0] not in (parts.MODULE, "gin", "__main__")}
    paragraphs = {"": [f"import {module}" for module in sorted(outside | state.imports.keys())]}
    for name, value in settings.items():
        part = name.rpartition(".")[0]
        paragraphs.setdefault(part, []).append(f"{name} = {value}")
    texts = ["\n".join(lines) + "\n" for lines in paragraphs.values() if lines]
    return "\n".join(texts)


def unsafe_differences(stored: Settings, current: Settings) -> list[str]:
    """Describes each changed setting that would turn a continued run into another experiment."""
    stored = without_secrets(stored)
    defaults = without_secrets(_defaults(_built_parts()))
    callbacks = re.findall(r"@([\w./]+)", current.get("Runner.callbacks", ""))
    differences = []
    for name, value in current.items():
        part, _, parameter = name.rpartition(".")
        # A parameter that a later release added is absent from `stored`, where it had its default.
        before = stored.get(name, defaults.get(name))
        revision = f"{part}.revision"
        is_moved_model = parameter == "model_name" and stored.get(revision, "") == current.get(revision)
        is_moved_data = name == "Runner.dataset" and "None" not in (before, value)  # its content is compared instead
        is_safe = name in SAFE_TO_CHANGE or part in callbacks or is_moved_model or is_moved_data
        if before != value and not is_safe:
            differences.append(f"{name}: was {before or 'not set'}, now {value}")
    current_parts = {name.rpartition(".")[0] for name in current}
    for name in sorted(stored.keys() - current.keys() - SAFE_TO_CHANGE):
        if name.rpartition(".")[0] in current_parts:
            differences.append(f"{name}: was {stored[name]}, now not set")
    return differences


def report_idle_bindings() -> None:
    """Call once everything is built: names each binding of the user's that had no effect."""
    entered = {scope for scope, _ in state.operative}
    entered |= {"/".join(reference.scopes) for reference in gin.config.iterate_references(state.bindings)}
    for (scope, selector), bound in state.bindings.items():
        builds = [passed for (_, built), passed in state.operative.items() if built == selector]
        for parameter, value in bound.items():
            origin = state.origins.get((scope, selector, parameter))
            if selector.startswith("gin.") or (origin and not origin.is_users):
                continue
            name = _name(scope, selector, parameter)
            if origin:
                name += f" (in {origin.label})"
            if scope and not any(f"{known}/".startswith(f"{scope}/") for known in entered):
                raise UserError(f"{name}: nothing uses the scope {scope!r}.{did_you_mean(scope, entered)}")
            if not builds:
                warn(f"{name} has no effect: this run never builds {state.registry[selector].name}.")
            elif not any(parameter in passed and passed[parameter] is value for passed in builds):
                warn(f"{name} has no effect: it is overridden by Python code or a scoped binding, or not used here.")


def report_ignored(part: str, parameters: Iterable[str], reason: str) -> None:
    """Warns of each of these parameters that the user has bound to something other than its default."""
    key = ("", f"{parts.MODULE}.{part}")
    defaults = _defaults(_built_parts())
    for parameter in parameters:
        name = f"{part}.{parameter}"
        origin = state.origins.get((*key, parameter))
        if origin and origin.is_users and render(state.bindings[key][parameter]) != defaults.get(name):
            warn(f"{name} (in {origin.label}) has no effect: {reason}.")


def _built_parts() -> list[state.PartKey]:
    built = state.operative | state.received
    return [(scope, selector) for scope, selector in built if not selector.startswith("gin.")]


def defaults_of(names: Collection[str]) -> Settings:
    """Returns the defaults of those of our parts that have these names."""
    selectors = [f"{parts.MODULE}.{name}" for name in names]
    return _defaults([("", selector) for selector in selectors if selector in state.registry])


def _defaults(keys: Iterable[state.PartKey]) -> Settings:
    defaults = {}
    for scope, selector in keys:
        part = state.registry[selector]
        for name, parameter in signature_of(part).parameters.items():
            if parameter.default is not parameter.empty and name not in (part.denylist or ()):
                defaults[_name(scope, selector, name)] = render(parameter.default)
    return defaults


def _name(scope: str, selector: str, parameter: str) -> str:
    return f"{scope}/{state.gin_name(selector)}.{parameter}".lstrip("/")


def render(value: Any) -> str:
    """Returns a value in gin's syntax."""
    match value:
        case Reference(name, called):
            return f"@{name}()" if called else f"@{name}"
        case Macro(name):
            return f"%{name}"
        case gin.config.ConfigurableReference():
            if value.configurable.selector in ("gin.macro", "gin.constant"):
                return render(copy.deepcopy(value))
            name = "/".join([*value.scopes, state.gin_name(value.configurable.selector)])
            return f"@{name}()" if value.evaluate else f"@{name}"
        case enum.Enum():
            return f"%{type(value).__name__}.{value.name}"
        case np.generic() | np.ndarray():
            return render(value.tolist())
        case float() if math.isinf(value):
            return "1e999" if value > 0 else "-1e999"
        case None | bool() | int() | float() | str() | bytes() if value == value:
            return repr(value)
        case os.PathLike():
            return repr(os.fspath(value))
        case list():
            return f"[{', '.join(map(render, value))}]"
        case tuple():
            listed = ", ".join(map(render, value))
            return f"({listed},)" if len(value) == 1 else f"({listed})"
        case Mapping():
            items = sorted(f"{render(key)}: {render(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        case functools.partial() if _is_our_part(value.func):
            return render(value.func)  # the part records the partial's arguments itself
    return _render_object(value)


def _render_object(value: Any) -> str:
    kind = type(value)
    if _is_our_part(kind):
        # A part that was made before the run began has left no record of its arguments.
        recorded = {selector for _, selector in state.received}
        if f"{parts.MODULE}.{kind.__name__}" in recorded:
            return f"{render(kind)}()"
    if inspect.isclass(value) or inspect.isfunction(value):
        part = state.registration(value)
        if part:
            return f"@{state.gin_name(part.selector)}"
    name = getattr(value, "__name__", kind.__name__)
    identifier = re.sub(r"[^A-Za-z0-9_]", "", name) or "object"
    return f"%{PYTHON_OBJECT}{identifier}"


def _is_our_part(value: Any) -> bool:
    part = state.registration(value)
    return part is not None and part.module == parts.MODULE
