"""A run's learning curve, and readers for the JSON curve files of our baselines and of Dopamine."""

import dataclasses
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dopamine_lm.envs import atari
from dopamine_lm.errors import UserError
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.utils.text_files import read_text

_DOPAMINE_ITERATION = 250_000  # agent steps


@dataclasses.dataclass(frozen=True)
class Curve:
    method: str
    task: str
    seed: int
    source: Path
    rows: list[Metrics]
    point: dict[str, Any] = dataclasses.field(default_factory=dict)  # the run's values on a sweep's axes


def task_name(environment: str | None, game: str | None = None) -> str:
    """Maps every spelling of an environment to one task name. `game` is the environment's `game` argument."""
    if environment is None:
        return "No environment"
    name = environment.rpartition(":")[2].removeprefix("dopamine_lm/")
    return _atari_game(name) or (f"{name} {game}" if game else name)


def read_json(path: Path) -> Iterator[Curve]:
    """Reads one of our baselines, or one of Dopamine's files of published curves."""
    try:
        content = json.loads(read_text(path, "curve file"))
        yield from _dopamine_curves(path, content) if isinstance(content, list) else _baseline(path, content)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{path} nests its brackets too deeply: the limit for a curve file is two levels.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is neither one of our baselines nor Dopamine's list of Iteration, Value and Agent: {error!r}."
        ) from None


def _baseline(path: Path, record: dict[str, Any]) -> Iterator[Curve]:
    if "command" in record and "steps" not in record:  # a benchmark result without a learning curve
        return
    rows = [
        {"steps": int(steps), "train_return": _number(train), "eval_return": _number(evaluated)}
        for steps, train, evaluated in zip(record["steps"], record["train_return"], record["eval_return"], strict=True)
    ]
    method, task = path.stem.rpartition("_")[0] or path.stem, task_name(record["environment"], record.get("game"))
    yield Curve(f"{method} (baseline)", task, record["seed"], path, rows)


def _dopamine_curves(path: Path, records: list[dict[str, Any]]) -> Iterator[Curve]:
    words = re.findall(r"[A-Za-z]+", path.stem)
    spans = ("".join(words[start:stop]) for start, stop in itertools.combinations(range(len(words) + 1), 2))
    games = set(filter(None, map(_atari_game, spans)))
    if len(games) != 1:
        raise UserError(f"Dopamine's curves name their game in the file's name, as in breakout.json. {path} does not.")
    (game,) = games
    runs: dict[tuple[str, int], list[Metrics]] = {}
    seeds: Counter[str] = Counter()
    for record in ({key.lower(): value for key, value in each.items()} for each in records):
        agent, steps = str(record["agent"]), (int(record["iteration"]) + 1) * _DOPAMINE_ITERATION
        # An agent's runs are concatenated, so a new run begins wherever the iteration number stops rising.
        if (earlier := runs.get((agent, seeds[agent]))) and steps <= earlier[-1]["steps"]:
            seeds[agent] += 1
        runs.setdefault((agent, seeds[agent]), []).append({"steps": steps, "train_return": _number(record["value"])})
    for (agent, seed), rows in runs.items():
        yield Curve(f"{agent} (Dopamine)", game, seed, path, rows)


def _number(value: Any) -> float | None:
    return None if value is None or not math.isfinite(float(value)) else float(value)


def _atari_game(name: str) -> str | None:
    rom = atari.find_rom(name)
    return rom and atari.game_name(rom)
