"""`dopamine-lm generate`."""

import json

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags, encodable
from dopamine_lm.config.settings import report_idle_bindings
from dopamine_lm.configuration import Config

SUMMARY = "Print a tuned model's completions, or a dialogue agent's first replies, as JSON Lines."
REQUIRED = ("base_dir", "prompt")
EXAMPLE = "dopamine-lm generate --base_dir runs/lm --prompt 'The film was' --num_samples 3"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_checkpoint_flag(values)
    flags.DEFINE_multi_string("prompt", [], "The text to continue or answer.", flag_values=values)
    flags.DEFINE_float("beta", None, "The tuning's strength: by default the run's, and 0 for none.", flag_values=values)
    flags.DEFINE_bool("chat", None, "Send the prompt as a user's message, in the model's template.", flag_values=values)
    flags.DEFINE_float("temperature", None, "By default the run's. 0 is greedy.", 0, flag_values=values)
    flags.DEFINE_integer("max_new_tokens", None, "By default the run's.", 1, flag_values=values)
    flags.DEFINE_integer("num_samples", 1, "Of each prompt.", 1, flag_values=values)
    flags.DEFINE_integer("seed", None, "Makes the samples repeat.", 0, flag_values=values)


def run(values: flags.FlagValues) -> None:
    prompts = [prompt for prompt in values.prompt for _ in range(values.num_samples)]
    config = Config.read((), values.gin_bindings, values.trust_code)
    with api.opened_run(values.base_dir, values.checkpoint, config) as stored:
        completions = stored.generate(
            prompts,
            values.chat,
            beta=values.beta,
            seed=values.seed,
            temperature=values.temperature,
            max_new_tokens=values.max_new_tokens,
        )
        report_idle_bindings()
    for prompt, completion in zip(prompts, completions, strict=True):
        record = {"prompt": prompt, "completion": completion}
        readable = json.dumps(record, ensure_ascii=False)
        print(readable if readable.isprintable() and readable == encodable(readable) else json.dumps(record))
