"""`dopamine-lm export`."""

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags, encodable
from dopamine_lm.configuration import Config

SUMMARY = "Write a run's policy as a SavedModel, or its tuned model as a Hugging Face folder."
REQUIRED = ("base_dir", "output")
EXAMPLE = "dopamine-lm export --base_dir runs/a --output model"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_checkpoint_flag(values)
    flags.DEFINE_string("output", None, "The folder to make.", flag_values=values)
    flags.DEFINE_bool("adapter", False, "Write a model's LoRA adapters alone, as a PEFT folder.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    config = Config.read((), values.gin_bindings, values.trust_code)
    api.export(values.base_dir, config, values.checkpoint, values.output, values.adapter)
    print(encodable(f"Wrote {values.output}."))
