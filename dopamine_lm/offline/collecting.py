"""Plays episodes or samples completions, and writes them as a data set."""

import json
import statistics
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dopamine_lm.acting.players import Players
from dopamine_lm.config.values import checked
from dopamine_lm.core.policy import Policy
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.spec import EnvSpec, env_name
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import EnvironmentCrash, UserError
from dopamine_lm.utils.output_files import written_whole
from dopamine_lm.utils.text_files import opener
from dopamine_lm.writing.decoding import Sampler
from dopamine_lm.writing.generation import Generation

Record = dict[str, Any]

_BATCHES_AT_ONCE = 16


def played(lanes: Lanes, seeds: range, policy: Policy | None, scripted: bool, epsilon: float) -> Iterator[Record]:
    """Plays on the first lane, by the environment's `scripted_action`, or the policy, or else at random."""
    spec, players = lanes.spec, policy and Players(policy, epsilon=epsilon)
    if scripted and not hasattr(lanes.env.unwrapped, "scripted_action"):
        raise UserError(f"{env_name(lanes.env)} has no method scripted_action, so it has no scripted policy.")
    if spec.writes_actions and epsilon and not scripted:
        raise UserError(
            "Where actions are written, --epsilon needs --scripted. A model varies by Decoding.temperature."
        )

    def choose(step: TimeStep, rng: np.random.Generator) -> Any:
        if players and not scripted:
            return players.act({0: step}, {0: rng})[0].action
        is_random = not scripted or rng.random() < epsilon
        if spec.writes_actions:
            return checked(
                "A written action", str, _ask(lanes.env, "random_action" if is_random else "scripted_action")
            )
        allowed = np.flatnonzero(step.allowed(spec))
        if is_random:
            return int(rng.choice(allowed))
        action, offered = _ask(lanes.env, "scripted_action"), _offered(step, spec)
        if action not in offered:
            raise UserError(f"{env_name(lanes.env)}: scripted_action returned {action!r}, which is not allowed.")
        return int(allowed[offered.index(action)])

    for seed in seeds:
        rng, steps, actions = np.random.default_rng([seed, 1]), [lanes.reset(0, seed)], []
        observations = [_plain(steps[0].raw_observation)]  # copied now, since an environment may reuse its array
        if players:
            players.begin_episode(0)
        while not steps[-1].last:
            action = choose(steps[-1], rng)
            actions.append(_plain(steps[-1].env_action(spec, action)))
            steps.append(lanes.step([action])[0])
            observations.append(_plain(steps[-1].raw_observation))
        record = {"observations": observations, "actions": actions, "rewards": [step.reward for step in steps[1:]]}
        lists = spec.lists_actions or any(step.action_mask is not None for step in steps)
        offers = {"valid_actions": [_offered(step, spec) for step in steps]} if lists else {}
        yield {**record, "terminated": steps[-1].terminal, **offers}


def sampled(task: Generation, sampler: Sampler, seeds: range, beta: float | None) -> Generator[Record, None, None]:
    """Samples completions of the training prompts, in turn."""
    at_once = _BATCHES_AT_ONCE * sampler.batch_size
    for start in range(0, len(seeds), at_once):
        own = seeds[start : start + at_once]
        rows = [task.train[seed % len(task.train)] for seed in own]
        completions = sampler.complete([row["prompt"] for row in rows], own[0], beta=beta)
        for row, completion, reward in zip(rows, completions, task.score(rows, completions), strict=True):
            if reward is not None:
                yield {"prompt": row["prompt"], "completion": completion.text, "reward": reward}


def write_dataset(path: Path, records: Iterable[Record]) -> dict[str, Any]:
    """Writes the file atomically, and returns its counts and mean return."""
    returns, transitions = [], 0
    with written_whole(path) as partial, opener(path)(partial, "wt", encoding="utf-8") as file:
        for record in records:
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
            rewards = record.get("rewards") or [record["reward"]]
            returns.append(sum(rewards))
            transitions += len(rewards)
        if not returns:
            raise UserError("No completion got a reward, so there is nothing to write.")
    return {"episodes": len(returns), "transitions": transitions, "mean_return": statistics.fmean(returns)}


def _ask(env: Any, method: str) -> Any:
    if not hasattr(env.unwrapped, method):
        raise UserError(f"{env_name(env)} has no method {method}, which this way to collect needs.")
    try:
        return _plain(getattr(env.unwrapped, method)())
    except UserError:
        raise
    except Exception as error:
        raise EnvironmentCrash(f"{env_name(env)}: {method} raised {error!r}") from error


def _offered(step: TimeStep, spec: EnvSpec) -> list[Any]:
    if step.valid_actions is not None:
        return list(step.valid_actions)
    return [_plain(spec.env_action(action)) for action in np.flatnonzero(step.allowed(spec)).tolist()]


def _plain(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _plain(part) for key, part in observation.items()}
    if isinstance(observation, tuple | list):
        return [_plain(part) for part in observation]
    return observation.tolist() if isinstance(observation, np.ndarray | np.generic) else observation
