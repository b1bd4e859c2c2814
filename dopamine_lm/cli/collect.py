"""`dopamine-lm collect`."""

import contextlib
import json
import sys
from typing import Any

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags
from dopamine_lm.errors import UserError
from dopamine_lm.training.configuration import Config

SUMMARY = "Write a data set: from a run, a scripted policy or random play."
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
    if not values.output:
        raise UserError("--output is required: it names the file to write.")
    if values.base_dir and values.gin_files:
        raise UserError("A run has its own configuration. Give --base_dir or --gin_files, and not both.")
    config = Config.read(values.gin_files, values.gin_bindings, values.trust_code)
    options: dict[str, Any] = {
        name: values[name].value for name in ("base_dir", "checkpoint", "scripted", "epsilon", "seed")
    }
    with contextlib.redirect_stdout(sys.stderr):
        summary = api.collect(values.output, config, values.episodes, **options)
    print(json.dumps(summary))
