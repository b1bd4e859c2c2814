"""The command line. Flags live in their own FlagValues, so a host program's absl flags are untouched."""

import contextlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from absl import flags

from dopamine_lm import api
from dopamine_lm.config import statements
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError, did_you_mean


class Command(NamedTuple):
    summary: str
    define_flags: Callable[[flags.FlagValues], None]
    run: Callable[[flags.FlagValues], None]


def _run_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_dir", None, "The run folder.", flag_values=values)
    flags.DEFINE_multi_string("gin_bindings", [], "Such as 'DQNAgent.gamma = 0.9'.", flag_values=values)
    flags.DEFINE_bool("trust_code", False, "Import the modules that the run's config.gin names.", flag_values=values)


def _checkpoint_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("checkpoint", "latest", "latest, best, or an iteration's number.", flag_values=values)


def _train_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    flags.DEFINE_multi_string(
        "gin_files",
        [],
        "A path, or a shipped config's name. With none, a run continues with its config.gin.",
        flag_values=values,
    )
    flags.DEFINE_integer("seed", None, "By default the run's own, or 0 for a new run.", 0, flag_values=values)


def _train(values: flags.FlagValues) -> None:
    api.train(values.base_dir, values.gin_files, values.gin_bindings, values.seed, values.trust_code)


def _evaluate_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    flags.DEFINE_integer("episodes", None, "By default the run's evaluation_episodes.", 1, flag_values=values)
    _checkpoint_flag(values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes.", 0, flag_values=values)
    flags.DEFINE_bool("transcript", False, "First print an episode, with its Q-values.", flag_values=values)


def _evaluate(values: flags.FlagValues) -> None:
    # An environment that prints must not spoil the one JSON object on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        result = api.evaluate(
            values.base_dir,
            values.checkpoint,
            values.episodes,
            values.gin_bindings,
            values.seed,
            values.trust_code,
            values.transcript,
        )
    if values.transcript:
        print(_encodable(result.pop("transcript")), end="\n\n")
    print(json.dumps(result))


def _generate_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    _checkpoint_flag(values)
    flags.DEFINE_multi_string("prompt", [], "The text to continue or answer.", flag_values=values)
    flags.DEFINE_float("beta", None, "The tuning's strength: by default the run's, and 0 for none.", flag_values=values)
    flags.DEFINE_integer("num_samples", 1, "Of each prompt.", 1, flag_values=values)
    flags.DEFINE_integer("seed", None, "Makes the samples repeat.", 0, flag_values=values)


def _generate(values: flags.FlagValues) -> None:
    if not values.prompt:
        raise UserError("--prompt is required.")
    prompts = [prompt for prompt in values.prompt for _ in range(values.num_samples)]
    completions = api.generate(
        values.base_dir, values.checkpoint, prompts, values.beta, values.seed, values.gin_bindings, values.trust_code
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        record = {"prompt": prompt, "completion": completion}
        readable = json.dumps(record, ensure_ascii=False)
        print(readable if readable.isprintable() and readable == _encodable(readable) else json.dumps(record))


def _collect_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    _checkpoint_flag(values)
    flags.DEFINE_string("output", None, "A new JSON Lines file. A name in .gz is packed.", flag_values=values)
    flags.DEFINE_integer("episodes", 100, "Or completions.", 1, flag_values=values)
    flags.DEFINE_multi_string("gin_files", [], "In place of --base_dir, for random play.", flag_values=values)
    flags.DEFINE_bool("scripted", False, "Play by the environment's own scripted policy.", flag_values=values)
    flags.DEFINE_float("epsilon", None, "The share of random moves. By default none.", 0, 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes and the random moves.", 0, flag_values=values)


def _collect(values: flags.FlagValues) -> None:
    if not values.output:
        raise UserError("--output is required: it names the file to write.")
    with contextlib.redirect_stdout(sys.stderr):
        summary = api.collect(**values.flag_values_dict())
    print(json.dumps(summary))


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _configs(values: flags.FlagValues) -> None:
    for name in statements.shipped_configs():
        first_line = (statements.SHIPPED / name).read_text(encoding="utf-8").splitlines()[0]
        print(f"{name:<28}{first_line.removeprefix('# ')}")


COMMANDS = {
    "train": Command("Train an agent, or continue a run.", _train_flags, _train),
    "evaluate": Command(
        "Play episodes with a saved policy, and print the returns as JSON.", _evaluate_flags, _evaluate
    ),
    "generate": Command("Print a tuned model's completions, as JSON Lines.", _generate_flags, _generate),
    "collect": Command("Write a data set: from a run, a scripted policy or random play.", _collect_flags, _collect),
    "configs": Command("List the shipped gin configs.", lambda values: None, _configs),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow's start-up notes would bury ours
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except UserError as error:
            print(f"Error: {_own_message(error)}", file=sys.stderr)
            return 1
        except EnvironmentCrash as error:
            traceback.print_exception(error.__cause__)
            print(f"Error: {_own_message(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("Interrupted. The same command continues from the last checkpoint.", file=sys.stderr)
            return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        summaries = "".join(f"  {name:<10}{command.summary}\n" for name, command in COMMANDS.items())
        print(f"Usage: dopamine-lm COMMAND [FLAGS]\n\n{summaries}\n`dopamine-lm COMMAND --help` lists the flags.")
        return
    name = arguments[0]
    if name not in COMMANDS:
        raise UserError(
            f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} There are: {', '.join(COMMANDS)}."
        )
    command, values = COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    if {"-h", "--help", "--helpfull"}.intersection(arguments):
        print(f"Usage: dopamine-lm {name} [FLAGS]\n\n{command.summary}\n")
        print(values.get_help(include_special_flags=False).split(":\n", 1)[-1])
        return
    try:
        _, *stray = values(arguments)
    except flags.Error as error:
        raise UserError(f"{error}\n`dopamine-lm {name} --help` lists the flags.") from None
    if stray:
        raise UserError(
            f"{stray[0]!r} belongs to no flag. Quote each binding, and repeat --gin_files and --gin_bindings."
        )
    if "base_dir" in values and not values.base_dir and name != "collect":
        raise UserError("--base_dir is required: it names the run folder.")
    command.run(values)


def _own_message(error: Exception) -> str:
    """Drops what gin and Keras add to an exception as it passes through them."""
    message = str(error).split("\n  In call to configurable")[0]
    return message.split("\x1b[1m")[-1].split("\x1b[0m")[0]


def _show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **others: Any) -> None:
    ours = issubclass(category, RunWarning)
    sys.stderr.write(f"Warning: {message}\n" if ours else warnings.formatwarning(message, category, filename, lineno))
