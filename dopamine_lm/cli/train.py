"""`dopamine-lm train`."""

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_run_flags

SUMMARY = "Train an agent, or continue a run."


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    about = "A path, or a shipped config's name. With none, a run continues with its config.gin."
    flags.DEFINE_multi_string("gin_files", [], about, flag_values=values)
    flags.DEFINE_integer("seed", None, "By default the run's own, or 0 for a new run.", 0, flag_values=values)


def run(values: flags.FlagValues) -> None:
    api.train(values.base_dir, values.gin_files, values.gin_bindings, values.seed, values.trust_code)
