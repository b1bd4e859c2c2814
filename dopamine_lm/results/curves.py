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
    """The metrics of one method, on one task, with one seed."""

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
    if atari_game := _atari_game(name):
        return atari_game
    return f"{name} {game}" if game else name


def read_json(path: Path) -> Iterator[Curve]:
    """Reads one of our baselines, or one of Dopamine's files of published curves."""
    try:
        content = json.loads(read_text(path, "curve file"))
        if isinstance(content, list):
            yield from _dopamine_curves(path, content)
        else:
            yield from _baseline(path, content)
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
    rows: list[Metrics] = [{"steps": int(steps)} for steps in record["steps"]]
    timed = ["steps_per_second"] if "steps_per_second" in record else []
    for name in ("train_return", "eval_return", *timed):
        for row, value in zip(rows, record[name], strict=True):
            row[name] = _number(value)
    method = path.stem.rpartition("_")[0] or path.stem  # METHOD_SEED.json
    task = task_name(record["environment"], record.get("game"))
    yield Curve(f"{method} (baseline)", task, record["seed"], path, rows)


def _dopamine_curves(path: Path, records: list[dict[str, Any]]) -> Iterator[Curve]:
    words = re.findall(r"[A-Za-z]+", path.stem)
    games = set()
    for start, stop in itertools.combinations(range(len(words) + 1), 2):  # a game's name may be several words
        game = _atari_game("".join(words[start:stop]))
        if game:
            games.add(game)
    if len(games) != 1:
        raise UserError(f"Dopamine's curves name their game in the file's name, as in breakout.json. {path} does not.")
    (game,) = games
    runs: dict[tuple[str, int], list[Metrics]] = {}
    seeds: Counter[str] = Counter()
    for written in records:
        record = {key.lower(): value for key, value in written.items()}
        agent = str(record["agent"])
        steps = (int(record["iteration"]) + 1) * _DOPAMINE_ITERATION
        earlier = runs.get((agent, seeds[agent]))
        # An agent's runs are concatenated, so a new run begins wherever the iteration number stops rising.
        if earlier and steps <= earlier[-1]["steps"]:
            seeds[agent] += 1
        rows = runs.setdefault((agent, seeds[agent]), [])
        rows.append({"steps": steps, "train_return": _number(record["value"])})
    for (agent, seed), rows in runs.items():
        yield Curve(f"{agent} (Dopamine)", game, seed, path, rows)


def _number(value: Any) -> float | None:
    if value is None:
        return None
    number = float(value)
    return number if math.isfinite(number) else None


def _atari_game(name: str) -> str | None:
    rom = atari.find_rom(name)
    return atari.game_name(rom) if rom else None
