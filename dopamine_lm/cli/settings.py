"""`dopamine-lm settings`."""

from absl import flags

from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.binding import signature_of
from dopamine_lm.configuration import Config
from dopamine_lm.errors import UserError, did_you_mean

SUMMARY = "List the gin settings with their defaults, or those whose names hold a word."
PATHS = "[WORD...]"
EXAMPLE = "dopamine-lm settings DQNAgent"


def define_flags(values: flags.FlagValues) -> None:
    """This command has no flags."""


def run(values: flags.FlagValues, *words: str) -> None:
    with Config().in_force():
        defaults = _defaults()
    for word in words:
        if not any(word.lower() in name.lower() for name in defaults):
            known = {each for name in defaults for each in (name, *name.split("."))}
            raise UserError(f"No setting's name holds {word!r}.{did_you_mean(word, known)}")
    for name, default in defaults.items():
        if not words or any(word.lower() in name.lower() for word in words):
            print(f"{name} = {default}")


def _defaults() -> settings.Settings:
    our_parts = [part for _, part in sorted(state.registry.items()) if part.module == parts.MODULE]
    defaults = {}
    for part in our_parts:
        denied = part.denylist or ()
        for name, parameter in signature_of(part).parameters.items():
            if parameter.default is not parameter.empty and name not in denied:
                defaults[f"{part.name}.{name}"] = settings.render(parameter.default)
    return defaults
