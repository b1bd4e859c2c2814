"""Starts a new run from another run's weights, optimizer and replay."""

import os
from typing import Any

from dopamine_lm.config.settings import Settings
from dopamine_lm.core.agent import Agent
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located
from dopamine_lm.learning.part_state import restore_part
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.chunks import restore_chunks
from dopamine_lm.replay.samplers import UniformSampler
from dopamine_lm.runs import migrate
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.text.cache import Overlay
from dopamine_lm.training.trainer import AgentTraining

# What replay's rows and the optimizer's slots mean depends on the settings that begin with these.
_FIXED = (
    *(f"DQNAgent.{name}" for name in ("encoder", "memory", "image_format", "stack_size", "novelty_bonus", "optimizer")),
    *(f"TransformerEncoder.{name}" for name in ("revision", "max_length", "trainable_layers")),
    *("Runner.clip_rewards", "HashEncoder.", "ScratchTransformer.", "CrossEncoder.encoder", "DictEncoder.encoders"),
    *("TextMemory.length", "Decoding.top_k", "Decoding.max_new_tokens", "Decoding.temperature"),
)


def fork(training: AgentTraining, source: str | os.PathLike[str], now: Settings) -> None:
    folder = RunFolder.existing(source)
    checkpoint = migrate.checkpoint(folder.checkpoints.resume(), folder.began_in)
    then = checkpoint.manifest["settings"]
    agent = training.agent
    with located(f"Runner.fork_from, {source}"):
        if checkpoint.manifest["foreign_agent"]:
            raise UserError("that run has an agent of your own, which we cannot take over")
        for name in sorted(then.keys() & now.keys()):
            if name.rpartition("/")[2].startswith(_FIXED) and then[name] != now[name]:
                raise UserError(f"its replay and optimizer need {name} = {then[name]}. Runner.init_from does not")
        if training.spec and checkpoint.manifest["environment"]:
            training.spec.require_same(EnvSpec(**checkpoint.manifest["environment"]), "the environment", "that run's")
        migrate.fit_to(checkpoint, agent)
        state = checkpoint.training()["agent"]
        agent.task.network.load(checkpoint.policy())
        _take_learner(agent, state, has_same_loss=then["DQNAgent.loss"] == now["DQNAgent.loss"])
        # A data set fills replay itself, and a rollout is learned from once.
        if now["Runner.dataset"] == "None" and not hasattr(agent.replay.sampler, "rollout"):
            agent.replay.take_over(_stored_replay(agent, checkpoint, state["replay"]))
            agent.updater.scaler.skip_to_end()
            if start := getattr(training.collector, "start", None):
                start()  # again, because the lanes' first rows may have been overwritten


def _take_learner(agent: Agent, state: dict[str, Any], has_same_loss: bool) -> None:
    learner, saved = agent.learner, state["learner"]
    if [tuple(each.shape) for each in learner.optimizer.variables] != [each.shape for each in saved["optimizer"]]:
        raise UserError("its optimizer has other variables than this run's. Runner.init_from takes the weights alone")
    learner.optimizer.set_weights(saved["optimizer"])
    learner.sync_target()
    if learner.target and saved["target"]:
        learner.target.load(saved["target"])
    if has_same_loss:
        restore_part(learner.objective.loss, state["parts"]["loss"])


def _stored_replay(agent: Agent, checkpoint: Checkpoint, state: dict[str, Any]) -> Replay:
    task = agent.task
    sizes = {"num_actions": task.num_actions, "stack_size": task.stack_size, "window_length": 1}
    replay = Replay(task.new_store(), UniformSampler(), capacity=state["capacity"], **sizes)
    try:
        with Overlay(task.caches, reads_through=False):  # this replay is dropped, and must hold no text of training
            restore_chunks(replay, checkpoint.replay_chunks())
    except (ValueError, KeyError) as error:
        raise UserError(f"its replay holds states of another shape ({error})") from None
    replay.restore(state)
    return replay
