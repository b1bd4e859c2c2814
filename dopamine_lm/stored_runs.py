"""Rebuilds a saved policy from its run folder, to load, evaluate or collect with it.

The run's configuration must be in force during every call.
"""

import contextlib
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.config.parts import bound_arguments
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, Watcher, play_episodes
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.core.task import TaskSettings
from dopamine_lm.core.transcript import Transcript
from dopamine_lm.envs.factory import for_evaluation, for_video
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.outcomes import logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import Unbound, UserError, WarnOnce, warn
from dopamine_lm.lm.export import export_merged
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.recorded import recorded_model
from dopamine_lm.offline import source as offline
from dopamine_lm.offline.collecting import Record, played, sampled, write_dataset
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.results.video import Video
from dopamine_lm.runs import migrate
from dopamine_lm.tasks.factory import create_task
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.training.tuning import untrained_sampler, uses_lora
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.seeding import derive_seed, seeded
from dopamine_lm.writing.decoding import Decoding
from dopamine_lm.writing.evaluation import evaluate_completions
from dopamine_lm.writing.lora.network import saved_adapters
from dopamine_lm.writing.tuned_model import TunedModel

_DEFAULT_EPISODES = 10  # for a run that had no evaluation


class AgentRun(NamedTuple):
    """A run on an environment or on logged steps."""

    policy: Any  # a Policy. With None, it can only collect.

    def loaded(self) -> SavedPolicy:
        return SavedPolicy(self.policy)

    def evaluate(self, seeds: range, transcribe: bool, video_file: Path | None) -> Evaluation:
        is_filmed, spec = iter([video_file is not None]), self.policy.task.spec  # the first lane alone is filmed
        create, info_keys = _runner("create_environment_fn"), _runner("log_info_keys")

        def create_env() -> Any:
            with for_evaluation.set_to(True), for_video.set_to(next(is_filmed, False)):
                return create()

        with contextlib.ExitStack() as resources:
            lanes = self._lanes(create_env, min(_runner("num_envs"), len(seeds)), resources)
            epsilon = bound_arguments(DQNAgent, "epsilon_eval")["epsilon_eval"]
            transcript = Transcript(spec) if transcribe else None
            video = resources.enter_context(Video(video_file, lanes.env, spec).recording()) if video_file else None
            watchers: list[Watcher] = [watcher for watcher in (transcript, video) if watcher]
            look = video.look if video else lambda: None
            outcomes = play_episodes(self.policy, lanes, seeds, epsilon, None, look, watchers)
        infos, means = [logged_info(outcome.last_info, info_keys) for outcome in outcomes], {}
        for key in info_keys:
            values = [info[key] for info in infos if key in info]
            means[f"mean_{key}"] = sum(values) / len(values) if values else None
        return Evaluation(outcomes, means, {"transcript": str(transcript)} if transcribe else {})

    def offline_setup(self, dataset: Dataset) -> offline.OfflineSetup:
        return offline.setup_for_steps(dataset, None, DQNAgent, _runner("clip_rewards"))

    def records(self, seeds: range, scripted: bool, epsilon: float | None) -> Generator[Record, None, None]:
        with contextlib.ExitStack() as resources:
            lanes, policy = self._lanes(_runner("create_environment_fn"), 1, resources), self.policy
            if uses_lora() and not (policy or scripted):
                policy = _untrained_policy(lanes.spec)
            yield from played(lanes, seeds, policy, scripted, epsilon or 0.0)

    def _lanes(self, create_env: Callable[[], Any], count: int, resources: contextlib.ExitStack) -> Lanes:
        writes_actions = uses_lora() or (False if self.policy else None)
        lanes = Lanes(create_env, count, _runner("max_steps_per_episode"), writes_actions)
        resources.callback(lanes.close)
        if self.policy:
            lanes.spec.require_same(self.policy.task.spec, "The environment", "the policy's")
        return lanes


