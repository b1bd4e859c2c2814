"""The public functions, and what the commands share. Each imports TensorFlow only after it has found its files."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from dopamine_lm.config.settings import effective, report_idle_bindings
from dopamine_lm.config.statements import Bindings, Files
from dopamine_lm.config.values import Count, PositiveCount, checked
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs.folder import RunFolder, runs_in
from dopamine_lm.sweeps.folder import point_of

if TYPE_CHECKING:
    import pandas

    from dopamine_lm.core.runner import Runner
    from dopamine_lm.core.saved_policy import SavedPolicy
    from dopamine_lm.stored.run import StoredRun
    from dopamine_lm.writing.tuned_model import TunedModel

Path = str | os.PathLike[str]


def load_gin_configs(gin_files: Files = (), gin_bindings: Bindings = ()) -> None:
    """Replaces gin's configuration with these files and then these bindings. On an error, the old one stays."""
    Config.read(gin_files, gin_bindings).install()


def train(
    base_dir: Path,
    gin_files: Files = (),
    gin_bindings: Bindings = (),
    seed: int | None = None,
    trust_code: bool = False,
    callbacks: Sequence[Any] = (),
) -> "pandas.DataFrame":
    """Trains in `base_dir`, or continues the run there, and returns its metrics. The caller's gin config is left alone.

    Args:
        gin_files: paths or names of shipped configs. With none, an existing run uses its own config.gin.
        gin_bindings: lines of gin, or a dict of values by name.
        seed: by default the run's own, or 0 for a new run.
        trust_code: whether that config.gin may import modules.
    """
    config = Config.read(gin_files, gin_bindings, trust_code).seeded(seed)
    with configured_runner(base_dir, config, bool(gin_files)) as runner:
        runner.with_callbacks(callbacks).run_experiment()
    from dopamine_lm.results.sources import load_metrics

    return load_metrics(base_dir)


@contextlib.contextmanager
def configured_runner(base_dir: Path, config: Config, has_files: bool) -> Iterator["Runner"]:
    folder = RunFolder(base_dir)
    stored = folder.read_config() if folder.holds_run() and not has_files and folder.checkpoints.any_saved() else []
    with config.in_force(stored):
        from dopamine_lm.core.runner import create_runner

        yield create_runner(base_dir)


def tune(
    base_dir: Path,
    model_name: Path | None = None,
    prompts: Any = None,
    reward_fn: Any = None,
    gin_bindings: Bindings = (),
    seed: int | None = None,
    gin_files: Files = "generation/tune.gin",
    eval_prompts: Any = None,
    callbacks: Sequence[Any] = (),
    tools: Sequence[Any] | None = None,
    environment_factory: Any = None,
) -> "TunedModel":
    """Tunes a language model in `base_dir`, or continues that, and returns it. What is None is left to gin.

    Args:
        model_name: a Hub name or a folder.
        prompts: a text, JSON Lines or CSV file, or a list. A prompt is a string, a list of chat messages, or a dict
            whose "prompt" is either.
        reward_fn: from a list of prompts and one of completions to a number each, as in TRL. Or a list of such
            functions, or of (weight, function) pairs.
        tools: functions that the model may call, as in TRL.
        environment_factory: makes an object whose methods are such tools, as in TRL.
    """
    config = Config.read(gin_files, gin_bindings).seeded(seed)
    config = config.binding("TransformerEncoder.model_name", model_name and os.fspath(model_name))
    # Lists become iterators, so that config.gin does not spell out every prompt.
    sources = {"prompts": prompts, "eval_prompts": eval_prompts}
    task: dict[str, Any] = {
        name: iter(each) if isinstance(each, list | tuple) else each for name, each in sources.items()
    }
    task |= {"reward_fn": reward_fn, "tools": tools, "environment_factory": environment_factory}
    task = {name: value for name, value in task.items() if value is not None}
    with config.in_force():
        from dopamine_lm.core.runner import Runner
        from dopamine_lm.writing.generation import Generation

        Runner(base_dir, generation=functools.partial(Generation, **task)).with_callbacks(callbacks).run_experiment()
    return cast("TunedModel", load_policy(base_dir))


