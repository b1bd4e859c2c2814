"""Holds a run's settings, and builds the run: its environments, its agent, its source and its Experiment."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self, cast

import gymnasium
import pandas
import tensorflow as tf

from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.sources import users_sources
from dopamine_lm.config.values import Copies, Count, Positive, PositiveCount
from dopamine_lm.context import set_to
from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.core.fine_tuning import fine_tune, inherit_agent
from dopamine_lm.core.foreign_agent import DopamineAgent, ForeignSource
from dopamine_lm.core.forking import fork
from dopamine_lm.core.own_loop import DrivenAgent, OwnLoopSource
from dopamine_lm.core.sources import AgentSource, LaneSource, Source, require_learns_by_playing
from dopamine_lm.core.starting import as_stored, earlier_run, require_same_experiment, spec_in, starting_from
from dopamine_lm.envs.external import ExternalEnv
from dopamine_lm.envs.factory import Purpose, create_environment, purpose
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.spec import EnvSpec, stored_spec
from dopamine_lm.envs.worker_lanes import WorkerLanes
from dopamine_lm.envs.wrappers import layers_of
from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs import migrate
from dopamine_lm.runs.code_record import record_code
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.utils.backend import require_eager_tensorflow
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.workers.pool import Worker, started_workers

ONLY_WITH_LANES = ("num_envs", "num_workers", "max_steps_per_episode", "evaluation_episodes", "evaluation_steps")
# The settings that replace the lanes. Of those that are set, the first decides.
OTHER_SOURCES = ("generation", "dataset")
# For each of them, what builds that source from an open Runner. Plugins fill it in.
SOURCE_BUILDERS: dict[str, Callable[["Runner"], Source]] = {}


@parts.configurable("base_dir", "create_agent_fn")
@dataclasses.dataclass(eq=False, repr=False)
class Runner:
    """Trains an agent in `base_dir`, or continues the run there. docs/reference/configuration.md has the settings.

    `create_agent_fn(None, environment, summary_writer=...)` returns the agent, as in Dopamine. Without one, the agent
    is `DQNAgent(environment)`. A run uses the gin configuration that was loaded when its Runner was made.
    """

    base_dir: str | os.PathLike[str]
    create_agent_fn: Callable[..., object] | None = None
    create_environment_fn: Callable[[], gymnasium.Env] = create_environment
    _: dataclasses.KW_ONLY
    num_iterations: PositiveCount = 200
    training_steps: PositiveCount = 250_000
    evaluation_episodes: Count = 10
    evaluation_steps: Count | None = None
    max_steps_per_episode: PositiveCount = 27_000
    num_envs: Copies = 1
    clip_rewards: bool = False
    checkpoint_period: PositiveCount | None = None
    keep_every: PositiveCount | None = None
    init_from: str | os.PathLike | None = None
    init_checkpoint: Literal["latest", "best"] | Count = "latest"
    fine_tunes: bool = False
    fork_from: str | os.PathLike | None = None
    log_info_keys: Sequence[str] = ()
    log_samples_every: PositiveCount | None = 1
    callbacks: Sequence[object] = ()
    seed: Count | None = None
    generation: Callable[[], object] | None = None
    dataset: str | os.PathLike | pandas.DataFrame | Sequence[str | os.PathLike] | None = None
    num_workers: Count = 0
    ray_address: str | None = None
    worker_timeout: Positive = 600.0

    def __post_init__(self) -> None:
        require_eager_tensorflow()
        self._check_settings()
        self.folder = RunFolder(self.base_dir)
        self._config = state.snapshot()  # gin files that are loaded later must not change this run

    def run_experiment(self) -> None:
        """Trains until the last iteration has ended. It is safe to call again."""
        with contextlib.ExitStack() as resources, self._opened(resources) as run:
            run._check_for_lanes()
            workers = started_workers(self.num_workers, self.ray_address, self.worker_timeout)
            run.workers = resources.enter_context(workers)
            run._experiment(run._source()).run()

    @contextlib.contextmanager
    def open_agent(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> Iterator[DrivenAgent]:
        """Yields the run's agent for your own loop to drive. It logs and saves as it goes, and at the block's end."""
        with contextlib.ExitStack() as resources:
            with self._opened(resources) as run:
                ignored = ("create_environment_fn", *ONLY_WITH_LANES, "log_info_keys", *OTHER_SOURCES)
                settings.report_ignored("Runner", ignored, "your own loop plays the episodes")
                parts.record("Runner", "num_envs", 1)
                env = ExternalEnv(observation_space, action_space)
                with seeded(run.run_seed):
                    agent = run.new_dqn_agent(env, needed_by="Runner.open_agent")
                agent.start_online(self.clip_rewards)
                source = OwnLoopSource(agent)
                experiment = run._experiment(source)
            driven = DrivenAgent(env, source, experiment)
            with driven.open():
                yield driven

    # The rest is internal. These three are for the commands, and for `train` and `tune`.

    def with_callbacks(self, callbacks: Sequence[object]) -> Self:
        """Adds callbacks that config.gin does not record, so that the run can continue without them."""
        added = callbacks if isinstance(callbacks, Sequence) else [callbacks]
        self.callbacks = (*self.callbacks, *added)
        self._check_settings()
        return self

    def dry_run(self) -> str:
        """Builds and checks all that training would, writes nothing, and returns the text of config.gin."""
        with contextlib.ExitStack() as resources, self._opened(resources, claims=False) as run:
            run._check_for_lanes()
            return settings.as_gin(run._prepared(run._source()))

    def run_on(self, build_source: Callable[["Runner"], Source]) -> None:
        """Like `run_experiment`, on a source that no setting names, such as a server."""
        with contextlib.ExitStack() as resources, self._opened(resources) as run:
            run._experiment(run._started(build_source)).run()

    # What builds a source calls these, on an open Runner.

    @property
    def most_evaluation_episodes(self) -> int:
        """The count of seeds that an evaluation gets. With `evaluation_steps`, it plays as few as make those."""
        return self.evaluation_episodes if self.evaluation_steps is None else self.evaluation_steps

    @property
    def other_source(self) -> str | None:
        """The name of the setting that replaces the lanes, if one is set."""
        return next((name for name in OTHER_SOURCES if getattr(self, name) is not None), None)

    def new_agent(self, env: object) -> DQNAgent | DopamineAgent:
        """Makes the agent for an environment, or for anything that has its spaces."""
        if self.create_agent_fn is None:
            return DQNAgent(env)
        writer = tf.summary.create_file_writer(str(self.folder.tensorboard / "agent"))
        self.resources.callback(writer.close)
        agent = self.create_agent_fn(None, env, summary_writer=writer)
        if isinstance(agent, DQNAgent) and agent.steps:
            raise UserError("create_agent_fn must return a new DQNAgent, and returned one that has trained.")
        self.users_code.append(agent)
        return cast(DQNAgent | DopamineAgent, agent)

    def new_dqn_agent(self, env: object, needed_by: str) -> DQNAgent:
        """Like `new_agent`, where only ours will do."""
        agent = self.new_agent(env)
        if not isinstance(agent, DQNAgent):
            raise UserError(f"{needed_by} needs a DQNAgent, and create_agent_fn returned {agent!r}.")
        return agent

    @contextlib.contextmanager
    def first_environment(self, used_for: Purpose) -> Iterator[gymnasium.Env]:
        """Yields an environment to build the agent from. Unless the block fails, `new_lanes` must take it over."""
        with set_to(purpose, used_for):
            env = self.create_environment_fn()
        try:
            yield env
        except BaseException:
            with contextlib.suppress(Exception):  # the first error says more
                env.close()
            raise

    def new_lanes(self, used_for: Purpose, first: gymnasium.Env, spec: EnvSpec) -> Lanes:
        """Makes lanes from their `first` environment and more like it. They close when the run ends."""
        count = self.num_envs
        if used_for != "training":
            count = min(count, self.most_evaluation_episodes or 1)
        kind = functools.partial(WorkerLanes, self.workers) if self.workers else Lanes
        with set_to(purpose, used_for):
            lanes = kind(self.create_environment_fn, count, self.max_steps_per_episode, first, spec)
        self.resources.callback(lanes.close)
        self.users_code += layers_of(first)
        return lanes

    @contextlib.contextmanager
    def _opened(self, resources: contextlib.ExitStack, claims: bool = True) -> Iterator[Self]:
        """Locks the folder until `resources` close, and yields a copy of the Runner that holds the open run."""
        require_eager_tensorflow()
        free_leftovers()
        run = copy.copy(self)
        run.folder = RunFolder(self.folder.path)
        if claims:
            resources.enter_context(run.folder.locked())
        run.folder.require_ours()
        with state.isolated(self._config), run._under_its_settings(resources):
            yield run

    @contextlib.contextmanager
    def _under_its_settings(self, resources: contextlib.ExitStack) -> Iterator[None]:
        self.resources = resources  # closes what is built for the run, when it ends
        self.saved = self.folder.resume()  # the checkpoint to continue from, if any
        self.workers: list[Worker] = []
        self.users_code: list[object] = [self.create_agent_fn, self.create_environment_fn]  # whose source is recorded
        with contextlib.ExitStack() as inherited:
            inherited.enter_context(as_stored(self.folder, self.saved.manifest if self.saved else None))
            if earlier := self.init_from or self.fork_from:
                manifest = inherited.enter_context(starting_from(earlier, self.saved))
                if self.fine_tunes:
                    inherit_agent(manifest, earlier)
                    inherited.enter_context(set_to(stored_spec, spec_in(manifest)))
            settings.forget_built_parts(but=("Runner", "create_runner"))
            self.run_seed: int = (parts.resumed_value("Runner", "seed") or 0) if self.seed is None else self.seed
            parts.record("Runner", "seed", self.run_seed)
            yield

    def _source(self) -> Source:
        setting = self.other_source
        if setting and setting not in SOURCE_BUILDERS:
            raise UserError(f"Runner.{setting} is set, and the package that provides it is missing.")
        return self._started(SOURCE_BUILDERS[setting] if setting else Runner._on_lanes)

    def _started(self, build_source: Callable[["Runner"], Source]) -> Source:
        with seeded(self.run_seed):
            source = build_source(self)
        if isinstance(source, AgentSource) and self.saved is None:
            source.start()
        return source

    def _on_lanes(self) -> Source:
        with self.first_environment("training") as env:
            agent = self.new_agent(env)
            if not isinstance(agent, DQNAgent):
                self._settle_for_foreign_agent()
            spec = agent.task.spec if isinstance(agent, DQNAgent) else EnvSpec.of(env)
            lanes = self.new_lanes("training", env, spec)
        evaluation_lanes = self._evaluation_lanes(lanes) if self.most_evaluation_episodes else None
        if not isinstance(agent, DQNAgent):
            folder = self.folder.path / "checkpoints/agent"
            return ForeignSource(
                agent, lanes, evaluation_lanes, folder, self.run_seed, self.clip_rewards, self.log_info_keys
            )
        agent.start_online(self.clip_rewards)
        require_learns_by_playing(agent)
        return LaneSource(agent, lanes, evaluation_lanes, self.log_info_keys)

    def _evaluation_lanes(self, training: Lanes) -> Lanes:
        with self.first_environment("evaluation") as env:
            if env is training.env:
                raise UserError("Runner.create_environment_fn must return a new environment at each call.")
            spec = training.spec.of_another(env)
            spec.require_same(training.spec, "The evaluation environment", "the training one")
            return self.new_lanes("evaluation", env, spec)

    def _settle_for_foreign_agent(self) -> None:
        whose = "an agent of Dopamine's protocol"
        for name in ("init_from", "fork_from"):
            if getattr(self, name) is not None:
                raise UserError(f"Runner.{name} cannot set the weights of {whose}. Set it to None.")
        for name, unset in {"num_envs": 1, "checkpoint_period": None, "keep_every": None}.items():
            if getattr(self, name) != unset:
                warn(f"Runner.{name} has no effect: {whose} plays on one lane, and saves itself once an iteration.")
        self.num_envs = 1
        self.workers = []
        parts.record("Runner", "num_envs", 1)

    def _prepared(self, source: Source) -> settings.Settings:
        """Returns the settings that took effect. A new run takes over what it starts from."""
        if not source.logs_samples:
            settings.report_ignored("Runner", ["log_samples_every"], "this run writes no text")
        settings.report_idle_bindings()
        effective = settings.effective()
        source.is_pretrained |= self.fine_tunes
        if self.saved:
            require_same_experiment(self.folder, self.saved.manifest, effective, source.spec, source.foreign_agent)
        elif self.init_from is not None and isinstance(source, AgentSource):
            earlier = earlier_run(self.init_from, self.init_checkpoint)
            if self.fine_tunes:
                fine_tune(source, earlier, effective)
            else:
                source.agent.task.start_from(earlier, source.agent.learner.learns_values)
                source.agent.learner.sync_target()
        elif self.fork_from is not None and isinstance(source, AgentSource):
            fork(source, self.fork_from, effective)
        return effective

    def _experiment(self, source: Source) -> Experiment:
        effective = self._prepared(source)
        experiment = Experiment(self.folder, self, effective, self.run_seed, source)
        if self.saved:
            if isinstance(source, AgentSource):
                migrate.fit_to(self.saved, source.agent)
            experiment.restore(self.saved)
        self.folder.write_config(settings.as_gin(effective))
        if not experiment.finished:
            record_code(self.folder, users_sources(self.users_code), source.steps)
        return experiment

    def _check_settings(self) -> None:
        if self.ray_address and not self.num_workers:
            raise UserError("Runner.ray_address says where the workers run. Set Runner.num_workers too.")
        if self.init_from is not None and self.fork_from is not None:
            raise UserError("Runner.fork_from takes the weights too. Set Runner.init_from to None.")
        if self.fine_tunes and self.init_from is None:
            raise UserError("Runner.fine_tunes, which offline/fine_tune.gin sets, needs a run in Runner.init_from.")
        if taken := {"return", "length", "episodes"}.intersection(self.log_info_keys):
            raise UserError(f"Runner.log_info_keys cannot hold {taken.pop()!r}, which names a metric of ours.")
        for callback in self.callbacks:
            if not any(map(callable, (callback, getattr(callback, "start", None), getattr(callback, "end", None)))):
                raise UserError(
                    f"Each item of Runner.callbacks must be a class or function (in gin: @Name), not {callback!r}."
                )

    def _check_for_lanes(self) -> None:
        """Under a server or a user's own loop, `num_envs` limits nothing, so those do not call it."""
        if self.training_steps < self.num_envs and self.dataset is None:
            raise UserError(
                f"Runner.training_steps, {self.training_steps}, counts all lanes, and is below num_envs, "
                f"{self.num_envs}."
            )
        if self.num_workers > self.num_envs:
            raise UserError(
                f"Runner.num_workers is {self.num_workers}, and there are {self.num_envs} lanes (num_envs)."
            )
        if not self.num_workers:
            settings.report_ignored("Runner", ["worker_timeout"], "Runner.num_workers is 0")
        if self.evaluation_steps is not None:
            settings.report_ignored("Runner", ["evaluation_episodes"], "Runner.evaluation_steps replaces it")
        if self.init_from is None:
            settings.report_ignored("Runner", ["init_checkpoint"], "there is no Runner.init_from")


@parts.configurable("base_dir")
def create_runner(
    base_dir: str | os.PathLike[str],
    schedule: Literal["continuous_train_and_eval", "continuous_train"] = "continuous_train_and_eval",
) -> Runner:
    """Returns a Runner with the configured agent, as Dopamine's function of this name does."""
    if schedule == "continuous_train":
        return Runner(base_dir, evaluation_episodes=0, evaluation_steps=None)
    return Runner(base_dir)
