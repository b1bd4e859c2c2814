"""`dopamine-lm configs`."""

from absl import flags

from dopamine_lm.cli.common import encodable
from dopamine_lm.config import statements
from dopamine_lm.errors import UserError, did_you_mean

SUMMARY = "List the shipped gin configs, or print one."
PATHS = "[NAME...]"
EXAMPLE = "dopamine-lm configs classic/dqn.gin"


def define_flags(values: flags.FlagValues) -> None:
    """This command has no flags."""


def run(values: flags.FlagValues, *names: str) -> None:
    texts = {name: (statements.SHIPPED / name).read_text(encoding="utf-8") for name in statements.shipped_configs()}
    if not names:
        _print_list(texts)
    for given in names:
        name = given.lower().removesuffix(".gin") + ".gin"
        if name not in texts:
            raise UserError(f"There is no shipped config {name!r}.{did_you_mean(name, texts)}")
        print(encodable(texts[name]), end="")


def _print_list(texts: dict[str, str]) -> None:
    width = max(map(len, texts)) + 2
    for name, text in texts.items():
        summary = text.splitlines()[0].removeprefix("# ")
        print(encodable(f"{name:<{width}}{summary}"))
