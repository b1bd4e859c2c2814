"""`dopamine-lm train`."""

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_run_flags, encodable
from dopamine_lm.configuration import Config

SUMMARY = "Train an agent, or continue a run."
EXAMPLE = "dopamine-lm train --base_dir runs/a --gin_files classic/dqn.gin --gin_bindings 'Runner.num_iterations = 2'"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    about = "A path, or a shipped config's name. With none, a run continues with its config.gin."
    flags.DEFINE_multi_string("gin_files", [], about, flag_values=values)
    flags.DEFINE_integer("seed", None, "By default the run's own, or 0 for a new run.", 0, flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Check and print the config, and write nothing.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    config = Config.read(values.gin_files, values.gin_bindings, values.trust_code).seeded(values.seed)
    with api.configured_runner(values.base_dir, config, bool(values.gin_files)) as runner:
        if values.dry_run:
            print(encodable(runner.dry_run()), end="")
        else:
            runner.run_experiment()
