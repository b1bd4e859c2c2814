"""Finds the curves in runs, sweeps and baselines, and decides which runs are seeds of one method."""

import ast
import dataclasses
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas

from dopamine_lm.config import statements
from dopamine_lm.config.settings import SAFE_TO_CHANGE, defaults_of, render
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError, did_you_mean, warn
from dopamine_lm.results.curves import Curve, read_json, task_name
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import FORMAT_VERSION
from dopamine_lm.runs.code_record import Versions, code_versions, differing_files
from dopamine_lm.runs.folder import RunFolder, runs_in
from dopamine_lm.runs.metrics import Metrics, read_metrics
from dopamine_lm.sweeps.folder import point_of
from dopamine_lm.sweeps.grid import Point, describe
from dopamine_lm.utils.text_files import read_text

Source = str | os.PathLike[str]
BASELINES = statements.SHIPPED.with_name("baselines")
_NO_PART_OF_A_METHOD = {*SAFE_TO_CHANGE, "Runner.seed", "create_environment.name"}


@dataclasses.dataclass(frozen=True)
class _Run:
    """A run's curve, and what decides the method that it belongs to."""

    curve: Curve  # whose method is not known yet
    settings: frozenset[tuple[str, str]]  # apart from its seed and task
    sweep: Path | None
    variant: Point  # its place in the sweep's grid, apart from its task
    code: Versions


def load_metrics(base_dir: Source | Sequence[Source]) -> pandas.DataFrame:
    """Returns a row for each iteration.

    Args:
        base_dir: a run. Or a sweep, a folder of runs, 'baselines/NAME', a file of Dopamine's curves, or a list of
            these; then the columns method, task, seed and source, and one for each axis of a grid, come first.
    """
    if isinstance(base_dir, str | os.PathLike):
        folder = RunFolder(base_dir)
        if folder.holds_run():
            return _frame(read_metrics(folder))
        base_dir = [base_dir]
    rows = []
    for curve in find_curves(base_dir):
        about = {"method": curve.method, "task": curve.task, "seed": curve.seed, "source": str(curve.source)}
        rows += [about | curve.point | row for row in curve.rows]
    return _frame(rows)


def find_curves(sources: Iterable[Source]) -> list[Curve]:
    paths = dict.fromkeys(path.resolve() for source in sources for path in _locate(source))
    runs = [_read_run(path) for path in paths if path.is_dir()]
    files = [path for path in paths if path.is_file()]
    evaluation_files = [path for path in files if path.suffix.lower() == ".jsonl"]
    curve_files = [path for path in files if path not in evaluation_files]
    for path in evaluation_files:
        runs += _evaluated_runs(path)
    curves = list(_with_methods(runs))
    for path in curve_files:
        curves += read_json(path)
    return curves


def _frame(rows: Iterable[Metrics]) -> pandas.DataFrame:
    records = []
    for row in rows:
        records.append({name: float("nan") if value is None else value for name, value in row.items()})
    return pandas.DataFrame(records)


def _locate(source: Source) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if runs := list(runs_in(path)):
        return runs
    if path.parts[:1] != (BASELINES.name,):
        raise UserError(f"There is no run in {path.absolute()}: no format.json is in it or below it.")
    names: dict[str, list[Path]] = defaultdict(list)
    for file in sorted(BASELINES.glob("*/*_[0-9]*.json")):  # METHOD_SEED.json
        task = f"{BASELINES.name}/{file.parent.name}"
        method = file.stem.rpartition("_")[0]
        names[task].append(file)
        names[f"{task}/{method}"].append(file)
    wanted = path.as_posix().lower()
    if wanted not in names:
        tasks = ", ".join(name for name in names if name.count("/") == 1)
        raise UserError(f"There is no baseline {wanted!r}.{did_you_mean(wanted, names)} There are: {tasks}.")
    return names[wanted]


def _read_run(path: Path) -> _Run:
    folder = RunFolder(path)
    point = point_of(path)
    values = _values_of(folder)
    # The environment's name and its kwargs may each be a function's call.
    environment = values.get("create_environment.name")
    if not isinstance(environment, str | None):
        environment = render(environment)
    kwargs = values.get("create_environment.kwargs") or {}
    game = kwargs.pop("game", None) if isinstance(kwargs, dict) else None
    values["create_environment.kwargs"] = kwargs
    task = task_name(environment, game)
    settings = frozenset((name, render(value)) for name, value in values.items() if name not in _NO_PART_OF_A_METHOD)

    variant = dict(point or {})
    axes = {name: _literal(text) for name, text in variant.items()}
    variant.pop("create_environment.name", None)
    swept_kwargs = axes.get("create_environment.kwargs")
    if isinstance(swept_kwargs, dict) and "game" in swept_kwargs:
        del variant["create_environment.kwargs"]
    seed = values.get("Runner.seed", 0)
    curve = Curve("", task, seed, path, read_metrics(folder), axes)
    return _Run(curve, settings, _sweep_of(path, point), variant, code_versions(path))


