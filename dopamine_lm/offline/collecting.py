"""Plays episodes, and writes them as a data set."""

import json
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dopamine_lm.config.values import checked
from dopamine_lm.core.evaluation import Players
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import Action, ActionSpace, WrittenActions
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.spec import env_name
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import EnvironmentCrash, UserError
from dopamine_lm.utils.output_files import written_whole
from dopamine_lm.utils.text_files import opener

Record = dict[str, Any]


def played(lanes: Lanes, seeds: range, task: Task | None, scripted: bool, epsilon: float) -> Iterator[Record]:
    """Plays on the first lane, by the environment's `scripted_action`, or the task's policy, or else at random."""
    actions = lanes.spec.actions
    if scripted and not hasattr(lanes.env.unwrapped, "scripted_action"):
        raise UserError(f"{env_name(lanes.env)} has no method scripted_action, so it has no scripted policy.")
    is_written = isinstance(actions, WrittenActions)
    if is_written and epsilon and not scripted:
        raise UserError(
            "Where actions are written, --epsilon needs --scripted. A model varies by Decoding.temperature."
        )
    players = Players(task, epsilon=epsilon) if task and not scripted else None

    def choose(step: TimeStep, rng: np.random.Generator) -> Action:
        if players:
            return players.act({0: step}, {0: rng})[0].action
        is_random = not scripted or rng.random() < epsilon
        if is_written:
            text = _ask(lanes.env, "random_action" if is_random else "scripted_action")
            return checked("A written action", str, text)
        allowed = np.flatnonzero(actions.allowed(step))
        if is_random:
            return int(rng.choice(allowed))
        action = _ask(lanes.env, "scripted_action")
        offered = _offered(step, actions)
        if action not in offered:
            raise UserError(f"{env_name(lanes.env)}: scripted_action returned {action!r}, which is not allowed.")
        return int(allowed[offered.index(action)])

    for seed in seeds:
        rng = np.random.default_rng([seed, 1])
        steps = [lanes.reset(0, seed)]
        observations = [_plain(steps[0].raw_observation)]  # copied now, since an environment may reuse its array
        taken = []
        if players:
            players.begin_episode(0)
        while not steps[-1].last:
            action = choose(steps[-1], rng)
            taken.append(_plain(actions.to_env(action, steps[-1])))
            steps.append(lanes.step([action])[0])
            observations.append(_plain(steps[-1].raw_observation))
        rewards = [step.reward for step in steps[1:]]
        record = {"observations": observations, "actions": taken, "rewards": rewards, "terminated": steps[-1].terminal}
        if any(step.action_mask is not None or step.valid_actions is not None for step in steps):
            record["valid_actions"] = [_offered(step, actions) for step in steps]
        yield record


def write_dataset(path: Path, records: Iterable[Record]) -> dict[str, Any]:
    """Writes the file atomically, and returns its counts and mean return."""
    returns = []
    transitions = 0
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


def _offered(step: TimeStep, actions: ActionSpace) -> list[Any]:
    return [_plain(actions.to_env(action, step)) for action in np.flatnonzero(actions.allowed(step)).tolist()]


def _plain(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _plain(part) for key, part in observation.items()}
    if isinstance(observation, tuple | list):
        return [_plain(part) for part in observation]
    return observation.tolist() if isinstance(observation, np.ndarray | np.generic) else observation
