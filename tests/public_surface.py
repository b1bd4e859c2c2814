"""Lists the public surface, a line for each thing that a user's program can rely on.

With a release installed: python tests/public_surface.py > tests/fixtures/public_surface.txt
"""

import dataclasses
import importlib.metadata
import inspect
from pathlib import Path

import gymnasium
from absl import flags

import dopamine_lm as dlm
from dopamine_lm.acting.saved_policy import SavedPolicy
from dopamine_lm.acting.tuned_model import TunedModel
from dopamine_lm.cli.dispatch import COMMANDS
from dopamine_lm.compat import vocabulary
from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.statements import shipped_configs
from dopamine_lm.networks.distributions import Values
from dopamine_lm.training.callbacks import Run
from dopamine_lm.training.own_loop import DrivenAgent

# What public functions return, or pass to a user's part, under names that do not depend on our classes'.
METHODS = {
    "Runner": (dlm.Runner, ["run_experiment", "open_agent"]),
    "ClassifierReward": (dlm.ClassifierReward, ["__call__"]),
    "Loss": (dlm.Loss, ["__call__"]),
    "Encoder": (dlm.Encoder, ["call"]),
    "TextEncoder": (dlm.TextEncoder, ["call", "prepare"]),
    "policy": (SavedPolicy, ["reset", "act", "q_values", "inspect"]),
    "PolicyClient": (dlm.PolicyClient, ["start_episode", "get_action", "log_action", "log_returns", "end_episode"]),
    "tuned_model": (TunedModel, ["generate"]),
    "open_agent": (DrivenAgent, ["begin_episode", "step", "end_episode", "steps", "finished"]),
}


def parameters(label, function):
    yield label
    function = function.__init__ if inspect.isclass(function) else function
    listed = inspect.signature(function).parameters.values() if callable(function) else ()
    for place, each in enumerate(each for each in listed if each.name != "self"):
        position = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place}"
        default = "" if each.default is each.empty else f" = {settings.render(each.default)}"
        yield f"{label}: {position}, {each.name}{default}".replace(str(Path(dlm.__file__).parents[1]), "")


def surface():
    dlm.load_gin_configs()
    for name in dlm.__all__:
        has_no_constructor = name in ("Batch", "Encoder", "Loss", "StopTraining", "TextEncoder")
        yield from parameters(f"python {name}", None if has_no_constructor else getattr(dlm, name))
    for owner, (kind, names) in METHODS.items():
        for name in names:
            yield from parameters(f"python {owner}.{name}", getattr(kind, name))
    for name, kind in {"Batch": dlm.Batch, "network_output": Values}.items():
        yield from (f"python {name}: field {place}, {field}" for place, field in enumerate(kind._fields))
    yield from (f"python callback's run: {field.name}" for field in dataclasses.fields(Run))

    for name, command in COMMANDS.items():
        values = flags.FlagValues()
        command.define_flags(values)
        yield f"command {name}"
        yield from (f"command {name} --{flag} = {values[flag].default!r}" for flag in values)

    for selector, part in state.registry.items():
        if part.module == parts.MODULE:
            yield from parameters(f"gin {selector}", part.wrapped)
    yield from (f"config {name}" for name in shipped_configs())
    yield from (f"dopamine import {name}" for name in vocabulary.MODULES)
    yield from (f"dopamine %{name.removeprefix('gym_lib.')}" for name in vocabulary.CONSTANTS)
    yield from (f"dopamine @{name}" for name in vocabulary.NAMES)
    yield from (f"dopamine {part}.{name}" for part, names in vocabulary.PARTS.items() for name in names)

    for name, spec in gymnasium.registry.items():
        if spec.namespace == "dopamine_lm":
            yield from parameters(f"env {name}", gymnasium.envs.registration.load_env_creator(spec.entry_point))
    yield from (f"extra {name}" for name in importlib.metadata.metadata("dopamine_lm").get_all("Provides-Extra"))


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
