"""Reads gin files into statements, without running or binding anything."""

import dataclasses
import itertools
import os
import re
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from dopamine_lm.config.syntax import DEEPEST_NESTING, first_slip
from dopamine_lm.errors import UserError, did_you_mean, located
from dopamine_lm.utils.text_files import read_text

MOST_INCLUDES = 1000
MOST_EXPANDED = 1_000_000
_LONGEST_SHOWN = 200  # characters of a binding, in a message

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
SHIPPED = _PACKAGE / "gin_configs" if (_PACKAGE / "gin_configs").is_dir() else _PACKAGE.parent / "gin_configs"


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@Name`, or `@Name()` if it is called."""

    name: str  # includes any gin scopes
    called: bool


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%NAME`."""

    name: str


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a statement was written. Messages show its label."""

    label: str
    file: Path | None = None
    implied: bool = False  # the statement comes from a run's stored config.gin, or from Dopamine's defaults

    @property
    def shipped(self) -> bool:
        return self.file is not None and self.file.resolve().is_relative_to(SHIPPED)

    @property
    def is_users(self) -> bool:
        return not self.implied and not self.shipped


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/Part.parameter = value`, or the definition of a macro."""

    scope: str
    part: str
    parameter: str  # empty where the statement defines a macro
    value: Any
    origin: Origin

    @property
    def name(self) -> str:
        scoped = f"{self.scope}/{self.part}" if self.scope else self.part
        return f"{scoped}.{self.parameter}" if self.parameter else scoped


@dataclasses.dataclass(frozen=True)
class Import:
    """`import module`."""

    module: str
    origin: Origin


Statement = Binding | Import
File = str | os.PathLike[str]
Files = File | Sequence[File] | None
Bindings = str | Sequence[str] | Mapping[str, Any] | None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to everything in a gin value that is no list, tuple or dict."""
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if not isinstance(value, dict):
        return function(value)
    pairs = map_leaves(function, list(value.items()))
    try:
        return dict(pairs)
    except TypeError:
        raise UserError("A macro that stands for a list or a dict cannot be a dict's key.") from None


def shipped_configs() -> list[str]:
    return sorted(path.relative_to(SHIPPED).as_posix() for path in SHIPPED.rglob("*.gin"))


def read(gin_files: Files, gin_bindings: Bindings) -> list[Statement]:
    if isinstance(gin_files, str | os.PathLike):
        gin_files = [gin_files]
    if isinstance(gin_bindings, str):
        gin_bindings = [gin_bindings]
    statements: list[Statement] = []
    for file in gin_files or ():
        statements += read_file(file)
    if isinstance(gin_bindings, Mapping):
        statements += [_python_binding(name, value) for name, value in gin_bindings.items()]
    else:
        for text in gin_bindings or ():
            statements += read_binding(text)
    _require_bounded_macros([statement for statement in statements if isinstance(statement, Binding)])
    return statements


def read_file(name: File, includers: tuple[Path, ...] = (), counter: Any = None) -> Iterator[Statement]:
    """Yields the statements of a path or a shipped config, with its includes expanded and counted."""
    path = _locate(name, includers)
    text = read_text(path, "gin file")
    return _parse(text, str(path), (*includers, path), counter or itertools.count(1))


def read_binding(text: str) -> Iterator[Statement]:
    shown = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
    return _parse(text.strip(), f"the binding {shown!r}", (), itertools.count(1))


def _python_binding(name: str, value: Any) -> Binding:
    """In a value from Python, a string such as '@Name' or '@Name()' is a reference, as it is in gin."""

    def referring(leaf: Any) -> Any:
        found = re.fullmatch(r"@([\w./]+)(\(\))?", leaf) if isinstance(leaf, str) else None
        if not found:
            return leaf
        part, brackets = found.groups()
        return Reference(part, called=bool(brackets))

    parsed = re.fullmatch(r"(?:([\w/]+)/)?([\w.]+)\.(\w+)", name) if isinstance(name, str) else None
    if not parsed:
        raise UserError(f"A key of gin_bindings is a name such as 'DQNAgent.gamma', and not {name!r}.")
    scope, part, parameter = parsed.groups(default="")
    origin = Origin(f"the binding of {name}")
    return Binding(scope, part, parameter, map_leaves(referring, value), origin)


def _require_bounded_macros(bindings: list[Binding]) -> None:
    """Refuses macros that are circular, nest too deeply or expand to too many values."""
    macros = {binding.name: binding.value for binding in bindings if not binding.parameter}
    expanded = itertools.count(1)

    def visit(value: Any, within: tuple[str, ...], depth: int) -> None:
        if within and (depth > DEEPEST_NESTING or next(expanded) > MOST_EXPANDED):
            raise UserError(f"macros may nest {DEEPEST_NESTING} deep, and stand for {MOST_EXPANDED:,} values in all")
        if isinstance(value, Macro) and value.name in within:
            raise UserError(f"the macro %{value.name} is not defined, other than by itself")
        if isinstance(value, Macro) and value.name in macros:
            visit(macros[value.name], (*within, value.name), depth + 1)
        elif isinstance(value, list | tuple | dict):
            items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
            for item in items:
                visit(item, within, depth + 1)

    for binding in bindings:
        with located(f"In {binding.origin.label}"):
            visit(binding.value, (), 0)


def _locate(name: File, includers: tuple[Path, ...]) -> Path:
    folders = [Path(), SHIPPED]
    if includers:
        in_shipped_config = Origin("", includers[-1]).shipped
        folders = [SHIPPED] if in_shipped_config else [includers[-1].parent, *folders]
    candidates = [folder / os.path.expanduser(name) for folder in folders]
    found = [path for path in candidates if os.path.isfile(path)]
    open_files = [path.resolve() for path in includers]
    for path in found:
        # A user's classic/dqn.gin may include the shipped file of the same name.
        if path.resolve() not in open_files:
            return path
    if found:
        raise UserError(f"{includers[-1]} includes {name}, which includes it in turn.")
    known = shipped_configs()
    named_folder = Path(name).parent
    searched_folder = folders[0] / named_folder
    if os.path.isdir(searched_folder):
        known += [str(named_folder / path.name) for path in searched_folder.glob("*.gin")]
    included_by = f" (included by {includers[-1]})" if includers else ""
    raise UserError(
        f"There is no gin file {str(name)!r}{included_by}.{did_you_mean(str(name), known)} "
        "`dopamine-lm configs` lists the shipped ones."
    )


class _InertValues(config_parser.ParserDelegate):
    """Keeps references and macros as names, where gin would look them up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def _parse(text: str, source: str, files: tuple[Path, ...], includes: Iterator[int]) -> Iterator[Statement]:
    def origin(line: int | None) -> Origin:
        return Origin(f"{source}, line {line}", files[-1]) if files else Origin(source)

    if slip := first_slip(text):
        line, advice = slip
        raise UserError(f"Cannot parse {origin(line).label}: {advice}.")
    try:
        parsed = list(config_parser.ConfigParser(text, _InertValues()))
    except SyntaxError as error:
        raise UserError(
            f"Cannot parse {origin(error.lineno).label}: {error.msg.splitlines()[0]} "
            "A binding reads Part.parameter = value, with strings in quotes and parts as @Name."
        ) from None
    except (tokenize.TokenError, ValueError, TypeError) as error:
        raise UserError(f"Cannot parse {source}: {error.args[0]}. Check its quotes and brackets.") from None
    for statement in parsed:
        where = origin(statement.location.line_num)
        match statement:
            case config_parser.BindingStatement(scope, part, parameter, value, _):
                yield Binding(scope, part, parameter, value, where)
            case config_parser.IncludeStatement(filename, _):
                if len(files) >= DEEPEST_NESTING or next(includes) > MOST_INCLUDES:
                    raise UserError(
                        f"{where.label}: includes may nest {DEEPEST_NESTING} deep, and number {MOST_INCLUDES:,} in all."
                    )
                yield from read_file(filename, files, includes)
            case config_parser.ImportStatement(module, _, _, _):
                if module.startswith("__gin__"):
                    raise UserError(
                        f"{where.label}: dynamic registration is not supported. "
                        "Register your parts with @gin.configurable."
                    )
                yield Import(module, where)
