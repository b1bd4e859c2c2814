"""Starts a run from another run's weights, or checks that it matches the checkpoint that it continues."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dopamine_lm.config import state
from dopamine_lm.config.binding import inherit
from dopamine_lm.config.settings import Settings, unsafe_differences
from dopamine_lm.context import set_to
from dopamine_lm.envs.spec import EnvSpec, stored_spec
from dopamine_lm.errors import UserError, warn, warned
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.scaling import OBSERVATION_SUMS, REWARD_SUMS
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import Checkpoint, State
from dopamine_lm.runs.folder import RunFolder

TO_CONTINUE = "to continue it, or use a new base_dir; Runner.init_from starts that from this run's weights."


class EarlierRun(NamedTuple):
    """The policy that `Runner.init_from` names."""

    path: str
    manifest: State
    weights: Mapping[str, np.ndarray]


# Each reads a folder that is no run of ours, or returns None if that is not of its kind. Plugins add them.
OTHER_STARTS: list[Callable[[str | os.PathLike[str]], EarlierRun | None]] = []


def earlier_run(path: str | os.PathLike[str], checkpoint: str | int = "latest") -> EarlierRun:
    """Reads what `Runner.init_from` names."""
    for read in OTHER_STARTS:
        if found := read(path):
            return found
    return EarlierRun(os.fspath(path), *RunFolder.existing(path).policy(checkpoint))


@contextlib.contextmanager
def as_stored(folder: RunFolder, manifest: State | None) -> Iterator[None]:
    """Runs a block that builds a run's parts. They get what the run inherits, and read by its stored spaces."""
    if manifest:
        state.resumed.update(manifest["settings"])
        inherit(migrate.inherited(manifest["settings"], folder.began_in), str(folder.path))
    with set_to(stored_spec, spec_in(manifest or {})), set_to(warned, set()):
        yield


def spec_in(manifest: State) -> EnvSpec | None:
    """Returns the spaces that a checkpoint stores, if it has any."""
    spaces = manifest.get("environment")
    return EnvSpec(**spaces) if spaces else None


@contextlib.contextmanager
def starting_from(earlier: str | os.PathLike[str], saved: Checkpoint | None) -> Iterator[State]:
    """Gives a run what the weights that it starts from need: layer norms, motion gain, pooling, a table's columns.

    Yields the manifest that says what those are: the earlier run's, or the run's own once it has been `saved`.
    """
    manifest = saved.manifest if saved else earlier_run(earlier).manifest
    settings = manifest["settings"]
    if saved is None:
        state.started_from.update(settings)
    norms = {name: value for name, value in settings.items() if name.endswith(".layer_norm") and value == "True"}
    gains = {name: value for name, value in settings.items() if name.endswith(".motion_gain") and value != "0.0"}
    poolings = {name: value for name, value in settings.items() if name.endswith(".pooling") and value == "'mean'"}
    inherit(norms | gains | poolings, os.fspath(earlier))
    spec = spec_in(manifest)
    with set_to(stored_spec, spec if spec and spec.action_names else stored_spec.get()):
        yield manifest


def start_from_weights(network: QNetwork, earlier: EarlierRun, learns_values: bool) -> None:
    """Takes the weights that fit, with the scaling that they learned under."""
    path = earlier.path
    if "environment" not in earlier.manifest:
        raise UserError(f"Runner.init_from: {path} is no run, and this agent cannot start from it.")
    weights = migrate.weights(earlier.weights, earlier.manifest, network)
    fresh = network.scaling.weights()
    if not learns_values:  # logits have no unit
        weights.pop(REWARD_SUMS, None)
    for name, sums in fresh.items():
        reader = "head/" if name == REWARD_SUMS else "encoder/0"
        if not _has_weights_for(network, reader, weights):
            weights[name] = sums  # those layers start afresh, and so do their statistics
    unmatched, unused = network.load_matching(weights)
    if len(unmatched) == len(network.variables):
        raise UserError(f"Runner.init_from: none of the weights in {path} fits this run's network.")
    if dropped := [name for name in unused if name.startswith(OBSERVATION_SUMS)]:
        warn(f"Runner.init_from: {path} standardized observations that this run reads otherwise ({dropped[0]}).")
    if learns_values and fresh.keys() - network.scaling.weights().keys():
        warn(
            f"Runner.init_from: the weights in {path} learned from rewards or observations as they come, so this run "
            "does not scale those either."
        )
    if unmatched:
        warn(f"Runner.init_from: nothing in {path} fits {', '.join(unmatched)}, which start afresh.")


def require_same_experiment(
    folder: RunFolder, manifest: State, now: Settings, spec: EnvSpec | None, foreign_agent: str | None
) -> None:
    """Refuses to continue a run with another agent, command, setting or spaces than its checkpoint's `manifest` has."""
    then = manifest["settings"]
    was_served = "Server.max_episodes" in then
    if was_served != ("Server.max_episodes" in now):
        command = "serve" if was_served else "train"
        raise UserError(f"The run in {folder.path} was made by `dopamine-lm {command}`. Use that {TO_CONTINUE}")
    if manifest["foreign_agent"] != foreign_agent:
        ours = "our DQNAgent"
        differences = [f"the agent: was {manifest['foreign_agent'] or ours}, now {foreign_agent or ours}"]
    else:
        differences = unsafe_differences(then, now)
    if differences:
        listed = "\n  ".join([f"The run in {folder.path} was made with other settings:", *differences])
        raise UserError(f"{listed}\nRestore them {TO_CONTINUE}")
    if spec:
        spec.require_same(EnvSpec(**manifest["environment"]), "The environment", "the saved run's")


def _has_weights_for(network: QNetwork, prefix: str, weights: Mapping[str, np.ndarray]) -> bool:
    own = {name: tuple(variable.shape) for name, variable in network.variables.items() if name.startswith(prefix)}
    return not own or any(name in weights and weights[name].shape == shape for name, shape in own.items())
