"""Expands a sweep's TOML file and flags into its list of runs."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dopamine_lm.config import statements
from dopamine_lm.config.settings import render
from dopamine_lm.config.statements import Binding, Statement
from dopamine_lm.config.values import Count, checked
from dopamine_lm.errors import UserError, did_you_mean, located
from dopamine_lm.utils.text_files import read_text

FILES_AXIS = "gin_files"
MOST_RUNS = 10_000

Point = dict[str, str]  # for each axis, its value in gin's syntax


class AxisValue(NamedTuple):
    """One value of an axis."""

    text: str
    gin_files: tuple[str, ...] = ()
    gin_bindings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Job:
    """Describes one run of a sweep. It is sent to other processes and machines."""

    folder: Path
    point: Point
    seed: int
    gin_files: tuple[str, ...]
    gin_bindings: tuple[str, ...]
    digest: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's specification. Each field is both a command-line flag and a key of the sweep's TOML file."""

    gin_files: Sequence[str] = ()
    gin_bindings: Sequence[str] = ()
    grid: Sequence[str] = ()
    seeds: Sequence[int] = ()

    def after(self, path: Path) -> "Plan":
        """Returns the file's plan followed by this plan's entries. This plan's seeds, if any, replace the file's."""
        text = read_text(path, "sweep file")
        try:
            table = tomllib.loads(text)
        except ValueError as error:
            raise UserError(f"The sweep file {path} is not TOML: {error}.") from None
        except RecursionError:
            raise UserError(f"The sweep file {path} nests brackets, and the limit is one list for a key.") from None
        written = {key.lower(): value for key, value in table.items()}
        if len(written) < len(table):
            raise UserError(f"{path} has keys that differ only in letter case.")
        keys = [field.name for field in dataclasses.fields(self)]
        unknown_keys = written.keys() - keys
        if unknown_keys:
            unknown = unknown_keys.pop()
            raise UserError(f"{path} has {unknown!r}.{did_you_mean(unknown, keys)} Its keys are {', '.join(keys)}.")
        lists: dict[str, Any] = {}
        for key in keys:
            value = _listed(written.get(key, []))
            name = f"In {path}, {key}"
            if key == "seeds":
                in_file = checked(name, Sequence[Count], value)
                lists[key] = self.seeds or in_file
            else:
                in_file = checked(name, Sequence[str], value)
                lists[key] = (*in_file, *getattr(self, key))
        return Plan(**lists)

    def jobs_after(self, path: Path, base_dir: Path) -> list[Job]:
        plan = self.after(path)
        with located(f"In the sweep of {path}"):
            return plan.jobs(base_dir, beside=path.parent)

    def jobs(self, base_dir: Path, beside: Path) -> list[Job]:
        """Returns the runs ordered by seed, so that an interrupted sweep has results for every grid point.

        Gin files are first looked for in the folder `beside`.
        """
        axes: dict[str, list[AxisValue]] = {}
        for text in self.grid:
            name, values = _axis(text, beside)
            if name in axes:
                raise UserError(f"The grid has two axes for {name}. List its values in one.")
            axes[name] = values
        bound = [each.name for each in statements.read((), self.gin_bindings) if isinstance(each, Binding)]
        if "Runner.seed" in (*axes, *bound):
            raise UserError("A sweep binds Runner.seed itself. Give the seeds in --seeds.")
        seeds = dict.fromkeys(self.seeds or [0])
        points = math.prod(len(values) for values in axes.values())
        count = len(seeds) * points
        if count > MOST_RUNS:
            raise UserError(f"This sweep has {count:,} runs, and the limit is {MOST_RUNS:,}.")
        jobs = []
        for choices in itertools.product(*axes.values()):
            point = {name: choice.text for name, choice in zip(axes, choices, strict=True)}
            files = _paths(self.gin_files, beside)
            bindings = tuple(self.gin_bindings)
            for choice in choices:
                files += choice.gin_files
                bindings += choice.gin_bindings
            folder = base_dir / _folder_name(point)
            digest = digest_of(files, bindings)
            jobs += [Job(folder / f"seed_{seed}", point, seed, files, bindings, digest) for seed in seeds]
        return sorted(jobs, key=lambda job: job.seed)


def digest_of(gin_files: Iterable[str], gin_bindings: Iterable[str]) -> str:
    """Hashes the parsed statements, so that editing a comment or moving a file leaves the digest unchanged."""
    parsed = statements.read(list(gin_files), list(gin_bindings))
    return _hash([_statement_text(statement) for statement in parsed])


def describe(point: Point) -> str:
    """Returns a short label of a grid point for a legend, such as 'dqn, learning_rate=0.001'."""
    short = [name.rpartition(".")[2] for name in point]
    words = []
    for (name, value), parameter in zip(point.items(), short, strict=True):
        value = value.strip("'").removeprefix("@")
        if name == FILES_AXIS:
            configs = re.sub(r"\.gin\b|['\[\]]", "", value)
            words.append(configs.replace(", ", " + ") or "no file")
        elif name == "create_environment.name":
            words.append(value)
        else:
            label = parameter if short.count(parameter) == 1 else name
            words.append(f"{label}={value}")
    return ", ".join(words)


def _axis(text: str, beside: Path) -> tuple[str, list[AxisValue]]:
    match list(statements.read_binding(text)):
        case [Binding(name=name, value=list([_, *_]) as values)]:
            pass
        case _:
            raise UserError(f"An axis reads Part.parameter = [first value, second value], and this does not: {text}")
    choices = {}
    for value in values:
        written = render(value)
        if name == FILES_AXIS:
            with located(f"In the axis {text!r}"):
                names = checked("each value", Sequence[str], _listed(value))
            choices[written] = AxisValue(written, gin_files=_paths(names, beside))
        else:
            choices[written] = AxisValue(written, gin_bindings=(f"{name} = {written}",))
    return name, list(choices.values())


def _listed(value: Any) -> Any:
    """One string may stand for a list of it."""
    return [value] if isinstance(value, str) else value


def _paths(names: Iterable[str], beside: Path) -> tuple[str, ...]:
    return tuple(str(beside / name) if os.path.isfile(beside / name) else name for name in names)


def _folder_name(point: Point) -> str:
    if not point:
        return ""
    ordered = dict(sorted(point.items()))
    hyphenated = re.sub(r"[^A-Za-z0-9.]+", "-", describe(ordered))
    readable = hyphenated.strip(".-")[:80]
    return f"{readable}_{_hash(ordered)[:6]}"


def _statement_text(statement: Statement) -> str:
    return f"{statement.name} = {render(statement.value)}" if isinstance(statement, Binding) else statement.module


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
