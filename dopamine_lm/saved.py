"""Rebuilds a saved policy from its run folder, and evaluates it."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dopamine_lm.agents.actor import Actor
from dopamine_lm.agents.agent import DQNAgent
from dopamine_lm.config.parts import bound_arguments
from dopamine_lm.envs.factory import for_evaluation
from dopamine_lm.envs.lanes import Lanes, logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.evaluation import Evaluation, play_episodes
from dopamine_lm.generation.assembly import restore_sampler
from dopamine_lm.generation.decoding import Sampler
from dopamine_lm.generation.evaluation import evaluate_completions
from dopamine_lm.runner import Runner
from dopamine_lm.seeding import derive_seed
from dopamine_lm.transcript import Transcript

_DEFAULT_EPISODES = 10  # for a run that had no evaluation


def restore(manifest: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Actor | Sampler:
    """Call with the run's configuration loaded."""
    spec = EnvSpec(**manifest["environment"])
    if manifest["settings"].get("Runner.generation", "None") != "None":
        return restore_sampler(spec, weights, bound_arguments(Runner, "num_envs")["num_envs"])
    actor = Actor(spec, **bound_arguments(DQNAgent, "encoder", "head", "memory", "stack_size", "jit_compile"))
    actor.network.load(weights)
    return actor


def evaluate(restored: Actor | Sampler, episodes: int | None, seed: int, transcribe: bool) -> dict[str, Any]:
    """Call with the run's configuration loaded."""
    configured = bound_arguments(Runner, "evaluation_episodes")["evaluation_episodes"]
    episodes = episodes or configured or _DEFAULT_EPISODES
    first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
    seeds = range(first_seed, first_seed + episodes)
    if isinstance(restored, Sampler):
        evaluation = evaluate_completions(bound_arguments(Runner, "generation")["generation"](), restored, seeds)
    else:
        evaluation = _play(restored, seeds, transcribe)
    returns = [outcome.score for outcome in evaluation.outcomes]
    return {
        "mean_return": sum(returns) / episodes,
        "returns": returns,
        "lengths": [outcome.length for outcome in evaluation.outcomes],
        **evaluation.metrics,
        **({"transcript": "\n".join(evaluation.texts.values())} if transcribe else {}),
    }


def _play(actor: Actor, seeds: range, transcribe: bool) -> Evaluation:
    runner = bound_arguments(Runner, "create_environment_fn", "num_envs", "max_steps_per_episode", "log_info_keys")
    with for_evaluation.set_to(True):
        count = min(runner["num_envs"], len(seeds))
        lanes = Lanes(runner["create_environment_fn"], count, runner["max_steps_per_episode"])
    with contextlib.closing(lanes):
        lanes.spec.require_same(actor.spec, "The environment", "the policy's")
        epsilon = bound_arguments(DQNAgent, "epsilon_eval")["epsilon_eval"]
        transcript = Transcript(actor.spec) if transcribe else None
        outcomes = play_episodes(actor, lanes, seeds, epsilon, transcript=transcript)
    infos, means = [logged_info(outcome.last_info, runner["log_info_keys"]) for outcome in outcomes], {}
    for key in runner["log_info_keys"]:
        values = [info[key] for info in infos if key in info]
        means[f"mean_{key}"] = sum(values) / len(values) if values else None
    return Evaluation(outcomes, means, {"transcript": str(transcript)} if transcribe else {})
