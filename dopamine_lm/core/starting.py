"""Starts a run from another run's weights, or checks that it matches the checkpoint that it continues."""

import os
from collections.abc import Mapping

import numpy as np

from dopamine_lm.config import settings
from dopamine_lm.config.binding import inherit
from dopamine_lm.core.agent import Agent
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.scaling import OBSERVATION_SUMS, REWARD_SUMS
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training.trainer import Training
from dopamine_lm.writing.decoding import Decoding
from dopamine_lm.writing.lora.network import Lora, saved_adapters
from dopamine_lm.writing.task import MAX_NEW_TOKENS, set_default_new_tokens

TO_CONTINUE = "to continue it, or use a new base_dir; Runner.init_from starts that from this run's weights."


def inherit_norms(source: str | os.PathLike[str], saved: Checkpoint | None) -> None:
    """Gives a run the layer norms of the one that it starts from, without which those weights would mean nothing."""
    manifest = saved.manifest if saved else RunFolder.existing(source).policy("latest")[0]
    norms = {name: value for name, value in manifest["settings"].items() if name.endswith(".layer_norm")}
    inherit({name: value for name, value in norms.items() if value == "True"}, os.fspath(source))


def keep_new_tokens_of(source: str | os.PathLike[str]) -> None:
    """By default, a run writes replies as long as the run that it starts from, whose logs may have set that."""
    manifest, _ = RunFolder.existing(source).policy("latest")
    if MAX_NEW_TOKENS in manifest["settings"]:
        set_default_new_tokens(max(int(manifest["settings"][MAX_NEW_TOKENS]), Decoding().max_new_tokens))


def initialize_weights(
    agent: Agent, source: str | os.PathLike[str], checkpoint: str | int, effective: settings.Settings
) -> None:
    manifest, weights = RunFolder.existing(source).policy(checkpoint)
    network = agent.task.network
    if isinstance(network.encoder, Lora):
        with located(f"Runner.init_from, {source}"):
            _start_from_adapters(network.encoder, weights, manifest["settings"], effective)
        return
    unmatched = _start_from_weights(agent, migrate.weights(weights, manifest, network), source)
    if len(unmatched) == len(network.variables):
        raise UserError(f"Runner.init_from: none of the weights in {source} fits this run's network.")
    if unmatched:
        warn(f"Runner.init_from: nothing in {source} fits {', '.join(unmatched)}, which start afresh.")
    agent.learner.sync_target()


def _start_from_weights(agent: Agent, weights: dict[str, np.ndarray], source: str | os.PathLike[str]) -> list[str]:
    """Takes the weights that fit, with the scaling that they learned under. Returns the variables that got none."""
    network = agent.task.network
    fresh = network.scaling.weights()
    if not agent.learner.objective.learns_values:  # logits have no unit
        weights.pop(REWARD_SUMS, None)
    for name, sums in fresh.items():
        reader = "encoder/0" if name != REWARD_SUMS else "head/"
        if not _has_weights_for(network, reader, weights):
            weights[name] = sums  # those layers start afresh, and so do their statistics
    unmatched, unused = network.load_matching(weights)
    if dropped := [name for name in unused if name.startswith(OBSERVATION_SUMS)]:
        warn(f"Runner.init_from: {source} standardized observations that this run reads otherwise ({dropped[0]}).")
    if agent.learner.objective.learns_values and fresh.keys() - network.scaling.weights().keys():
        warn(
            f"Runner.init_from: the weights in {source} learned from rewards or observations as they come, so this run "
            "does not scale those either."
        )
    return unmatched


def _has_weights_for(network: QNetwork, prefix: str, weights: Mapping[str, np.ndarray]) -> bool:
    own = {name: tuple(variable.shape) for name, variable in network.variables.items() if name.startswith(prefix)}
    return not own or any(name in weights and weights[name].shape == shape for name, shape in own.items())


def _start_from_adapters(
    lora: Lora, weights: Mapping[str, np.ndarray], then: settings.Settings, now: settings.Settings
) -> None:
    if not (adapters := saved_adapters(weights)):
        raise UserError("that run has no LoRA adapters. Runs of generation/lora.gin have")
    name, revision = "TransformerEncoder.model_name", "TransformerEncoder.revision"
    if then[revision] != now[revision]:
        raise UserError(f"its adapters are for {then[name]} at {then[revision]}. Bind that {name} and {revision}")
    lora.start_from(adapters)


def require_same_experiment(
    folder: RunFolder, checkpoint: Checkpoint, effective: settings.Settings, training: Training
) -> None:
    then, now = (name or "our DQNAgent" for name in (checkpoint.manifest["foreign_agent"], training.foreign_agent))
    differences = [f"the agent: was {then}, now {now}"] if then != now else []
    was_served, is_served = ("Server.max_episodes" in each for each in (checkpoint.manifest["settings"], effective))
    if was_served != is_served:
        command = "serve" if was_served else "train"
        raise UserError(f"The run in {folder.path} was made by `dopamine-lm {command}`. Use that {TO_CONTINUE}")
    differences = differences or settings.unsafe_differences(checkpoint.manifest["settings"], effective)
    if differences:
        listed = "\n  ".join([f"The run in {folder.path} was made with other settings:", *differences])
        raise UserError(f"{listed}\nRestore them {TO_CONTINUE}")
    if training.spec:
        training.spec.require_same(EnvSpec(**checkpoint.manifest["environment"]), "The environment", "the saved run's")
