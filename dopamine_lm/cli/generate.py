"""`dopamine-lm generate`."""

import json

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags, encodable
from dopamine_lm.config.settings import report_idle_bindings
from dopamine_lm.errors import UserError, warn
from dopamine_lm.training.configuration import Config

SUMMARY = "Print a tuned model's completions, as JSON Lines."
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
        from dopamine_lm.training.saved_runs import WritingRun

        if not isinstance(stored, WritingRun):
            raise UserError(f"{values.base_dir} holds an agent for an environment, not a tuned model. Use evaluate.")
        report_idle_bindings()
        if values.chat is None and stored.policy.model.tokenizer.has_chat_template:
            warn("The prompt is continued as plain text. Add --chat to send it as a user's message, or --nochat.")
        sent = [[{"role": "user", "content": text}] if values.chat else text for text in prompts]
        model = stored.loaded()
        completions = model.generate(sent, values.beta, values.seed, values.temperature, values.max_new_tokens)
    for prompt, completion in zip(prompts, completions, strict=True):
        record = {"prompt": prompt, "completion": completion}
        readable = json.dumps(record, ensure_ascii=False)
        print(readable if readable.isprintable() and readable == encodable(readable) else json.dumps(record))
