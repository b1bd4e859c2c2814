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
        if len(written := {key.lower(): value for key, value in table.items()}) < len(table):
            raise UserError(f"{path} has keys that differ only in letter case.")
        keys = [field.name for field in dataclasses.fields(self)]
        for unknown in written.keys() - keys:
            raise UserError(f"{path} has {unknown!r}.{did_you_mean(unknown, keys)} Its keys are {', '.join(keys)}.")
        lists: dict[str, Any] = {}
        for key in keys:
            value, kind = written.get(key, []), Sequence[Count] if key == "seeds" else Sequence[str]
            in_file = checked(f"In {path}, {key}", kind, [value] if isinstance(value, str) else value)
            lists[key] = (self.seeds or in_file) if key == "seeds" else (*in_file, *getattr(self, key))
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
        for name, values in (_axis(text, beside) for text in self.grid):
            if axes.setdefault(name, values) is not values:
                raise UserError(f"The grid has two axes for {name}. List its values in one.")
        bound = [each.name for each in statements.read((), self.gin_bindings) if isinstance(each, Binding)]
        if "Runner.seed" in (*axes, *bound):
            raise UserError("A sweep binds Runner.seed itself. Give the seeds in --seeds.")
        seeds = dict.fromkeys(self.seeds or [0])
        if (count := len(seeds) * math.prod(map(len, axes.values()))) > MOST_RUNS:
            raise UserError(f"This sweep has {count:,} runs, and the limit is {MOST_RUNS:,}.")
        jobs = []
        for choices in itertools.product(*axes.values()):
            point = {name: choice.text for name, choice in zip(axes, choices, strict=True)}
            files = (*_paths(self.gin_files, beside), *(file for choice in choices for file in choice.gin_files))
            bindings = (*self.gin_bindings, *(binding for choice in choices for binding in choice.gin_bindings))
            folder, digest = base_dir / _folder_name(point), digest_of(files, bindings)
            jobs += [Job(folder / f"seed_{seed}", point, seed, files, bindings, digest) for seed in seeds]
        return sorted(jobs, key=lambda job: job.seed)


def digest_of(gin_files: Iterable[str], gin_bindings: Iterable[str]) -> str:
    """Hashes the parsed statements, so that editing a comment or moving a file leaves the digest unchanged."""
    return _hash([_statement_text(statement) for statement in statements.read(list(gin_files), list(gin_bindings))])


def describe(point: Point) -> str:
    """Returns a short label of a grid point for a legend, such as 'dqn, learning_rate=0.001'."""
    short = [name.rpartition(".")[2] for name in point]
    words = []
    for (name, value), parameter in zip(point.items(), short, strict=True):
        value = value.strip("'").removeprefix("@")
        if name == FILES_AXIS:
            words.append(re.sub(r"\.gin\b|['\[\]]", "", value).replace(", ", " + ") or "no file")
        elif name == "create_environment.name":
            words.append(value)
        else:
            words.append(f"{parameter if short.count(parameter) == 1 else name}={value}")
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
                names = checked("each value", Sequence[str], [value] if isinstance(value, str) else value)
            choices[written] = AxisValue(written, gin_files=_paths(names, beside))
        else:
            choices[written] = AxisValue(written, gin_bindings=(f"{name} = {written}",))
    return name, list(choices.values())


def _paths(names: Iterable[str], beside: Path) -> tuple[str, ...]:
    return tuple(str(beside / name) if os.path.isfile(beside / name) else name for name in names)


def _folder_name(point: Point) -> str:
    if not point:
        return ""
    ordered = dict(sorted(point.items()))
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", describe(ordered)).strip(".-")[:80]
    return f"{readable}_{_hash(ordered)[:6]}"


def _statement_text(statement: Statement) -> str:
    return f"{statement.name} = {render(statement.value)}" if isinstance(statement, Binding) else statement.module


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
