"""`dopamine-lm generate`."""

import json
from typing import Any

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags, encodable
from dopamine_lm.config.settings import report_idle_bindings
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError, warn

SUMMARY = "Print a tuned model's completions, or a dialogue agent's first replies, as JSON Lines."
REQUIRED = ("base_dir", "prompt")
EXAMPLE = "dopamine-lm generate --base_dir runs/lm --prompt 'The film was' --num_samples 3"
_REPLIES_AT_ONCE = 8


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
        from dopamine_lm.writing.task import WritingTask

        if not isinstance(stored.task, WritingTask):
            raise UserError(
                f"{values.base_dir} holds an agent that chooses among actions, and writes no text. "
                "dopamine_lm.load_policy gives its action for an observation, and evaluate plays whole episodes."
            )
        write = _first_replies if stored.task.in_dialogue else _completions
        completions = write(stored, prompts, values)
        report_idle_bindings()
    for prompt, completion in zip(prompts, completions, strict=True):
        record = {"prompt": prompt, "completion": completion}
        readable = json.dumps(record, ensure_ascii=False)
        print(readable if readable.isprintable() and readable == encodable(readable) else json.dumps(record))


def _completions(stored: Any, prompts: list[str], values: flags.FlagValues) -> list[str]:
    if values.chat is None and stored.task.model.tokenizer.has_chat_template:
        warn("The prompt is continued as plain text. Add --chat to send it as a user's message, or --nochat.")
    sent = [[{"role": "user", "content": text}] if values.chat else text for text in prompts]
    return stored.for_user().generate(sent, values.beta, values.seed, values.temperature, values.max_new_tokens)


def _first_replies(stored: Any, openings: list[str], values: flags.FlagValues) -> list[str]:
    """Each text is an episode's first observation, which the model reads as it did in training."""
    from dopamine_lm.envs.time_step import TimeStep
    from dopamine_lm.writing.sampling import PromptSampler, TunedModel

    if values.chat is False:
        raise UserError("In a dialogue, the prompt is always the user's first message. Leave out --nochat.")
    prompts = []
    for opening in openings:
        conversation = stored.task.new_memory()
        conversation.see(TimeStep(opening))
        prompts.append(conversation.prompt)
    model = TunedModel(PromptSampler(stored.task, _REPLIES_AT_ONCE))
    replies = model.generate(prompts, values.beta, values.seed, values.temperature, values.max_new_tokens)
    return [reply.strip() for reply in replies]
