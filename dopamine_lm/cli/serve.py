"""`dopamine-lm serve`."""

import os
from typing import TYPE_CHECKING

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError, import_extra

if TYPE_CHECKING:
    from dopamine_lm.serving.listener import Listener

SUMMARY = "Answer programs that ask for actions over HTTP, and learn from their rewards."
REQUIRED = ("base_dir", "port")
EXAMPLE = "dopamine-lm serve --base_dir runs/served --gin_files classic/dqn.gin --port 9900"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_checkpoint_flag(values)
    flags.DEFINE_multi_string("gin_files", [], "With none, a run continues with its config.gin.", flag_values=values)
    flags.DEFINE_integer("seed", None, "By default the run's own, or 0 for a new run.", 0, flag_values=values)
    flags.DEFINE_string("host", "127.0.0.1", "Any but loopback needs $DOPAMINE_LM_TOKEN.", flag_values=values)
    flags.DEFINE_integer("port", None, "0 takes a free one, and prints it.", 0, 65535, flag_values=values)
    flags.DEFINE_bool("no_train", False, "Serve a stored run's --checkpoint, and write nothing.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    from dopamine_lm.serving.listener import TOKEN_VARIABLE, listening

    idle_flags = ("gin_files", "seed") if values.no_train else ("checkpoint",)
    for flag in idle_flags:
        if values[flag].present:
            raise UserError(f"--{flag} has no effect {'with' if values.no_train else 'without'} --no_train.")
    for package in ("jsonschema", "starlette", "uvicorn"):
        import_extra(package, "serve")
    config = Config.read(values.gin_files, values.gin_bindings, values.trust_code).seeded(values.seed)
    with listening(values.host, values.port, os.environ.get(TOKEN_VARIABLE)) as listener:
        if values.no_train:
            _serve_stored(values, config, listener)
        else:
            _train(values, config, listener)


def _train(values: flags.FlagValues, config: Config, listener: "Listener") -> None:
    with api.configured_runner(values.base_dir, config, bool(values.gin_files)) as runner:
        from dopamine_lm.serving import server

        server.train_on_clients(runner, listener)


def _serve_stored(values: flags.FlagValues, config: Config, listener: "Listener") -> None:
    with api.opened_run(values.base_dir, values.checkpoint, config) as stored:
        from dopamine_lm.serving import server

        server.serve_policy(stored.task_to_serve(), listener)