class WritingRun(NamedTuple):
    """A run that tunes a language model."""

    policy: Any  # a Sampler. With None, it can only collect, from the untuned model.

    def loaded(self) -> TunedModel:
        return TunedModel(self.policy)

    def evaluate(self, seeds: range, transcribe: bool, video_file: Path | None) -> Evaluation:
        if video_file:
            raise UserError("--video needs an environment, and this run generates text. Use --transcript.")
        return evaluate_completions(_runner("generation")(), self.policy, seeds)

    def offline_setup(self, dataset: Dataset) -> offline.OfflineSetup:
        return offline.setup_for_tokens(dataset, _runner("generation"), _runner("num_envs"), _runner("clip_rewards"))

    def records(self, seeds: range, scripted: bool, epsilon: float | None) -> Generator[Record, None, None]:
        if scripted or epsilon is not None:
            raise UserError("--scripted and --epsilon are for environments. A language model samples by itself.")
        task = _runner("generation")()
        if self.policy:
            return sampled(task, self.policy, seeds, beta=None)
        return sampled(task, untrained_sampler(_runner("num_envs")), seeds, beta=0)


def restore(manifest: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> AgentRun | WritingRun:
    free_leftovers()
    if manifest["settings"].get("Runner.generation", "None") != "None":
        sampler = untrained_sampler(_runner("num_envs"))
        sampler.network.load(migrate.weights(weights, manifest, sampler.network))
        return WritingRun(sampler)
    policy = _untrained_policy(EnvSpec(**manifest["environment"]))
    policy.network.load(migrate.weights(weights, manifest, policy.network))
    return AgentRun(policy)


def evaluate(
    run: AgentRun | WritingRun, episodes: int | None, seed: int, transcribe: bool, video: Path | None
) -> dict[str, Any]:
    episodes = episodes or _runner("evaluation_episodes") or _DEFAULT_EPISODES
    first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
    seeds = range(first_seed, first_seed + episodes)
    try:
        evaluation = run.evaluate(seeds, transcribe, video)
    except Unbound:
        if video or _runner("dataset") is None:
            raise
        dataset = Dataset(_runner("dataset"))
        setup = run.offline_setup(dataset)
        setup.dqn.task.network.load(run.policy.network.weights())
        evaluation = offline.on_held_out(dataset, setup)(seeds, None, lambda: None)
    evaluation.warn_of_copies(WarnOnce())
    returns = [outcome.score for outcome in evaluation.outcomes]
    return {
        "mean_return": sum(returns) / len(returns) if returns else None,
        "returns": returns,
        "lengths": [outcome.length for outcome in evaluation.outcomes],
        **({"distinct_episodes": evaluation.distinct_episodes} if evaluation.distinct_episodes else {}),
        **evaluation.metrics,
        **({"transcript": "\n".join(evaluation.texts.values())} if transcribe else {}),
    }


def collect(
    run: AgentRun | WritingRun | None, output: Path, episodes: int, seed: int, scripted: bool, epsilon: float | None
) -> dict[str, Any]:
    """Without a run, the policy is the environment's script, random play or the untuned model."""
    run = run or (WritingRun(None) if _runner("generation") else AgentRun(None))
    first_seed = derive_seed(seed, "collect")
    with (
        seeded(seed),
        contextlib.closing(run.records(range(first_seed, first_seed + episodes), scripted, epsilon)) as records,
    ):
        return write_dataset(output, records)


def export(weights: Mapping[str, np.ndarray], output: Path) -> None:
    decoding, model = Decoding(), bound_arguments(TransformerEncoder, "model_name", "revision")
    if decoding.beta not in (None, "auto") or decoding.stop_strings:
        warn("An exported model is the adapted one as it is, without Decoding.beta and Decoding.stop_strings.")
    export_merged(recorded_model("TransformerEncoder", **model, use=Use.ADAPT), saved_adapters(weights), output)


def _untrained_policy(spec: EnvSpec) -> Policy:
    task = create_task(spec, TaskSettings(**bound_arguments(DQNAgent, *TaskSettings._fields)))
    return task.new_policy(task, **bound_arguments(DQNAgent, "temperature", "jit_compile"))


def _runner(parameter: str) -> Any:
    return bound_arguments(Runner, parameter)[parameter]
