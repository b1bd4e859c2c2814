"""Rebuilds a saved policy from its run folder, to evaluate it or to collect with it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dopamine_lm.acting.decoding import TokenSampler
from dopamine_lm.acting.policy import Actor
from dopamine_lm.config.parts import bound_arguments
from dopamine_lm.data.dataset import Dataset
from dopamine_lm.envs.factory import for_evaluation, for_video
from dopamine_lm.envs.lanes import Lanes, logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import Unbound, UserError
from dopamine_lm.tasks.transcript import Transcript
from dopamine_lm.training import offline
from dopamine_lm.training.agent import DQNAgent
from dopamine_lm.training.completion_evaluation import evaluate_completions
from dopamine_lm.training.evaluation import Evaluation, Watcher, play_episodes
from dopamine_lm.training.recording import played, sampled, write_dataset
from dopamine_lm.training.runner import Runner
from dopamine_lm.training.tuning import agent_and_sampler, decoding_and_model, restore_sampler
from dopamine_lm.training.video import Video
from dopamine_lm.utils.seeding import derive_seed, seeded

_DEFAULT_EPISODES = 10  # for a run that had no evaluation


def restore(manifest: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Actor | TokenSampler:
    """Call with the run's configuration loaded."""
    spec = EnvSpec(**manifest["environment"])
    if manifest["settings"].get("Runner.generation", "None") != "None":
        return restore_sampler(spec, weights, _runner("num_envs"))
    actor = Actor(
        spec, **bound_arguments(DQNAgent, "encoder", "head", "memory", "stack_size", "temperature", "jit_compile")
    )
    actor.network.load(weights)
    return actor


def evaluate(
    restored: Actor | TokenSampler, episodes: int | None, seed: int, transcribe: bool, video: Path | None
) -> dict[str, Any]:
    """Call with the run's configuration loaded."""
    episodes = episodes or _runner("evaluation_episodes") or _DEFAULT_EPISODES
    first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
    seeds = range(first_seed, first_seed + episodes)
    if video and isinstance(restored, TokenSampler):
        raise UserError("--video needs an environment, and this run generates text. Use --transcript.")
    try:
        if isinstance(restored, TokenSampler):
            evaluation = evaluate_completions(_runner("generation")(), restored, seeds)
        else:
            evaluation = _play(restored, seeds, transcribe, video)
    except Unbound:
        if video or _runner("dataset") is None:
            raise
        evaluation = _on_held_out(restored, seeds)
    evaluation.warn_of_copies()
    returns = [outcome.score for outcome in evaluation.outcomes]
    return {
        "mean_return": sum(returns) / episodes if returns else None,
        "returns": returns,
        "lengths": [outcome.length for outcome in evaluation.outcomes],
        **({"distinct_episodes": evaluation.distinct_episodes} if evaluation.distinct_episodes else {}),
        **evaluation.metrics,
        **({"transcript": "\n".join(evaluation.texts.values())} if transcribe else {}),
    }


def collect(
    restored: Actor | TokenSampler | None, output: Path, episodes: int, seed: int, scripted: bool, epsilon: float | None
) -> dict[str, Any]:
    """Call with a configuration loaded. Without a run, the policy is the script, random play or the untuned model."""
    first_seed = derive_seed(seed, "collect")
    seeds = range(first_seed, first_seed + episodes)
    with seeded(seed), contextlib.ExitStack() as resources:
        if create_task := _runner("generation"):
            if scripted or epsilon is not None:
                raise UserError("--scripted and --epsilon are for environments. A language model samples by itself.")
            task = create_task()
            if isinstance(restored, TokenSampler):
                records = sampled(task, restored, seeds, beta=None)
            else:
                decoding, model = decoding_and_model()
                records = sampled(task, agent_and_sampler(model, decoding, 1, _runner("num_envs"))[1], seeds, beta=0)
        else:
            assert not isinstance(restored, TokenSampler)
            lanes = Lanes(_runner("create_environment_fn"), 1, _runner("max_steps_per_episode"))
            resources.callback(lanes.close)
            if restored:
                lanes.spec.require_same(restored.spec, "The environment", "the policy's")
            records = played(lanes, seeds, restored, scripted, epsilon or 0.0)
        return write_dataset(output, records)


def _runner(parameter: str) -> Any:
    return bound_arguments(Runner, parameter)[parameter]


def _on_held_out(restored: Actor | TokenSampler, seeds: range) -> Evaluation:
    dataset, clip_rewards = Dataset(_runner("dataset")), _runner("clip_rewards")
    if isinstance(restored, TokenSampler):
        setup = offline.setup_for_tokens(dataset, _runner("generation"), restored.batch_size, clip_rewards)
    else:
        setup = offline.setup_for_steps(dataset, None, DQNAgent, clip_rewards)
    setup.agent.actor.network.load(restored.network.weights())
    return offline.on_held_out(dataset, setup)(seeds, None, lambda: None)


def _play(actor: Actor, seeds: range, transcribe: bool, video_file: Path | None) -> Evaluation:
    runner = bound_arguments(Runner, "create_environment_fn", "num_envs", "max_steps_per_episode", "log_info_keys")
    is_filmed = iter([video_file is not None])  # the first lane alone

    def create_env() -> Any:
        with for_evaluation.set_to(True), for_video.set_to(next(is_filmed, False)):
            return runner["create_environment_fn"]()

    with contextlib.ExitStack() as resources:
        lanes = Lanes(create_env, min(runner["num_envs"], len(seeds)), runner["max_steps_per_episode"])
        resources.callback(lanes.close)
        lanes.spec.require_same(actor.spec, "The environment", "the policy's")
        epsilon = bound_arguments(DQNAgent, "epsilon_eval")["epsilon_eval"]
        transcript = Transcript(actor.spec) if transcribe else None
        video = resources.enter_context(Video(video_file, lanes.env, actor.spec).recording()) if video_file else None
        watchers: list[Watcher] = [watcher for watcher in (transcript, video) if watcher]
        outcomes = play_episodes(actor, lanes, seeds, epsilon, None, video.look if video else lambda: None, watchers)
    infos, means = [logged_info(outcome.last_info, runner["log_info_keys"]) for outcome in outcomes], {}
    for key in runner["log_info_keys"]:
        values = [info[key] for info in infos if key in info]
        means[f"mean_{key}"] = sum(values) / len(values) if values else None
    return Evaluation(outcomes, means, {"transcript": str(transcript)} if transcribe else {})
