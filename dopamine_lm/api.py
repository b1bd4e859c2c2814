"""The public functions. Each imports TensorFlow only after it has found its files."""

import contextlib
import functools
import importlib
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from dopamine_lm.compat.recognition import is_dopamine_import
from dopamine_lm.compat.translation import in_our_names
from dopamine_lm.config import state, statements, user_code
from dopamine_lm.config.binding import replace_config, run_imports
from dopamine_lm.config.statements import Bindings, Files, Import, Statement
from dopamine_lm.config.values import Count, checked
from dopamine_lm.errors import UserError
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils.backend import require_eager_tensorflow

if TYPE_CHECKING:
    from dopamine_lm.acting.decoding import TokenSampler
    from dopamine_lm.acting.policy import Actor
    from dopamine_lm.acting.saved_policy import Policy
    from dopamine_lm.acting.tuned_model import TunedModel

Path = str | os.PathLike[str]


def load_gin_configs(gin_files: Files = (), gin_bindings: Bindings = ()) -> None:
    """Replaces gin's configuration with these files and then these bindings. On an error, the old one stays."""
    _configure(statements.read(gin_files, gin_bindings))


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
    given = statements.read(gin_files, gin_bindings) + _seed_binding(seed)
    stored = folder.read_config() if folder.holds_run() and not gin_files and folder.checkpoints.any_saved() else []
    with _configured(given, stored, trust_code):
        from dopamine_lm.training.runner import create_runner

        create_runner(base_dir).run_experiment()


def tune(
    base_dir: Path,
    model_name: Path | None = None,
    prompts: Any = None,
    reward_fn: Any = None,
    gin_bindings: Bindings = (),
    seed: int | None = None,
    gin_files: Files = "generation/tune.gin",
    eval_prompts: Any = None,
) -> "TunedModel":
    """Tunes a language model in `base_dir`, or continues that, and returns it. What is None is left to gin.

    Args:
        model_name: a Hub name or a folder.
        prompts: a list of strings or of dicts, or a text, JSON Lines or CSV file.
        reward_fn: from a list of prompts and one of completions to a number each; or (weight, function) pairs.
    """
    given = statements.read(gin_files, gin_bindings) + _seed_binding(seed)
    if model_name is not None:
        given += statements.read_binding(f"TransformerEncoder.model_name = {os.fspath(model_name)!r}")
    # An iterator in place of a list, which config.gin would spell out.
    sources = {"prompts": prompts, "eval_prompts": eval_prompts}
    task: dict[str, Any] = {
        name: iter(each) if isinstance(each, list | tuple) else each for name, each in sources.items()
    }
    task = {name: value for name, value in {**task, "reward_fn": reward_fn}.items() if value is not None}
    with _configured(given, (), trust_code=False):
        from dopamine_lm.tasks.generation import Generation
        from dopamine_lm.training.runner import Runner

        Runner(base_dir, generation=functools.partial(Generation, **task)).run_experiment()
    return cast("TunedModel", load_policy(base_dir))


def load_policy(base_dir: Path, checkpoint: str | int = "latest", trust_code: bool = False) -> "Policy | TunedModel":
    """Returns a run's policy, or its tuned language model. It needs neither the run's replay nor its environment.

    Args:
        checkpoint: 'latest', 'best' or the number of an iteration.
        trust_code: whether to import the modules that the run's config.gin names.
    """
    with _opened(base_dir, checkpoint, (), trust_code) as restored:
        from dopamine_lm.acting.decoding import TokenSampler
        from dopamine_lm.acting.saved_policy import Policy
        from dopamine_lm.acting.tuned_model import TunedModel

        return TunedModel(restored) if isinstance(restored, TokenSampler) else Policy(restored)


def generate(
    base_dir: Path,
    checkpoint: str,
    prompts: list[str],
    beta: float | None,
    seed: int | None,
    gin_bindings: Bindings,
    trust_code: bool,
) -> list[str]:
    """Serves the command line."""
    with _opened(base_dir, checkpoint, gin_bindings, trust_code) as restored:
        from dopamine_lm.acting.decoding import TokenSampler
        from dopamine_lm.acting.tuned_model import TunedModel
        from dopamine_lm.config.settings import report_idle_bindings

        if not isinstance(restored, TokenSampler):
            raise UserError(f"{base_dir} holds an agent for an environment, not a tuned model. Use evaluate.")
        report_idle_bindings()
        return TunedModel(restored).generate(prompts, beta, seed)


def evaluate(
    base_dir: Path,
    checkpoint: str,
    episodes: int | None,
    gin_bindings: Bindings,
    seed: int,
    trust_code: bool,
    transcribe: bool = False,
    video: Path | None = None,
) -> dict[str, Any]:
    """Serves the command line."""
    with _opened(base_dir, checkpoint, gin_bindings, trust_code) as restored:
        from dopamine_lm.config.settings import report_idle_bindings
        from dopamine_lm.training import saved_runs as saved

        result = saved.evaluate(restored, episodes, seed, transcribe, pathlib.Path(video) if video else None)
        report_idle_bindings()
        return result


def collect(
    output: Path,
    episodes: int,
    base_dir: Path | None,
    checkpoint: str,
    gin_files: Files,
    gin_bindings: Bindings,
    scripted: bool,
    epsilon: float | None,
    seed: int,
    trust_code: bool,
) -> dict[str, Any]:
    """Serves the command line."""
    path = pathlib.Path(output).expanduser()
    if path.exists():
        raise UserError(f"{path} exists already. Remove it, or give another --output.")
    if base_dir and gin_files:
        raise UserError("A run has its own configuration. Give --base_dir or --gin_files, and not both.")
    with (
        _opened(base_dir, checkpoint, gin_bindings, trust_code)
        if base_dir
        else _configured(statements.read(gin_files, gin_bindings), (), trust_code)
    ) as restored:
        from dopamine_lm.config.settings import report_idle_bindings
        from dopamine_lm.training import saved_runs as saved

        summary = saved.collect(restored, path, episodes, seed, scripted, epsilon)
        if not gin_files:  # a file's bindings for training are no mistake here
            report_idle_bindings()
        return summary


@contextlib.contextmanager
def _opened(
    base_dir: Path, checkpoint: str | int, gin_bindings: Bindings, trust_code: bool
) -> Iterator["Actor | TokenSampler"]:
    folder = RunFolder.existing(base_dir)
    manifest, weights = folder.checkpoints.policy(checkpoint)
    if foreign := manifest.get("foreign_agent"):
        raise UserError(f"{folder.path} was trained by your own {foreign}, so it holds no policy that we can load.")
    with _configured(statements.read((), gin_bindings), folder.read_config(), trust_code), folder.opened():
        from dopamine_lm.training import saved_runs as saved

        yield saved.restore(manifest, weights)


def _seed_binding(seed: int | None) -> list[Statement]:
    return [] if seed is None else list(statements.read_binding(f"Runner.seed = {checked('seed', Count, seed)}"))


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
    importlib.import_module("dopamine_lm.training.runner")  # registers every gin name
    run_imports([statement for statement in given if not is_dopamine_import(statement)], stored)
    replace_config(in_our_names(given, stored), stored)