def load_policy(
    base_dir: Path, checkpoint: str | int = "latest", trust_code: bool = False
) -> "SavedPolicy | TunedModel":
    """Returns a run's policy, or its tuned language model. It needs neither the run's replay nor its environment.

    Args:
        checkpoint: 'latest', 'best' or the number of an iteration.
        trust_code: whether to import the modules that the run's config.gin names.
    """
    with opened_run(base_dir, checkpoint, Config(trust_code=trust_code)) as run:
        return run.for_user()


def export(base_dir: Path, config: Config, checkpoint: str, output: Path, adapter: bool = False) -> None:
    RunFolder.existing(base_dir)
    path = pathlib.Path(output).expanduser().absolute()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Remove it, or give another --output.")
    with opened_run(base_dir, checkpoint, config) as run:
        run.export(path, adapter)


def evaluate(
    base_dir: Path,
    episodes: int | None = None,
    checkpoint: str | int = "latest",
    gin_bindings: Bindings = (),
    seed: int = 0,
    trust_code: bool = False,
) -> Any:
    """Returns what `dopamine-lm evaluate` prints: a dict for a run, and a list of them for a sweep."""
    episodes = checked("episodes", PositiveCount | None, episodes)
    seed = checked("seed", Count, seed)
    results = list(evaluations(base_dir, Config.read((), gin_bindings, trust_code), checkpoint, episodes, seed))
    return results[0] if RunFolder(base_dir).holds_run() else results


def evaluations(
    base_dir: Path,
    config: Config,
    checkpoint: str | int,
    episodes: int | None,
    seed: int,
    transcribe: bool = False,
    video: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields the result of a run, or of each run below a folder."""
    root = RunFolder(base_dir)
    folders = list(map(RunFolder, runs_in(root.path))) or [RunFolder.existing(base_dir)]
    if (transcribe or video) and not root.holds_run():
        raise UserError(f"--transcript and --video are for one run, and {root.path} is a folder of runs.")
    for folder in folders:
        if not (root.holds_run() or folder.checkpoints.any_saved()):
            warn(f"{folder.path} has no checkpoint yet, and is left out.")
            continue
        with opened_run(folder.path, checkpoint, config) as run:
            result = run.evaluate(episodes, seed, transcribe, pathlib.Path(video) if video else None)
            report_idle_bindings()
        if not root.holds_run():
            manifest = folder.policy(checkpoint)[0]
            about = {"point": point_of(folder.path), "seed": int(manifest["settings"]["Runner.seed"])}
            result = {"base_dir": str(folder.path), **about, "steps": manifest["steps"], **result}
        yield result


@contextlib.contextmanager
def opened_run(base_dir: Path, checkpoint: str | int, config: Config) -> Iterator["StoredRun"]:
    folder = RunFolder.existing(base_dir)
    manifest, weights = folder.policy(checkpoint)
    if foreign := manifest.get("foreign_agent"):
        raise UserError(f"{folder.path} was trained by your own {foreign}, so it holds no policy that we can load.")
    with config.in_force(folder.read_config()):
        from dopamine_lm.core.starting import as_stored
        from dopamine_lm.stored.run import kind_of_run

        with as_stored(folder, manifest):
            yield kind_of_run(manifest["settings"])(manifest, weights)


@contextlib.contextmanager
def untrained_run(config: Config) -> Iterator["StoredRun"]:
    """Yields what collects by a configuration alone."""
    with config.in_force():
        from dopamine_lm.stored.run import kind_of_run, runner_for_playing

        runner_for_playing()  # whose settings then have taken effect
        yield kind_of_run(effective())()
