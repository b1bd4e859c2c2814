"""Starts a run from another run's weights, or checks that it matches the checkpoint that it continues."""

import os

from dopamine_lm.config import settings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training.agent import Agent
from dopamine_lm.training.trainer import Training

TO_CONTINUE = "to continue it, or use a new base_dir; Runner.init_from starts that from this run's weights."


def initialize_weights(agent: Agent, source: str | os.PathLike[str], checkpoint: str | int) -> None:
    _, weights = RunFolder.existing(source).checkpoints.policy(checkpoint)
    network = agent.task.network
    unmatched, _ = network.load_matching(weights)
    if len(unmatched) == len(network.variables):
        raise UserError(f"Runner.init_from: none of the weights in {source} fits this run's network.")
    if unmatched:
        warn(f"Runner.init_from: nothing in {source} fits {', '.join(unmatched)}, which start afresh.")
    agent.learner.sync_target()


def require_same_experiment(
    folder: RunFolder, checkpoint: Checkpoint, effective: settings.Settings, training: Training
) -> None:
    then, now = (name or "our DQNAgent" for name in (checkpoint.manifest.get("foreign_agent"), training.foreign_agent))
    differences = [f"the agent: was {then}, now {now}"] if then != now else []
    differences = differences or settings.unsafe_differences(checkpoint.manifest["settings"], effective)
    if differences:
        listed = "\n  ".join([f"The run in {folder.path} was made with other settings:", *differences])
        raise UserError(f"{listed}\nRestore them {TO_CONTINUE}")
    if training.spec:
        training.spec.require_same(EnvSpec(**checkpoint.manifest["environment"]), "The environment", "the saved run's")
