"""Builds what a run trains: on lanes, on prompts or on a data set."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import tensorflow as tf

from dopamine_lm.config import parts, settings
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import on_lanes
from dopamine_lm.core.foreign_agent import ForeignTraining
from dopamine_lm.core.sources import LaneCollector
from dopamine_lm.core.starting import keep_new_tokens_of
from dopamine_lm.envs.factory import for_evaluation
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.worker_lanes import WorkerLanes
from dopamine_lm.envs.wrappers import layers_of
from dopamine_lm.errors import Unbound, UserError, warn
from dopamine_lm.offline import source as offline
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training.dialogue_collector import DialogueCollector
from dopamine_lm.training.plan import Plan
from dopamine_lm.training.trainer import AgentTraining, Training
from dopamine_lm.training.tuning import build_training, uses_lora
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.workers.pool import Worker
from dopamine_lm.writing.lora.losses import refuse_cloning


@dataclasses.dataclass
class Assembly:
    plan: Plan
    folder: RunFolder
    saved: Checkpoint | None
    seed: int
    resources: contextlib.ExitStack  # closes what is built here, when the run ends
    workers: list[Worker] = dataclasses.field(default_factory=list)
    users_code: list[Any] = dataclasses.field(default_factory=list)  # the environments and rewards that were built

    def training(self) -> Training:
        plan = self.plan
        source = plan.init_from or plan.fork_from
        if source is not None and self.saved is None:
            keep_new_tokens_of(source)
        with seeded(self.seed):
            if plan.dataset is not None:
                return self._offline(Dataset(plan.dataset))
            if plan.generation:
                steps = plan.num_iterations * plan.training_steps
                return build_training(self._generation(), plan.num_envs, self.seed, plan.clip_rewards, steps)
            lanes = self._lanes(plan.num_envs)
            evaluation_lanes = self._evaluation_lanes(lanes) if plan.most_evaluation_episodes else None
            built = self.agent(lanes.env)
        if not isinstance(built, DQNAgent):
            return self._foreign(built, lanes, evaluation_lanes)
        agent = built.online(plan.clip_rewards)
        refuse_cloning(built.learner.objective.loss)
        new_collector: Any = DialogueCollector if lanes.spec.writes_actions else LaneCollector
        collector = new_collector(lanes, agent, self.seed, plan.log_info_keys)
        if self.saved is None:
            collector.start()
        return AgentTraining(agent, collector, on_lanes(built, evaluation_lanes, plan.clip_rewards))

    def agent(self, env: gymnasium.Env) -> Any:
        if self.plan.create_agent_fn is None:
            return DQNAgent(env)
        writer = tf.summary.create_file_writer(str(self.folder.tensorboard / "agent"))
        self.resources.callback(writer.close)
        agent = self.plan.create_agent_fn(None, env, summary_writer=writer)
        if isinstance(agent, DQNAgent) and agent.steps:
            raise UserError("create_agent_fn must return a new DQNAgent, and returned one that has trained.")
        self.users_code.append(agent)
        return agent

    def _offline(self, dataset: Dataset) -> Training:
        plan = self.plan
        if plan.generation:
            setup = offline.setup_for_tokens(dataset, self._generation, plan.num_envs, plan.clip_rewards)
        else:
            lanes = None
            try:
                lanes = self._evaluation_lanes()
            except Unbound:
                settings.report_ignored("Runner", ["num_workers"], "this run has no environment")
            setup = offline.setup_for_steps(dataset, lanes, self.agent, plan.clip_rewards)
        return offline.build_training(dataset, setup, plan.training_steps, self.saved)

    def _generation(self) -> Any:
        assert self.plan.generation is not None
        task = self.plan.generation()
        self.users_code += task.reward.functions
        if self.workers:
            task.score_on(self.workers)
        return task

    def _lanes(self, count: int) -> Lanes:
        new_lanes: Callable[..., Lanes] = functools.partial(WorkerLanes, self.workers) if self.workers else Lanes
        lanes = new_lanes(self.plan.create_environment_fn, count, self.plan.max_steps_per_episode, uses_lora())
        self.resources.callback(lanes.close)
        self.users_code += layers_of(lanes.env)
        return lanes

    def _evaluation_lanes(self, training: Lanes | None = None) -> Lanes:
        with for_evaluation.set_to(True):
            lanes = self._lanes(min(self.plan.num_envs, self.plan.most_evaluation_episodes or 1))
        if training:
            if lanes.env is training.env:
                raise UserError("Runner.create_environment_fn must return a new environment at each call.")
            lanes.spec.require_same(training.spec, "The evaluation environment", "the training one")
        return lanes

    def _foreign(self, agent: Any, lanes: Lanes, evaluation_lanes: Lanes | None) -> Training:
        plan, whose = self.plan, "an agent of Dopamine's protocol"
        for name in ("init_from", "fork_from"):
            if getattr(plan, name) is not None:
                raise UserError(f"Runner.{name} cannot set the weights of {whose}. Set it to None.")
        for name, unset in {"num_envs": 1, "checkpoint_period": None, "keep_every": None}.items():
            if getattr(plan, name) != unset:
                warn(f"Runner.{name} has no effect: {whose} plays on one lane, and saves itself once an iteration.")
        parts.record("Runner", "num_envs", 1)
        evaluation_lanes = evaluation_lanes and evaluation_lanes.first_alone()
        folder = self.folder.path / "checkpoints/agent"
        return ForeignTraining(
            agent, lanes.first_alone(), evaluation_lanes, folder, self.seed, plan.clip_rewards, plan.log_info_keys
        )
