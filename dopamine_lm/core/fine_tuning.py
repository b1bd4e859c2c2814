"""Lets a new run go on with the agent of another, and with the steps in that run's replay, at a pace of its own."""

import os

from dopamine_lm.config.binding import inherit
from dopamine_lm.config.settings import Settings
from dopamine_lm.core.agent import POLICY_SETTINGS
from dopamine_lm.core.forking import opened_to_take_over, take_replay
from dopamine_lm.core.sources import AgentSource
from dopamine_lm.core.starting import EarlierRun
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import State

_NOT_IN_THE_WEIGHTS = {"batch_size", "jit_compile", "scale_rewards", "scale_observations"}
_OF_THE_AGENT = {*POLICY_SETTINGS, "loss", "gamma", "update_horizon"} - _NOT_IN_THE_WEIGHTS
# These parts say how a run gets its steps and how fast it learns. All others belong to its network or its loss.
_OF_THE_RUN = (
    *("Runner", "create_runner", "create_environment", "Dataset", "Server"),
    *("Adam", "RMSprop", "LinearDecay", "CosineDecay", "PrioritizedSampler", "RecentSampler"),
)


def inherit_agent(manifest: State, earlier: str | os.PathLike[str]) -> None:
    """Lays the settings of a run's network and loss over the defaults and the shipped configs."""
    of_the_agent = {}
    for name, value in manifest["settings"].items():
        part, _, parameter = name.rpartition("/")[2].rpartition(".")
        is_inherited = parameter in _OF_THE_AGENT if part == "DQNAgent" else part not in _OF_THE_RUN
        if is_inherited:
            of_the_agent[name] = value
    inherit(of_the_agent, os.fspath(earlier))


def fine_tune(source: AgentSource, earlier: EarlierRun, now: Settings) -> None:
    """Gives a new run, whose settings are `now`, the whole of an earlier policy and that run's replay."""
    agent = source.agent
    with located(f"Runner.fine_tunes, from {earlier.path}"):
        if not agent.learner.learns_values:
            raise UserError("that run imitates its logs, and would copy itself. Start from one of offline/cql.gin")
        if len(agent.replay) or hasattr(agent.replay.sampler, "rollout"):
            raise UserError("this run must play its own episodes, and learn from replay")
        checkpoint = opened_to_take_over(source, earlier.path, now)
        network = agent.task.network
        network.load(migrate.weights(earlier.weights, earlier.manifest, network))
        agent.learner.sync_target()
        replay_state = checkpoint.training()["agent"]["replay"]
        rows = min(replay_state["step_count"], replay_state["capacity"])
        if rows >= agent.replay.capacity:
            raise UserError(f"its replay has {rows:,} rows. Set DQNAgent.replay_capacity well above that")
        take_replay(source, checkpoint, replay_state)
    gamma = earlier.manifest["settings"]["DQNAgent.gamma"]
    if float(gamma) != agent.gamma:
        warn(f"{earlier.path} learned its values under DQNAgent.gamma = {gamma}. The return may dip while they change.")
