"""Builds a run's parts from the configuration, and starts or continues it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

import dopamine_lm.agents.schedules
import dopamine_lm.networks.scratch  # noqa: F401  (nothing else imports these two, and they register gin names)
from dopamine_lm.agents.agent import DQNAgent
from dopamine_lm.allocator import reusing_large_blocks
from dopamine_lm.backend import require_eager_tensorflow
from dopamine_lm.collection import LaneCollector
from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.values import Count, PositiveCount
from dopamine_lm.envs.factory import create_environment, for_evaluation
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, warn
from dopamine_lm.experiment import Experiment, Schedule
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.seeding import seeded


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
        max_steps_per_episode: PositiveCount = 27_000,
        num_envs: PositiveCount = 1,
        clip_rewards: bool = False,
        checkpoint_period: PositiveCount | None = None,
        keep_every: PositiveCount | None = None,
        init_from: str | os.PathLike | None = None,
        init_checkpoint: Literal["latest", "best"] | Count = "latest",
        log_info_keys: Sequence[str] = (),
        callbacks: Sequence[Callable[..., Any]] = (),
        seed: Count | None = None,
    ) -> None:
        require_eager_tensorflow()
        if training_steps < num_envs:
            raise UserError(
                f"Runner.training_steps, {training_steps}, counts all lanes, and is below num_envs, {num_envs}."
            )
        if taken := {"return", "length", "episodes"}.intersection(log_info_keys):
            raise UserError(f"Runner.log_info_keys cannot hold {taken.pop()!r}, which names a metric of ours.")
        self._base_dir = RunFolder(base_dir).path
        self._create_agent_fn, self._create_environment_fn = create_agent_fn, create_environment_fn
        self._max_steps_per_episode, self._num_envs = max_steps_per_episode, num_envs
        self._clip_rewards = clip_rewards
        self._init_from, self._init_checkpoint, self._seed = init_from, init_checkpoint, seed
        self._schedule = Schedule(
            num_iterations,
            training_steps,
            evaluation_episodes,
            checkpoint_period,
            keep_every,
            log_info_keys,
            callbacks,
        )
        self._config = state.snapshot()  # what is loaded later does not concern this run

    def run_experiment(self) -> None:
        """Trains until the last iteration has ended. It is safe to call again."""
        require_eager_tensorflow()
        folder = RunFolder(self._base_dir)
        with state.isolated(self._config), folder.claimed(), contextlib.ExitStack() as resources:
            checkpoint = folder.resume()
            state.resumed.update(checkpoint.manifest["settings"] if checkpoint else {})
            settings.forget_built_parts(but=("Runner", "create_runner"))
            seed = (parts.resumed_value("Runner", "seed") or 0) if self._seed is None else self._seed
            parts.record("Runner", "seed", seed)

            with seeded(seed):
                lanes, evaluation_lanes = self._build_lanes(resources)
                agent = self._build_agent(folder, lanes, resources)
            collector = LaneCollector(lanes, agent, seed, self._clip_rewards, self._schedule.log_info_keys)
            settings.report_idle_bindings()
            effective = settings.effective()
            experiment = Experiment(folder, self._schedule, effective, seed, agent, collector, evaluation_lanes)
            if checkpoint:
                _require_same_experiment(folder, checkpoint, effective, agent)
                experiment.restore(checkpoint)
            else:
                self._initialize_weights(agent)
                collector.start()
            folder.write_config(settings.as_gin(effective))
            with reusing_large_blocks():
                experiment.run()

    def _build_lanes(self, resources: contextlib.ExitStack) -> tuple[Lanes, Lanes | None]:
        def build(count: int) -> Lanes:
            lanes = Lanes(self._create_environment_fn, count, self._max_steps_per_episode)
            resources.callback(lanes.close)
            return lanes

        training = build(self._num_envs)
        if not self._schedule.evaluation_episodes:
            return training, None
        with for_evaluation.set_to(True):
            evaluation = build(min(self._num_envs, self._schedule.evaluation_episodes))
        if evaluation.env is training.env:
            raise UserError("Runner.create_environment_fn must return a new environment at each call.")
        evaluation.spec.require_same(training.spec, "The evaluation environment", "the training one")
        return training, evaluation

    def _build_agent(self, folder: RunFolder, lanes: Lanes, resources: contextlib.ExitStack) -> DQNAgent:
        if self._create_agent_fn is None:
            return DQNAgent(lanes.env)
        writer = tf.summary.create_file_writer(str(folder.tensorboard / "agent"))
        resources.callback(writer.close)
        agent = self._create_agent_fn(None, lanes.env, summary_writer=writer)
        if not isinstance(agent, DQNAgent) or agent.steps:
            raise UserError(f"create_agent_fn must return a new DQNAgent, and returned {agent!r}.")
        return agent

    def _initialize_weights(self, agent: DQNAgent) -> None:
        if self._init_from is None:
            return
        _, weights = RunFolder.existing(self._init_from).checkpoints.policy(self._init_checkpoint)
        network = agent.actor.network
        unmatched = network.load_matching(weights)
        if len(unmatched) == len(network.variables):
            raise UserError(f"Runner.init_from: none of the weights in {self._init_from} fits this run's network.")
        if unmatched:
            warn(f"Runner.init_from: nothing in {self._init_from} fits {', '.join(unmatched)}, which start afresh.")
        agent.learner.sync_target()


@parts.configurable("base_dir")
def create_runner(
    base_dir: str | os.PathLike[str],
    schedule: Literal["continuous_train_and_eval", "continuous_train"] = "continuous_train_and_eval",
) -> Runner:
    return Runner(base_dir, evaluation_episodes=0) if schedule == "continuous_train" else Runner(base_dir)


def _require_same_experiment(
    folder: RunFolder, checkpoint: Checkpoint, effective: settings.Settings, agent: DQNAgent
) -> None:
    differences = settings.unsafe_differences(checkpoint.manifest["settings"], effective)
    if differences:
        raise UserError(
            f"The run in {folder.path} was made with other settings:\n  " + "\n  ".join(differences) + "\n"
            "Restore them to continue it, or use a new base_dir; Runner.init_from starts that from this run's weights."
        )
    agent.actor.spec.require_same(EnvSpec(**checkpoint.manifest["environment"]), "The environment", "the saved run's")
