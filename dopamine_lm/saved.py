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
from dopamine_lm.evaluation import play_episodes
from dopamine_lm.runner import Runner
from dopamine_lm.seeding import derive_seed
from dopamine_lm.transcript import Transcript

_DEFAULT_EPISODES = 10  # for a run that had no evaluation


def restore_actor(manifest: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Actor:
    """Call with the run's configuration loaded."""
    arguments = bound_arguments(DQNAgent, "encoder", "head", "memory", "stack_size", "jit_compile")
    actor = Actor(EnvSpec(**manifest["environment"]), **arguments)
    actor.network.load(weights)
    return actor


def evaluate_actor(actor: Actor, episodes: int | None, seed: int, transcribe: bool = False) -> dict[str, Any]:
    """Call with the run's configuration loaded."""
    runner = bound_arguments(
        Runner,
        "create_environment_fn",
        "num_envs",
        "max_steps_per_episode",
        "evaluation_episodes",
        "log_info_keys",
    )
    episodes = episodes or runner["evaluation_episodes"] or _DEFAULT_EPISODES
    with for_evaluation.set_to(True):
        lanes = Lanes(
            runner["create_environment_fn"],
            min(runner["num_envs"], episodes),
            runner["max_steps_per_episode"],
        )
    with contextlib.closing(lanes):
        lanes.spec.require_same(actor.spec, "The environment", "the policy's")
        first_seed = derive_seed(seed, "evaluate")  # not the episodes by which the best checkpoint was chosen
        epsilon = bound_arguments(DQNAgent, "epsilon_eval")["epsilon_eval"]
        transcript = Transcript(actor.spec) if transcribe else None
        outcomes = play_episodes(actor, lanes, range(first_seed, first_seed + episodes), epsilon, transcript=transcript)
    returns = [outcome.score for outcome in outcomes]
    result = {
        "mean_return": sum(returns) / episodes,
        "returns": returns,
        "lengths": [outcome.length for outcome in outcomes],
    }
    infos = [logged_info(outcome.last_info, runner["log_info_keys"]) for outcome in outcomes]
    for key in runner["log_info_keys"]:
        values = [info[key] for info in infos if key in info]
        result[f"mean_{key}"] = sum(values) / len(values) if values else None
    return result if transcript is None else result | {"transcript": str(transcript)}
