"""`dopamine-lm configs`."""

from absl import flags

from dopamine_lm.config import statements

SUMMARY = "List the shipped gin configs."


def define_flags(values: flags.FlagValues) -> None:
    """This command has no flags."""


def run(values: flags.FlagValues) -> None:
    for name in statements.shipped_configs():
        first_line = (statements.SHIPPED / name).read_text(encoding="utf-8").splitlines()[0]
        print(f"{name:<28}{first_line.removeprefix('# ')}")
