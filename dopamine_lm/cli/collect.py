"""`dopamine-lm collect`."""

import contextlib
import json
import sys
from pathlib import Path

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags
from dopamine_lm.config.settings import report_idle_bindings
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError

SUMMARY = "Write a data set: from a run, a scripted policy or random play."
REQUIRED = ("output",)
EXAMPLE = "dopamine-lm collect --base_dir runs/a --output episodes.jsonl --episodes 10"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_checkpoint_flag(values)
    flags.DEFINE_string("output", None, "A new JSON Lines file. A name in .gz is packed.", flag_values=values)
    flags.DEFINE_integer("episodes", 100, "Or completions.", 1, flag_values=values)
    flags.DEFINE_multi_string("gin_files", [], "In place of --base_dir, for random play.", flag_values=values)
    flags.DEFINE_bool("scripted", False, "Play by the environment's own scripted policy.", flag_values=values)
    flags.DEFINE_float("epsilon", None, "The share of random moves. By default none.", 0, 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes and the random moves.", 0, flag_values=values)


def run(values: flags.FlagValues) -> None:
    if values.base_dir and values.gin_files:
        raise UserError("A run has its own configuration. Give --base_dir or --gin_files, and not both.")
    path = Path(values.output).expanduser()
    if path.exists():
        raise UserError(f"{path} exists already. Remove it, or give another --output.")
    config = Config.read(values.gin_files, values.gin_bindings, values.trust_code)
    if values.base_dir:
        source = api.opened_run(values.base_dir, values.checkpoint, config)
    else:
        source = api.untrained_run(config)
    with contextlib.redirect_stdout(sys.stderr), source as stored:
        summary = stored.collect(path, values.episodes, values.seed, values.scripted, values.epsilon)
        if not any(each.origin.file for each in config.given):  # a file's bindings for training are no mistake here
            report_idle_bindings()
    print(json.dumps(summary))
