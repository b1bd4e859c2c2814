"""Lists the public surface: a line for each name that the manual shows, and that a user's program can rely on.

With a release installed: python tests/public_surface.py > tests/fixtures/public_surface.txt

Defaults are left out. A release may improve one, and runs/migrate.py keeps stored runs as they were.
"""

import dataclasses
import importlib.metadata
import inspect
import re
from pathlib import Path

import gymnasium
from absl import flags

import dopamine_lm as dlm
from dopamine_lm.cli.dispatch import COMMANDS
from dopamine_lm.compat import vocabulary
from dopamine_lm.config import parts, state
from dopamine_lm.config.statements import shipped_configs
from dopamine_lm.core.callbacks import Run
from dopamine_lm.core.own_loop import DrivenAgent
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.networks.distributions import Values
from dopamine_lm.writing.tuned_model import TunedModel

# What public functions return, or pass to a user's part, under names that do not depend on our classes'.
METHODS = {
    "Runner": (dlm.Runner, ["run_experiment", "open_agent"]),
    "ClassifierReward": (dlm.ClassifierReward, ["__call__", "of_each_label"]),
    "policy": (SavedPolicy, ["reset", "act", "act_batch", "actions", "q_values", "inspect"]),
    "PolicyClient": (dlm.PolicyClient, ["start_episode", "get_action", "log_action", "log_returns", "end_episode"]),
    "tuned_model": (TunedModel, ["generate"]),
    "open_agent": (DrivenAgent, ["begin_episode", "step", "end_episode", "steps", "finished"]),
}
NETWORK_OUTPUTS = ("q_values", "features", "logits", "atoms", "quantiles", "fractions")


def parameters(label, function, by_position=False):
    yield label
    function = function.__init__ if inspect.isclass(function) else function
    listed = inspect.signature(function).parameters.values() if callable(function) else ()
    for place, each in enumerate(each for each in listed if each.name != "self"):
        has_place = by_position and each.kind is not each.KEYWORD_ONLY
        yield f"{label}: argument {place}, {each.name}" if has_place else f"{label}: {each.name}"


def surface():
    """Yields more than is public. `shown` says which of it the manual shows."""
    dlm.load_gin_configs()
    for name in dlm.__all__:
        has_no_constructor = name in ("Batch", "Encoder", "Loss", "StopTraining", "TextEncoder")
        yield from parameters(f"python {name}", None if has_no_constructor else getattr(dlm, name), by_position=True)
    for owner, (kind, names) in METHODS.items():
        for name in names:
            yield from parameters(f"python {owner}.{name}", getattr(kind, name), by_position=True)
    yield from (f"python Batch: {field}" for field in dlm.Batch._fields)
    yield from (f"python network_output: {field}" for field in Values._fields if field in NETWORK_OUTPUTS)
    yield from (f"python callback's run: {field.name}" for field in dataclasses.fields(Run))

    for name, command in COMMANDS.items():
        values = flags.FlagValues()
        command.define_flags(values)
        yield f"command {name}"
        yield from (f"command {name} --{flag}" for flag in values)

    for part in dict(state.registry.items()).values():
        if part.module == parts.MODULE:
            inputs = tuple(f": {name}" for name in part.denylist)
            yield from (line for line in parameters(f"gin {part.name}", part.wrapped) if not line.endswith(inputs))
    yield from (f"config {name}" for name in shipped_configs())
    # The manual promises that Dopamine's own files run, so it need not spell out each of their names.
    yield from (f"dopamine import {name}" for name in vocabulary.MODULES)
    yield from (f"dopamine %{name.removeprefix('gym_lib.')}" for name in vocabulary.CONSTANTS)
    yield from (f"dopamine @{name}" for name in vocabulary.NAMES)
    yield from (f"dopamine {part}.{name}" for part, names in vocabulary.PARTS.items() for name in names)

    for name, spec in gymnasium.registry.items():
        if spec.namespace == "dopamine_lm":
            yield from parameters(f"env {name}", gymnasium.envs.registration.load_env_creator(spec.entry_point))
    yield from (f"extra {name}" for name in importlib.metadata.metadata("dopamine_lm").get_all("Provides-Extra"))


def shown(line, manual):
    name = re.split(r"[ .]", line.removesuffix(".gin"))[-1].removeprefix("dopamine_lm/").removesuffix("-v0")
    takes_kerass_arguments = line.startswith(("gin Adam:", "gin RMSprop:"))
    is_promised_whole = line.startswith("dopamine ") or takes_kerass_arguments or name == "__call__"
    return is_promised_whole or bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", manual))


if __name__ == "__main__":
    checkout = Path(dlm.__file__).parents[1]
    pages = [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    print("\n".join(sorted(line for line in surface() if shown(line, text))))
