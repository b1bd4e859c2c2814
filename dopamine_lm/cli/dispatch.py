"""The command line. Flags live in their own FlagValues, so a host program's absl flags are untouched."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

import dopamine_lm
from dopamine_lm.cli import collect, configs, evaluate, export, generate, plot, serve, settings, sweep, train
from dopamine_lm.errors import EnvironmentCrash, RunWarning, UserError, did_you_mean, for_terminal

# Each module has SUMMARY, EXAMPLE, define_flags and run, and may have PATHS and REQUIRED.
# It imports TensorFlow or pandas only inside `run`.
COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, evaluate, generate, export, serve, collect, sweep, plot, configs, settings)
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except (UserError, EnvironmentCrash) as error:
            if isinstance(error, EnvironmentCrash) and error.__cause__:
                traceback.print_exception(error.__cause__)
            print(f"Error: {_own_message(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("Interrupted. The same command continues from the last checkpoint.", file=sys.stderr)
            return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        summaries = "".join(f"  {name:<10}{command.SUMMARY}\n" for name, command in COMMANDS.items())
        print(f"Usage: dopamine-lm COMMAND [FLAGS]\n\n{summaries}\nExample: {train.EXAMPLE}\n")
        print("`dopamine-lm COMMAND --help` lists a command's flags, and `dopamine-lm --version` prints the version.")
        return
    if arguments[0] == "--version":
        print(f"dopamine-lm {dopamine_lm.__version__}")
        return
    name = arguments[0]
    if name not in COMMANDS:
        raise UserError(
            f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} There are: {', '.join(COMMANDS)}."
        )
    command = COMMANDS[name]
    values = flags.FlagValues()
    values.set_gnu_getopt()  # flags may follow paths
    command.define_flags(values)
    if {"-h", "--help", "--helpfull"}.intersection(arguments):
        print(f"Usage: dopamine-lm {name} {getattr(command, 'PATHS', '[FLAGS]')}\n\n{command.SUMMARY}\n")
        print(f"Example: {command.EXAMPLE}\n")
        flags_help = values.get_help(include_special_flags=False)
        print(flags_help.split(":\n", 1)[-1])  # without absl's heading
        return
    try:
        _, *paths = values(arguments)
    except flags.Error as error:
        raise UserError(f"{error}\n`dopamine-lm {name} --help` lists the flags.") from None
    if paths and not hasattr(command, "PATHS"):
        raise UserError(
            f"{paths[0]!r} belongs to no flag. Quote each binding, and repeat --gin_files and --gin_bindings."
        )
    required_by_default = ["base_dir"] if "base_dir" in values else []
    for flag in getattr(command, "REQUIRED", required_by_default):
        if values[flag].value in (None, "", []):
            raise UserError(f"--{flag} is required. `dopamine-lm {name} --help` has an example.")
    command.run(values, *paths)


def _own_message(error: Exception) -> str:
    """Drops what gin and Keras add to an exception as it passes through them."""
    message = str(error).split("\n  In call to configurable")[0]
    if message.startswith("Exception encountered when calling"):
        from_bold_on = message.split("\x1b[1m")[-1]  # Keras sets the innermost message in bold
        message = from_bold_on.split("\x1b[0m")[0]
    return for_terminal(message)


def _show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **others: Any) -> None:
    if issubclass(category, RunWarning):
        sys.stderr.write(f"Warning: {message}\n")
    else:
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))
