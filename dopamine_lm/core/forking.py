"""Starts a new run from another run's weights, optimizer and replay."""

import os

from dopamine_lm.config.settings import Settings
from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.memory import Overlays
from dopamine_lm.core.sources import AgentSource
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located
from dopamine_lm.learning.part_state import restore_part
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.chunks import restore_chunks
from dopamine_lm.replay.samplers import UniformSampler
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import Checkpoint, State
from dopamine_lm.runs.folder import RunFolder

# What replay's rows and the optimizer's slots mean depends on the settings that begin with these.
FIXED_IN_A_FORK = [  # plugins add theirs
    *(f"DQNAgent.{name}" for name in ("encoder", "memory", "image_format", "stack_size", "novelty_bonus", "optimizer")),
    "Runner.clip_rewards",
    "DictEncoder.encoders",
    "TransformerMemory.",
]


def fork(source: AgentSource, earlier: str | os.PathLike[str], now: Settings) -> None:
    """Gives a new run, whose settings are `now`, what the run in `earlier` has."""
    agent = source.agent
    with located(f"Runner.fork_from, {earlier}"):
        checkpoint = opened_to_take_over(source, earlier, now)
        state = checkpoint.training()["agent"]
        agent.task.network.load(checkpoint.policy())
        has_same_loss = checkpoint.manifest["settings"]["DQNAgent.loss"] == now["DQNAgent.loss"]
        _take_learner(agent, state, has_same_loss)
        # A data set has filled replay already, and a rollout is learned from once.
        if not len(agent.replay) and not hasattr(agent.replay.sampler, "rollout"):
            take_replay(source, checkpoint, state["replay"])


def opened_to_take_over(source: AgentSource, earlier: str | os.PathLike[str], now: Settings) -> Checkpoint:
    """Returns another run's newest checkpoint, if its replay and optimizer mean the same under the settings `now`."""
    folder = RunFolder.existing(earlier)
    checkpoint = migrate.checkpoint(folder.checkpoints.resume(), folder.began_in)
    then = checkpoint.manifest["settings"]
    if checkpoint.manifest["foreign_agent"]:
        raise UserError("that run has an agent of your own, which we cannot take over")
    for name in sorted(then.keys() & now.keys()):
        if name.rpartition("/")[2].startswith(tuple(FIXED_IN_A_FORK)) and then[name] != now[name]:
            raise UserError(f"its replay and optimizer need {name} = {then[name]}. Runner.init_from alone does not")
    if source.spec and checkpoint.manifest["environment"]:
        source.spec.require_same(EnvSpec(**checkpoint.manifest["environment"]), "the environment", "that run's")
    migrate.fit_to(checkpoint, source.agent)
    return checkpoint


def take_replay(source: AgentSource, checkpoint: Checkpoint, state: State) -> None:
    """Adds the steps of a checkpoint's replay, whose `state` is given. The network has their statistics already."""
    agent = source.agent
    agent.replay.take_over(_stored_replay(agent, checkpoint, state))
    agent.scaler.skip_to_end()
    source.start()  # again, because the lanes' first rows may have been overwritten


def _take_learner(agent: DQNAgent, state: State, has_same_loss: bool) -> None:
    learner = agent.learner
    saved = state["learner"]
    if [tuple(each.shape) for each in learner.optimizer.variables] != [each.shape for each in saved["optimizer"]]:
        raise UserError("its optimizer has other variables than this run's. Runner.init_from takes the weights alone")
    learner.optimizer.set_weights(saved["optimizer"])
    learner.sync_target()
    if learner.target and saved["target"]:
        learner.target.load(saved["target"])
    if has_same_loss:
        restore_part(learner.loss, state["parts"]["loss"])


def _stored_replay(agent: DQNAgent, checkpoint: Checkpoint, state: State) -> Replay:
    task = agent.task
    sizes = {"num_actions": task.num_actions, "stack_size": task.stack_size, "window_length": 1}
    replay = Replay(task.new_store(), UniformSampler(), capacity=state["capacity"], **sizes)
    try:
        with Overlays(task.caches, reads_through=False).entered():  # this replay is dropped, and must leave no trace
            restore_chunks(replay, checkpoint.replay_chunks())
    except (ValueError, KeyError) as error:
        raise UserError(f"its replay holds states of another shape ({error})") from None
    replay.restore(state)
    return replay