def _sweep_of(run: Path, point: Point | None) -> Path | None:
    if point is None:
        return None
    return run.parents[1] if point else run.parent  # a sweep without a grid has no folder for each point


def _values_of(folder: RunFolder) -> dict[str, Any]:
    """Returns a run's settings. A parameter that its release lacked counts as having its default."""
    bindings = folder.read_config()
    if folder.began_in < FORMAT_VERSION:
        stored = {each.name: render(each.value) for each in bindings if isinstance(each, statements.Binding)}
        with Config().in_force():  # which registers our parts
            defaults = defaults_of({name.rpartition(".")[0] for name in stored})
        completed = defaults | migrate.settings(stored, folder.began_in)
        bindings = statements.read((), [f"{name} = {value}" for name, value in completed.items()])
    return {each.name: each.value for each in bindings if isinstance(each, statements.Binding)}


def _evaluated_runs(path: Path) -> Iterator[_Run]:
    """Reads what `evaluate` printed for a sweep. Each run's curve is that one point."""
    for number, line in enumerate(read_text(path, "file of evaluations").splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            folder = Path(record["base_dir"])
            row: Metrics = {"steps": int(record["steps"])}
            scalars = {name: value for name, value in record.items() if isinstance(value, int | float)}
            for name in scalars.keys() - {"seed", "steps"}:
                row[f"eval_{name.removeprefix('mean_')}"] = scalars[name]
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise UserError(f"{path}, line {number}, is not a line of `dopamine-lm evaluate` on a sweep.") from None
        run = _read_run(RunFolder.existing(folder).path)
        curve = dataclasses.replace(run.curve, rows=[row])
        yield dataclasses.replace(run, curve=curve)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):  # it names a part
        return text


def _with_methods(runs: list[_Run]) -> Iterator[Curve]:
    """In a sweep a method is a point of the grid, on any task. Elsewhere it is the runs whose settings agree."""
    groups: dict[object, list[_Run]] = defaultdict(list)
    repeats: dict[object, int] = defaultdict(int)  # a seed that occurs twice starts a second method
    for run in runs:
        kind = (run.sweep, frozenset(run.variant.items())) if run.sweep else run.settings
        trial = (kind, run.curve.task, run.curve.seed)
        repeats[trial] += 1
        groups[kind, repeats[trial]].append(run)
    has_several_sweeps = len({run.sweep for run in runs if run.sweep}) > 1
    named = [(_method_name(group, has_several_sweeps), group) for group in groups.values()]
    named = [(name, alike) for name, group in named for alike in _by_code(name, group)]
    uses = Counter(name for name, _ in named)
    uses_so_far: Counter[str] = Counter()
    for name, group in named:
        uses_so_far[name] += 1
        method = name if uses[name] == 1 else f"{name} ({uses_so_far[name]})"
        tasks = {run.curve.task for run in group}
        configurations = {(run.curve.task, run.settings) for run in group}
        if len(configurations) > len(tasks):
            warn(f"The runs of {method} differ in more than their seed. Compare their config.gin.")
        yield from (dataclasses.replace(run.curve, method=method) for run in group)


def _by_code(method: str, group: list[_Run]) -> list[list[_Run]]:
    def differences(run: _Run, others: list[_Run]) -> set[str]:
        files: set[str] = set()
        for other in others:
            on_one_task = run.curve.task == other.curve.task
            files.update(differing_files(run.code, other.code, on_one_task))
        return files

    parts: list[list[_Run]] = []
    for run in group:
        alike = [part for part in parts if not differences(run, part)]
        if alike:
            alike[0].append(run)
        else:
            parts.append([run])
    if len(parts) > 1:
        others = [run for part in parts[1:] for run in part]
        edited = sorted({file for run in others for file in differences(run, parts[0])})
        warn(
            f"The runs of {method} differ in their code ({', '.join(edited)}), and are shown as {len(parts)} methods. "
            "Each run's code.json has its versions."
        )
    return parts


def _method_name(group: list[_Run], with_sweep: bool) -> str:
    if sweep := group[0].sweep:
        variant = describe(group[0].variant)
        if not variant:
            return sweep.name
        return f"{sweep.name}: {variant}" if with_sweep else variant
    folders = [run.curve.source for run in group]
    words = [re.split(r"[_-]", folder.name) for folder in folders]
    in_every_name = [word for word in words[0] if all(word in others for others in words)]
    shared = "_".join(word for word in in_every_name if word != "seed")
    if shared:
        return shared
    common_parent = os.path.commonpath([folder.parent for folder in folders])
    return Path(common_parent).name
