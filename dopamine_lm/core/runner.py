"""Starts or continues a run, under the configuration that was loaded when the Runner was made."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import gymnasium

from dopamine_lm.acting.players import Players
from dopamine_lm.config import parts, settings, sources, state
from dopamine_lm.config.values import Copies, Count, Positive, PositiveCount
from dopamine_lm.configuration import as_stored
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import on_lanes
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.core.forking import fork
from dopamine_lm.core.own_loop import DrivenAgent, ExternalCollector
from dopamine_lm.core.starting import inherit_norms, initialize_weights, require_same_experiment
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.envs.factory import create_environment
from dopamine_lm.errors import UserError
from dopamine_lm.runs import migrate
from dopamine_lm.runs.code_record import record_code
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.training import registry  # noqa: F401
from dopamine_lm.training.assembly import Assembly
from dopamine_lm.training.plan import Plan
from dopamine_lm.training.trainer import AgentTraining, Training
from dopamine_lm.utils.backend import require_eager_tensorflow
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.workers.pool import started_workers

_ONLY_WITH_LANES = ("num_envs", "num_workers", "max_steps_per_episode", "evaluation_episodes", "evaluation_steps")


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
        fork_from: str | os.PathLike | None = None,
        log_info_keys: Sequence[str] = (),
        log_samples_every: PositiveCount | None = 1,
        callbacks: Sequence[Any] = (),
        seed: Count | None = None,
        generation: Callable[[], Any] | None = None,
        dataset: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
        num_workers: Count = 0,
        ray_address: str | None = None,
        worker_timeout: Positive = 600.0,
    ) -> None:
        arguments = locals()
        require_eager_tensorflow()
        self._plan = Plan(**{field.name: arguments[field.name] for field in dataclasses.fields(Plan)})
        self._base_dir = RunFolder(base_dir).path
        self._config = state.snapshot()  # gin files that are loaded later must not change this run

    def run_experiment(self) -> None:
        """Trains until the last iteration has ended. It is safe to call again."""
        plan = self._plan
        with contextlib.ExitStack() as resources, self._opened(resources) as assembly:
            plan.check_for_own_lanes()
            workers = started_workers(plan.num_workers, plan.ray_address, plan.worker_timeout)
            assembly.workers = resources.enter_context(workers)
            self._experiment(assembly, assembly.training()).run()

    @contextlib.contextmanager
    def open_agent(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> Iterator[DrivenAgent]:
        """Yields the run's agent for your own loop to drive. It logs and saves as it goes, and at the block's end."""
        clip_rewards = self._plan.clip_rewards
        with contextlib.ExitStack() as resources:
            with self._opened(resources) as assembly:
                ignored = ("create_environment_fn", *_ONLY_WITH_LANES, "log_info_keys", "generation", "dataset")
                settings.report_ignored("Runner", ignored, "your own loop plays the episodes")
                parts.record("Runner", "num_envs", 1)
                env = ExternalEnv(observation_space, action_space)
                with seeded(assembly.seed):
                    dqn = assembly.agent(env)
                if not isinstance(dqn, DQNAgent):
                    raise UserError(f"Runner.open_agent needs a DQNAgent, and create_agent_fn returned {dqn!r}.")
                collector = ExternalCollector(dqn.online(clip_rewards))
                training = AgentTraining(collector.agent, collector, on_lanes(dqn, None, clip_rewards))
                experiment = self._experiment(assembly, training)
            driven = DrivenAgent(env, collector, experiment, Players(dqn.policy, 1, dqn.epsilon_eval), assembly.seed)
            with driven.open():
                yield driven

    # The next three are internal, for the commands and for `train` and `tune`.

    def with_callbacks(self, callbacks: Sequence[Any]) -> "Runner":
        """Adds callbacks that config.gin does not record, so that the run can continue without them."""
        added = callbacks if isinstance(callbacks, Sequence) else [callbacks]
        self._plan = dataclasses.replace(self._plan, callbacks=(*self._plan.callbacks, *added))
        return self

    def dry_run(self) -> str:
        """Builds and checks all that training would, writes nothing, and returns the text of config.gin."""
        with contextlib.ExitStack() as resources, self._opened(resources, claims=False) as assembly:
            self._plan.check_for_own_lanes()
            return settings.as_gin(self._checked(assembly, assembly.training()))

    def run_served(self, new_training: Callable[..., Training], declared_env: Callable[[], Any]) -> None:
        """Trains on what clients send. The environment, if there is one, gives only its spaces."""
        plan = self._plan
        with contextlib.ExitStack() as resources, self._opened(resources) as assembly:
            if plan.generation or plan.dataset is not None:
                raise UserError("A server learns from its clients, and takes no Runner.generation or Runner.dataset.")
            settings.report_ignored("Runner", _ONLY_WITH_LANES, "clients play the episodes")
            with seeded(assembly.seed):
                dqn = DQNAgent(declared_env() or resources.enter_context(plan.create_environment_fn()))
            self._experiment(assembly, new_training(dqn, plan.clip_rewards, plan.log_info_keys, resources)).run()

    @contextlib.contextmanager
    def _opened(self, resources: contextlib.ExitStack, claims: bool = True) -> Iterator[Assembly]:
        """Locks the folder until `resources` close, and runs the block under the run's configuration."""
        require_eager_tensorflow()
        free_leftovers()
        folder = RunFolder(self._base_dir)
        if claims:
            resources.enter_context(folder.locked())
        folder.require_ours()
        checkpoint = folder.resume()
        with state.isolated(self._config), as_stored(folder, checkpoint.manifest if checkpoint else None):
            if source := self._plan.init_from or self._plan.fork_from:
                inherit_norms(source, checkpoint)
            settings.forget_built_parts(but=("Runner", "create_runner"))
            seed = (parts.resumed_value("Runner", "seed") or 0) if self._plan.seed is None else self._plan.seed
            parts.record("Runner", "seed", seed)
            yield Assembly(self._plan, folder, checkpoint, seed, resources)

    def _checked(self, assembly: Assembly, training: Training) -> settings.Settings:
        """Returns the settings that took effect. A new run takes over what it starts from."""
        plan = self._plan
        if not training.writes_text:
            settings.report_ignored("Runner", ["log_samples_every"], "this run writes no text")
        settings.report_idle_bindings()
        effective = settings.effective()
        if assembly.saved:
            require_same_experiment(assembly.folder, assembly.saved, effective, training)
        elif plan.init_from is not None and isinstance(training, AgentTraining):
            initialize_weights(training.agent, plan.init_from, plan.init_checkpoint, effective)
        elif plan.fork_from is not None and isinstance(training, AgentTraining):
            fork(training, plan.fork_from, effective)
        return effective

    def _experiment(self, assembly: Assembly, training: Training) -> Experiment:
        plan, folder, effective = self._plan, assembly.folder, self._checked(assembly, training)
        experiment = Experiment(folder, plan, effective, assembly.seed, training)
        if assembly.saved:
            if isinstance(training, AgentTraining):
                migrate.fit_to(assembly.saved, training.agent)
            experiment.restore(assembly.saved)
        folder.write_config(settings.as_gin(effective))
        if not experiment.finished:
            used = [plan.create_agent_fn, plan.create_environment_fn, *assembly.users_code]
            record_code(folder, sources.users_sources(used), training.steps)
        return experiment


@parts.configurable("base_dir")
def create_runner(
    base_dir: str | os.PathLike[str],
    schedule: Literal["continuous_train_and_eval", "continuous_train"] = "continuous_train_and_eval",
) -> Runner:
    if schedule == "continuous_train":
        return Runner(base_dir, evaluation_episodes=0, evaluation_steps=None)
    return Runner(base_dir)
