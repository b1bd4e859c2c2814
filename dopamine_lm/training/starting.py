"""Starts a run from another run's weights, or checks that it matches the checkpoint that it continues."""

import os
from collections.abc import Mapping

import numpy as np

from dopamine_lm.config import settings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.networks.lora import Lora, saved_adapters
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training.agent import Agent
from dopamine_lm.training.trainer import Training

TO_CONTINUE = "to continue it, or use a new base_dir; Runner.init_from starts that from this run's weights."


def initialize_weights(
    agent: Agent, source: str | os.PathLike[str], checkpoint: str | int, effective: settings.Settings
) -> None:
    manifest, weights = RunFolder.existing(source).policy(checkpoint)
    network = agent.task.network
    if isinstance(network.encoder, Lora):
        with located(f"Runner.init_from, {source}"):
            _start_from_adapters(network.encoder, weights, manifest["settings"], effective)
        return
    unmatched, _ = network.load_matching(migrate.weights(weights, manifest, network))
    if len(unmatched) == len(network.variables):
        raise UserError(f"Runner.init_from: none of the weights in {source} fits this run's network.")
    if unmatched:
        warn(f"Runner.init_from: nothing in {source} fits {', '.join(unmatched)}, which start afresh.")
    agent.learner.sync_target()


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
