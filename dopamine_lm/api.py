"""The public functions. Each imports TensorFlow only after it has found its files."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dopamine_lm import user_code
from dopamine_lm.backend import require_eager_tensorflow
from dopamine_lm.compat.recognition import is_dopamine_import
from dopamine_lm.compat.translation import in_our_names
from dopamine_lm.config import state, statements
from dopamine_lm.config.binding import replace_config, run_imports
from dopamine_lm.config.statements import Import, Statement
from dopamine_lm.config.values import Count, checked
from dopamine_lm.errors import UserError
from dopamine_lm.runs.folder import RunFolder

if TYPE_CHECKING:
    from dopamine_lm.agents.actor import Actor
    from dopamine_lm.policy import Policy

Path = str | os.PathLike[str]
Files = Path | Sequence[Path] | None
Bindings = str | Sequence[str] | None


def load_gin_configs(gin_files: Files = (), gin_bindings: Bindings = ()) -> None:
    """Replaces gin's configuration with these files and then these bindings. On an error, the old one stays."""
    _configure(_read(gin_files, gin_bindings))


def train(
    base_dir: Path,
    gin_files: Files = (),
    gin_bindings: Bindings = (),
    seed: int | None = None,
    trust_code: bool = False,
) -> None:
    """Trains in `base_dir`, or continues the run there. The caller's own gin configuration is left alone.

    Args:
        gin_files: paths or names of shipped configs. With none, an existing run uses its own config.gin.
        seed: by default the run's own, or 0 for a new run.
        trust_code: whether that config.gin may import modules.
    """
    folder = RunFolder(base_dir)
    given = _read(gin_files, gin_bindings)
    if seed is not None:
        given += statements.read_binding(f"Runner.seed = {checked('seed', Count, seed)}")
    stored = _read_stored(folder) if folder.holds_run() and not gin_files and folder.checkpoints.any_saved() else []
    with _configured(given, stored, trust_code):
        from dopamine_lm.runner import create_runner

        create_runner(base_dir).run_experiment()


def load_policy(base_dir: Path, checkpoint: str | int = "latest", trust_code: bool = False) -> "Policy":
    """Returns a run's policy. It needs neither the run's replay nor its environment.

    Args:
        checkpoint: 'latest', 'best' or the number of an iteration.
        trust_code: whether to import the modules that the run's config.gin names.
    """
    with _opened(base_dir, checkpoint, (), trust_code) as actor:
        from dopamine_lm.policy import Policy

        return Policy(actor)


def evaluate(
    base_dir: Path,
    checkpoint: str,
    episodes: int | None,
    gin_bindings: Bindings,
    seed: int,
    trust_code: bool,
    transcribe: bool = False,
) -> dict[str, Any]:
    """Serves the command line."""
    with _opened(base_dir, checkpoint, gin_bindings, trust_code) as actor:
        from dopamine_lm.config.settings import report_idle_bindings
        from dopamine_lm.saved import evaluate_actor

        result = evaluate_actor(actor, episodes, seed, transcribe)
        report_idle_bindings()
        return result


@contextlib.contextmanager
def _opened(base_dir: Path, checkpoint: str | int, gin_bindings: Bindings, trust_code: bool) -> Iterator["Actor"]:
    folder = RunFolder.existing(base_dir)
    manifest, weights = folder.checkpoints.policy(checkpoint)
    if foreign := manifest.get("foreign_agent"):
        raise UserError(f"{folder.path} was trained by your own {foreign}, so it holds no policy that we can load.")
    with _configured(_read((), gin_bindings), _read_stored(folder), trust_code):
        from dopamine_lm.saved import restore_actor

        yield restore_actor(manifest, weights)


def _read(gin_files: Files, gin_bindings: Bindings) -> list[Statement]:
    files = [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files or ()
    bindings = [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings or ()
    return [
        *(statement for file in files for statement in statements.read_file(file)),
        *(statement for binding in bindings for statement in statements.read_binding(binding)),
    ]


def _read_stored(folder: RunFolder) -> list[Statement]:
    if not folder.config_file.is_file():
        raise UserError(f"{folder.config_file} is missing. Running the run's train command again restores it.")
    return list(statements.read_file(folder.config_file))


@contextlib.contextmanager
def _configured(given: Sequence[Statement], stored: Sequence[Statement], trust_code: bool) -> Iterator[None]:
    """Runs a block under a configuration of its own."""
    named = frozenset(
        statement.module if isinstance(statement, Import) else str(statement.value).rpartition(":")[0]
        for statement in given
    )
    with state.isolated(), user_code.only_modules.set_to(named if stored and not trust_code else None):
        _configure(given, stored)
        yield


def _configure(given: Sequence[Statement], stored: Sequence[Statement] = ()) -> None:
    require_eager_tensorflow()
    importlib.import_module("dopamine_lm.runner")  # registers every gin name
    run_imports([statement for statement in given if not is_dopamine_import(statement)], stored)
    replace_config(in_our_names(given, stored), stored)
