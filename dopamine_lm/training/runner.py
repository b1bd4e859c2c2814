"""Builds a run's parts from the configuration, and starts or continues it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast

import gymnasium
import tensorflow as tf

from dopamine_lm.acting.players import Players
from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.values import Copies, Count, Positive, PositiveCount
from dopamine_lm.data.dataset import Dataset
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.envs.factory import create_environment, for_evaluation
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.worker_lanes import WorkerLanes
from dopamine_lm.errors import Unbound, UserError, warn
from dopamine_lm.learning.turn_losses import refuse_cloning
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training import (
    offline,
    registry,  # noqa: F401
)
from dopamine_lm.training.dialogue_collector import DialogueCollector
from dopamine_lm.training.dqn_agent import DQNAgent
from dopamine_lm.training.evaluation import on_lanes
from dopamine_lm.training.experiment import Experiment, Schedule
from dopamine_lm.training.foreign_agent import ForeignTraining
from dopamine_lm.training.lane_collector import LaneCollector
from dopamine_lm.training.own_loop import DrivenAgent, ExternalCollector
from dopamine_lm.training.starting import initialize_weights, require_same_experiment
from dopamine_lm.training.trainer import AgentTraining, Training
from dopamine_lm.training.tuning import build_training, uses_lora
from dopamine_lm.utils.backend import require_eager_tensorflow
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.workers.pool import Worker, started_workers

_ONLY_WITH_LANES = (
    "create_environment_fn",
    "num_envs",
    "num_workers",
    "max_steps_per_episode",
    "evaluation_episodes",
    "evaluation_steps",
    "log_info_keys",
    "generation",
    "dataset",
)


@parts.configurable("base_dir", "create_agent_fn")
class Runner:
    """Trains an agent in `base_dir`, or continues the run there. docs/configuration.md has the parameters.

    `create_agent_fn(None, environment, summary_writer=...)` returns the agent, as in Dopamine. Without
    one, the agent is `DQNAgent(environment)`.
    """

    def __init__(
        self,
        base_dir: str | os.PathLike[str],
        create_agent_fn: Callable[..., Any] | None = None,
        create_environment_fn: Callable[[], Any] = create_environment,
        *,
        num_iterations: PositiveCount = 200,
        training_steps: PositiveCount = 250_000,
        evaluation_episodes: Count = 10,
        evaluation_steps: Count | None = None,
        max_steps_per_episode: PositiveCount = 27_000,
        num_envs: Copies = 1,
        clip_rewards: bool = False,
        checkpoint_period: PositiveCount | None = None,
        keep_every: PositiveCount | None = None,
        init_from: str | os.PathLike | None = None,
        init_checkpoint: Literal["latest", "best"] | Count = "latest",
        log_info_keys: Sequence[str] = (),
        callbacks: Sequence[Callable[..., Any]] = (),
        seed: Count | None = None,
        generation: Callable[[], Any] | None = None,
        dataset: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
        num_workers: Count = 0,
        ray_address: str | None = None,
        worker_timeout: Positive = 600.0,
    ) -> None:
        require_eager_tensorflow()
        if num_workers > num_envs:
            raise UserError(f"Runner.num_workers is {num_workers}, and there are {num_envs} lanes, Runner.num_envs.")
        if ray_address and not num_workers:
            raise UserError("Runner.ray_address says where the workers run. Set Runner.num_workers too.")
        if training_steps < num_envs and dataset is None:
            raise UserError(
                f"Runner.training_steps, {training_steps}, counts all lanes, and is below num_envs, {num_envs}."
            )
        if taken := {"return", "length", "episodes"}.intersection(log_info_keys):
            raise UserError(f"Runner.log_info_keys cannot hold {taken.pop()!r}, which names a metric of ours.")
        self._base_dir = RunFolder(base_dir).path
        self._create_agent_fn, self._create_environment_fn = create_agent_fn, create_environment_fn
        self._max_steps_per_episode, self._num_envs = max_steps_per_episode, num_envs
        self._clip_rewards, self._generation, self._dataset = clip_rewards, generation, dataset
        self._init_from, self._init_checkpoint, self._seed = init_from, init_checkpoint, seed
        self._start_workers = functools.partial(started_workers, num_workers, ray_address, worker_timeout)
        self._workers: list[Worker] = []
        self._schedule = Schedule(
            num_iterations,
            training_steps,
            evaluation_episodes,
            evaluation_steps,
            checkpoint_period,
            keep_every,
            log_info_keys,
            callbacks,
        )
        self._config = state.snapshot()  # gin files that are loaded later must not change this run

    def run_experiment(self) -> None:
        """Trains until the last iteration has ended. It is safe to call again."""
        with contextlib.ExitStack() as resources, self._claimed(resources) as (folder, checkpoint, seed):
            self._workers = resources.enter_context(self._start_workers())
            self._require_fitting_settings()
            training: Training
            if self._dataset is not None:
                training = self._offline_training(Dataset(self._dataset), folder, checkpoint, seed, resources)
            elif self._generation:
                with seeded(seed):
                    steps = self._schedule.num_iterations * self._schedule.training_steps
                    training = build_training(self._generation_task(), self._num_envs, seed, self._clip_rewards, steps)
            else:
                training = self._lane_training(folder, checkpoint is None, seed, resources)
            self._experiment(folder, checkpoint, seed, training).run()

    @contextlib.contextmanager
    def open_agent(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> Iterator[DrivenAgent]:
        """Yields the run's agent for your own loop to drive. It logs and saves as it goes, and at the block's end."""
        with contextlib.ExitStack() as resources:
            with self._claimed(resources) as (folder, checkpoint, seed):
                settings.report_ignored("Runner", _ONLY_WITH_LANES, "your own loop plays the episodes")
                parts.record("Runner", "num_envs", 1)
                env = ExternalEnv(observation_space, action_space)
                with seeded(seed):
                    dqn = self._build_agent(folder, env, resources)
                if not isinstance(dqn, DQNAgent):
                    raise UserError(f"Runner.open_agent needs a DQNAgent, and create_agent_fn returned {dqn!r}.")
                collector = ExternalCollector(dqn.online(self._clip_rewards))
                training = AgentTraining(collector.agent, collector, on_lanes(dqn, None, self._clip_rewards))
                experiment = self._experiment(folder, checkpoint, seed, training)
            driven = DrivenAgent(env, collector, experiment, Players(dqn.policy, 1, dqn.epsilon_eval), seed)
            with driven.open():
                yield driven

    def run_served(self, new_training: Callable[..., Training], declared_env: Callable[[], Any]) -> None:
        """Internal. Trains on what clients send. The environment, if there is one, gives only its spaces."""
        with contextlib.ExitStack() as resources, self._claimed(resources) as (folder, checkpoint, seed):
            if self._generation or self._dataset is not None:
                raise UserError("A server learns from its clients, and takes no Runner.generation or Runner.dataset.")
            ignored = ("num_envs", "num_workers", "max_steps_per_episode", "evaluation_episodes", "evaluation_steps")
            settings.report_ignored("Runner", ignored, "clients play the episodes")
            with seeded(seed):
                dqn = DQNAgent(declared_env() or resources.enter_context(self._create_environment_fn()))
            training = new_training(dqn, self._clip_rewards, self._schedule.log_info_keys, resources)
            self._experiment(folder, checkpoint, seed, training).run()

    @contextlib.contextmanager
    def _claimed(self, resources: contextlib.ExitStack) -> Iterator[tuple[RunFolder, Checkpoint | None, int]]:
        """Locks the folder until `resources` close, and runs the block under the run's configuration."""
        require_eager_tensorflow()
        folder = RunFolder(self._base_dir)
        resources.enter_context(folder.claimed())
        with state.isolated(self._config), folder.opened():
            checkpoint = folder.resume()
            state.resumed.update(checkpoint.manifest["settings"] if checkpoint else {})
            settings.forget_built_parts(but=("Runner", "create_runner"))
            seed = (parts.resumed_value("Runner", "seed") or 0) if self._seed is None else self._seed
            parts.record("Runner", "seed", seed)
            yield folder, checkpoint, seed

    def _experiment(self, folder: RunFolder, saved: Checkpoint | None, seed: int, training: Training) -> Experiment:
        settings.report_idle_bindings()
        effective = settings.effective()
        experiment = Experiment(folder, self._schedule, effective, seed, training)
        if saved:
            require_same_experiment(folder, saved, effective, training)
            experiment.restore(saved)
        elif self._init_from is not None and isinstance(training, AgentTraining):
            initialize_weights(training.agent, self._init_from, self._init_checkpoint, effective)
        folder.write_config(settings.as_gin(effective))
        return experiment

    def _require_fitting_settings(self) -> None:
        if not self._workers:
            settings.report_ignored("Runner", ["worker_timeout"], "Runner.num_workers is 0")
        if self._schedule.evaluation_steps is not None:
            settings.report_ignored("Runner", ["evaluation_episodes"], "Runner.evaluation_steps replaces it")
        if self._init_from is None:
            settings.report_ignored("Runner", ["init_checkpoint"], "there is no Runner.init_from")
        if not self._generation:
            return
        if self._create_agent_fn or self._schedule.evaluation_steps is not None or self._schedule.log_info_keys:
            raise UserError("Runner.generation takes no create_agent_fn, evaluation_steps or log_info_keys.")
        settings.report_ignored("Runner", ["create_environment_fn", "max_steps_per_episode"], "this run generates text")

    def _lane_training(self, folder: RunFolder, is_new: bool, seed: int, resources: contextlib.ExitStack) -> Training:
        with seeded(seed):
            lanes, evaluation_lanes = self._build_lanes(resources)
            built = self._build_agent(folder, lanes.env, resources)
        if not isinstance(built, DQNAgent):
            return self._foreign_training(built, lanes, evaluation_lanes, seed)
        agent = built.online(self._clip_rewards)
        refuse_cloning(built.learner.objective.loss)
        new_collector: Any = DialogueCollector if lanes.spec.writes_actions else LaneCollector
        collector = new_collector(lanes, agent, seed, self._schedule.log_info_keys)
        if is_new:
            collector.start()
        return AgentTraining(agent, collector, on_lanes(built, evaluation_lanes, self._clip_rewards))

    def _offline_training(
        self, dataset: Dataset, folder: RunFolder, saved: Checkpoint | None, seed: int, resources: contextlib.ExitStack
    ) -> Training:
        with seeded(seed):
            if self._generation:
                setup = offline.setup_for_tokens(dataset, self._generation_task, self._num_envs, self._clip_rewards)
            else:
                lanes = None
                with contextlib.suppress(Unbound):
                    lanes = self._evaluation_lanes(resources)
                if lanes is None:
                    settings.report_ignored("Runner", ["num_workers"], "this run has no environment")
                build = functools.partial(self._build_agent, folder, resources=resources)
                setup = offline.setup_for_steps(dataset, lanes, build, self._clip_rewards)
            return offline.build_training(dataset, setup, self._schedule.training_steps, saved)

    def _generation_task(self) -> Any:
        task = cast(Any, self._generation)()
        if self._workers:
            task.score_on(self._workers)
        return task

    def _new_lanes(self, count: int, resources: contextlib.ExitStack) -> Lanes:
        new_lanes = functools.partial(WorkerLanes, self._workers) if self._workers else Lanes
        lanes = new_lanes(self._create_environment_fn, count, self._max_steps_per_episode, uses_lora())
        resources.callback(lanes.close)
        return lanes

    def _evaluation_lanes(self, resources: contextlib.ExitStack) -> Lanes:
        with for_evaluation.set_to(True):
            return self._new_lanes(min(self._num_envs, self._schedule.most_evaluation_episodes or 1), resources)

    def _build_lanes(self, resources: contextlib.ExitStack) -> tuple[Lanes, Lanes | None]:
        training = self._new_lanes(self._num_envs, resources)
        if not self._schedule.most_evaluation_episodes:
            return training, None
        evaluation = self._evaluation_lanes(resources)
        if evaluation.env is training.env:
            raise UserError("Runner.create_environment_fn must return a new environment at each call.")
        evaluation.spec.require_same(training.spec, "The evaluation environment", "the training one")
        return training, evaluation

    def _build_agent(self, folder: RunFolder, env: gymnasium.Env, resources: contextlib.ExitStack) -> Any:
        if self._create_agent_fn is None:
            return DQNAgent(env)
        writer = tf.summary.create_file_writer(str(folder.tensorboard / "agent"))
        resources.callback(writer.close)
        agent = self._create_agent_fn(None, env, summary_writer=writer)
        if isinstance(agent, DQNAgent) and agent.steps:
            raise UserError("create_agent_fn must return a new DQNAgent, and returned one that has trained.")
        return agent

    def _foreign_training(self, agent: Any, lanes: Lanes, evaluation_lanes: Lanes | None, seed: int) -> Training:
        schedule, whose = self._schedule, "an agent of Dopamine's protocol"
        if self._init_from is not None:
            raise UserError(f"Runner.init_from cannot set the weights of {whose}. Set it to None.")
        for name, is_set in (
            ("num_envs", self._num_envs > 1),
            ("checkpoint_period", schedule.checkpoint_period),
            ("keep_every", schedule.keep_every),
        ):
            if is_set:
                warn(f"Runner.{name} has no effect: {whose} plays on one lane, and saves itself once an iteration.")
        parts.record("Runner", "num_envs", 1)
        evaluation_lanes = evaluation_lanes and evaluation_lanes.first_alone()
        folder = self._base_dir / "checkpoints/agent"
        return ForeignTraining(
            agent, lanes.first_alone(), evaluation_lanes, folder, seed, self._clip_rewards, schedule.log_info_keys
        )


@parts.configurable("base_dir")
def create_runner(
    base_dir: str | os.PathLike[str],
    schedule: Literal["continuous_train_and_eval", "continuous_train"] = "continuous_train_and_eval",
) -> Runner:
    if schedule == "continuous_train":
        return Runner(base_dir, evaluation_episodes=0, evaluation_steps=None)
    return Runner(base_dir)
