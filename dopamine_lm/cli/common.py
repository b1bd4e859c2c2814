"""Flags and output handling that several commands share."""

import sys

from absl import flags


def define_run_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_dir", None, "The run folder.", flag_values=values)
    flags.DEFINE_multi_string("gin_bindings", [], "Such as 'DQNAgent.gamma = 0.9'.", flag_values=values)
    flags.DEFINE_bool("trust_code", False, "Import the modules that the run's config.gin names.", flag_values=values)


def define_checkpoint_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best, or an iteration's number.", flag_values=values)


def encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
