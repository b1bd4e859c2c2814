"""Each command's flags, and what it prints. A command imports what is heavy only when it runs."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from absl import flags

from dopamine_lm import api
from dopamine_lm.config import statements
from dopamine_lm.errors import UserError

FLAGS_ONLY = "[FLAGS]"


class Command(NamedTuple):
    summary: str
    define_flags: Callable[[flags.FlagValues], None]
    run: Callable[..., None]  # takes the flags, and any paths
    usage: str = FLAGS_ONLY


def _run_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_dir", None, "The run folder.", flag_values=values)
    flags.DEFINE_multi_string("gin_bindings", [], "Such as 'DQNAgent.gamma = 0.9'.", flag_values=values)
    flags.DEFINE_bool("trust_code", False, "Import the modules that the run's config.gin names.", flag_values=values)


def _checkpoint_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best, or an iteration's number.", flag_values=values)


def _train_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    flags.DEFINE_multi_string(
        "gin_files",
        [],
        "A path, or a shipped config's name. With none, a run continues with its config.gin.",
        flag_values=values,
    )
    flags.DEFINE_integer("seed", None, "By default the run's own, or 0 for a new run.", 0, flag_values=values)


def _train(values: flags.FlagValues) -> None:
    api.train(values.base_dir, values.gin_files, values.gin_bindings, values.seed, values.trust_code)


def _evaluate_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    flags.DEFINE_integer("episodes", None, "By default the run's evaluation_episodes.", 1, flag_values=values)
    _checkpoint_flag(values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes.", 0, flag_values=values)
    flags.DEFINE_bool("transcript", False, "First print an episode, with its Q-values.", flag_values=values)
    flags.DEFINE_string("video", None, "Film the first episode, into an .mp4 or .gif file.", flag_values=values)


def _evaluate(values: flags.FlagValues) -> None:
    if values.video:  # pygame would look for a screen and a sound card, and complain on a server
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    # An environment that prints must not spoil the one JSON object on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        result = api.evaluate(
            values.base_dir,
            values.checkpoint,
            values.episodes,
            values.gin_bindings,
            values.seed,
            values.trust_code,
            values.transcript,
            values.video,
        )
    if values.transcript:
        print(_encodable(result.pop("transcript")), end="\n\n")
    print(json.dumps(result))


def _generate_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    _checkpoint_flag(values)
    flags.DEFINE_multi_string("prompt", [], "The text to continue or answer.", flag_values=values)
    flags.DEFINE_float("beta", None, "The tuning's strength: by default the run's, and 0 for none.", flag_values=values)
    flags.DEFINE_integer("num_samples", 1, "Of each prompt.", 1, flag_values=values)
    flags.DEFINE_integer("seed", None, "Makes the samples repeat.", 0, flag_values=values)


def _generate(values: flags.FlagValues) -> None:
    if not values.prompt:
        raise UserError("--prompt is required.")
    prompts = [prompt for prompt in values.prompt for _ in range(values.num_samples)]
    completions = api.generate(
        values.base_dir, values.checkpoint, prompts, values.beta, values.seed, values.gin_bindings, values.trust_code
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        record = {"prompt": prompt, "completion": completion}
        readable = json.dumps(record, ensure_ascii=False)
        print(readable if readable.isprintable() and readable == _encodable(readable) else json.dumps(record))


def _collect_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    _checkpoint_flag(values)
    flags.DEFINE_string("output", None, "A new JSON Lines file. A name in .gz is packed.", flag_values=values)
    flags.DEFINE_integer("episodes", 100, "Or completions.", 1, flag_values=values)
    flags.DEFINE_multi_string("gin_files", [], "In place of --base_dir, for random play.", flag_values=values)
    flags.DEFINE_bool("scripted", False, "Play by the environment's own scripted policy.", flag_values=values)
    flags.DEFINE_float("epsilon", None, "The share of random moves. By default none.", 0, 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes and the random moves.", 0, flag_values=values)


def _collect(values: flags.FlagValues) -> None:
    if not values.output:
        raise UserError("--output is required: it names the file to write.")
    with contextlib.redirect_stdout(sys.stderr):
        summary = api.collect(**values.flag_values_dict())
    print(json.dumps(summary))


def _sweep_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_dir", None, "The folder for all the runs.", flag_values=values)
    flags.DEFINE_string("sweep_file", None, "TOML, whose keys are the next four flags.", flag_values=values)
    flags.DEFINE_multi_string("gin_files", [], "For every run.", flag_values=values)
    flags.DEFINE_multi_string("gin_bindings", [], "For every run.", flag_values=values)
    flags.DEFINE_multi_string("grid", [], "An axis, such as 'DQNAgent.gamma = [0.9, 0.99]'.", flag_values=values)
    flags.DEFINE_list("seeds", [], "Such as 0,1,2. By default 0.", flag_values=values)
    flags.DEFINE_integer("cpus_per_run", None, "By default a share of the cores, and on Ray 1.", 1, flag_values=values)
    flags.DEFINE_float("gpus_per_run", 0, "On Ray.", 0, flag_values=values)
    flags.DEFINE_string("ray_address", None, "A Ray cluster's HOST:PORT, or auto.", flag_values=values)


def _sweep(values: flags.FlagValues) -> None:
    from dopamine_lm.sweeps import folder, grid, pools, sweep

    if not all(seed.isdecimal() for seed in values.seeds):
        raise UserError(f"--seeds takes whole numbers, such as 0,1,2, and not {','.join(values.seeds)}.")
    if values.gpus_per_run and not values.ray_address:
        raise UserError("--gpus_per_run needs --ray_address. Local runs share whatever GPUs they see.")
    plan = grid.Plan(values.gin_files, values.gin_bindings, values.grid, list(map(int, values.seeds)))
    base_dir, file = Path(values.base_dir).expanduser().absolute(), Path(values.sweep_file or "").expanduser()
    jobs = plan.jobs_after(file, base_dir) if values.sweep_file else plan.jobs(base_dir, beside=Path())
    create_pool: Callable[[], pools.Pool] = functools.partial(pools.LocalPool, len(jobs), values.cpus_per_run)
    if values.ray_address:
        create_pool = functools.partial(
            pools.RayPool, values.ray_address, values.cpus_per_run or 1, values.gpus_per_run
        )
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints there when a node dies
        statuses = sweep.run_sweep(base_dir, jobs, create_pool)
    for status in statuses:
        print(json.dumps(status.summary()))
    if failures := sum(status.state == "failed" for status in statuses):
        raise UserError(f"{failures} of {len(jobs)} runs failed. Each one's output is in its folder's {folder.LOG}.")


def _plot_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "A .png, .svg or .pdf, with a .csv beside it; or a .csv.", flag_values=values)
    flags.DEFINE_string("metric", None, "By default eval_return, or else train_return.", flag_values=values)
    flags.DEFINE_multi_string("method", [], "Show only these. 'old -> new' renames one.", flag_values=values)
    flags.DEFINE_integer("max_steps", None, "Leave out what came later.", 1, flag_values=values)
    flags.DEFINE_enum("panels", "all", ["all", "tasks", "aggregate"], "Which to draw.", flag_values=values)


def _plot(values: flags.FlagValues, *paths: str) -> None:
    from dopamine_lm.results import comparison, report, sources

    if not (paths and values.output):
        raise UserError("Name what to plot and where: dopamine-lm plot DIR... --output FILE")
    compared = comparison.compare(sources.find_curves(paths), values.metric, values.method, values.max_steps)
    print(_encodable(report.write_report(compared, Path(values.output).expanduser(), values.panels)), end="")


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _configs(values: flags.FlagValues) -> None:
    for name in statements.shipped_configs():
        first_line = (statements.SHIPPED / name).read_text(encoding="utf-8").splitlines()[0]
        print(f"{name:<28}{first_line.removeprefix('# ')}")


COMMANDS = {
    "train": Command("Train an agent, or continue a run.", _train_flags, _train),
    "evaluate": Command(
        "Play episodes with a saved policy, and print the returns as JSON.", _evaluate_flags, _evaluate
    ),
    "generate": Command("Print a tuned model's completions, as JSON Lines.", _generate_flags, _generate),
    "collect": Command("Write a data set: from a run, a scripted policy or random play.", _collect_flags, _collect),
    "sweep": Command("Train a grid of bindings and seeds, here or on a Ray cluster.", _sweep_flags, _sweep),
    "plot": Command(
        "Draw runs, sweeps, baselines/NAME and Dopamine's JSON curves.", _plot_flags, _plot, "DIR... --output FILE"
    ),
    "configs": Command("List the shipped gin configs.", lambda values: None, _configs),
}
