"""Finds TextWorld's game files, or generates them."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dopamine_lm.errors import UserError, did_you_mean, import_extra
from dopamine_lm.games.common import Split
from dopamine_lm.utils.output_files import written_whole

_FOLDER_NAMES = {"train": ("train",), "dev": ("dev", "valid"), "test": ("test",)}
_FIRST_SEEDS = {"train": 1, "dev": 1_000_001, "test": 2_000_001}
_MOST_GAMES = 1_000_000


def find_games(path: Path, split: Split) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no TextWorld game or folder at {path}.")
    folders = {}
    if path.is_dir():
        folders = {child.name.lower(): child for child in path.iterdir() if child.is_dir()}
    has_splits = any(name in folders for names in _FOLDER_NAMES.values() for name in names)
    if has_splits or split != "train":
        own = [folders[name] for name in _FOLDER_NAMES[split] if name in folders]
        if not own:
            raise UserError(f"{path} has no folder named {split}, so it has no such split.")
        path = own[0]
    games = sorted(path.rglob("*.z8")) if path.is_dir() else [path]
    if not games or games[0].suffix != ".z8":
        raise UserError(f"{path} holds no .z8 game. TextWorld has not played .ulx files since its version 1.7.")
    for game in games:
        if not game.with_suffix(".json").is_file():
            raise UserError(f"{game} needs the .json file that TextWorld made beside it, to list its commands.")
    return games


class GeneratedGames(Sequence[Path]):
    """A split's games, each generated from its own seed on first use. That takes seconds, so they are kept on disk."""

    def __init__(self, challenge: str, settings: Mapping[str, Any], split: Split, count: int) -> None:
        known = import_extra("textworld.challenges", "textworld").CHALLENGES
        if challenge not in known:
            raise UserError(f"TextWorld has no challenge {challenge!r}.{did_you_mean(challenge, known)}")
        if count > _MOST_GAMES:
            raise UserError(f"num_games is {count}, and the splits would overlap beyond {_MOST_GAMES:,}.")
        # These two challenges also hold out some of their objects for testing.
        held_out: dict[str, dict[str, Any]] = {
            "tw-cooking": {"split": _FOLDER_NAMES[split][-1]},
            "tw-simple": {"test": split == "test"},
        }
        options = {**held_out.get(challenge, {}), **settings}
        self._arguments = [challenge, *_as_flags(options)]
        self._seeds = range(_FIRST_SEEDS[split], _FIRST_SEEDS[split] + count)
        version = import_extra("textworld", "textworld").__version__
        made_from = json.dumps([version, *self._arguments])
        digest = hashlib.sha256(made_from.encode()).hexdigest()
        cache = Path(os.environ.get("DOPAMINE_LM_CACHE") or "~/.cache/dopamine_lm").expanduser()
        self._folder = cache / f"{challenge}-{digest[:12]}"
        self[0]  # generate one game now, so that bad settings fail early

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: Any) -> Any:
        game = self._folder / f"{self._seeds[index]}.z8"
        if not game.exists():
            with written_whole(game) as made:  # the .z8 appears last, so its presence marks a complete game
                self._make(self._seeds[index], made)
                made.with_suffix(".json").replace(game.with_suffix(".json"))
        return game

    def _make(self, seed: int, path: Path) -> None:
        command = [sys.executable, _tw_make(), *self._arguments, f"--seed={seed}", f"--output={path}", "--silent"]
        # TextWorld's generator iterates over sets, so it is reproducible only with a fixed hash seed.
        environment = {**os.environ, "PYTHONHASHSEED": "0"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
        if result.returncode:
            lines = result.stderr.strip().splitlines()
            reason = lines[-1] if lines else f"status {result.returncode}"
            raise UserError(f"TextWorld could not make {' '.join(self._arguments)} with seed {seed}: {reason}")


def _tw_make() -> str:
    """Finds the tw-make script through pip's record of it, since it need not be beside Python or on the PATH."""
    installed = importlib.metadata.files("textworld") or ()
    recorded = [str(file.locate()) for file in installed if file.name == "tw-make"]
    for program in (*recorded, shutil.which("tw-make")):
        if program and os.path.isfile(program):
            return program
    raise UserError("TextWorld's program tw-make is missing. Install the package textworld again.")


def _as_flags(settings: Mapping[str, Any]) -> list[str]:
    given = {f"--{name.replace('_', '-')}": value for name, value in sorted(settings.items()) if value is not False}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
