"""Plays a fixed set of episodes with a policy that does not learn."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from dopamine_lm.agents import exploration
from dopamine_lm.agents.actor import Actor
from dopamine_lm.envs.lanes import Lanes, TimeStep


@dataclasses.dataclass
class Outcome:
    score: float
    length: int
    last_info: dict[str, Any]


def play_episodes(
    actor: Actor, lanes: Lanes, seeds: range, epsilon: float, before_step: Callable[[], None] = lambda: None
) -> list[Outcome]:
    """Plays one episode for each seed, a fixed share to a lane, so that short episodes weigh no more than long ones."""
    unplayed = [iter(seeds[lane :: len(lanes)]) for lane in range(len(lanes))]
    outcomes: dict[int, Outcome] = {}
    stacks = [actor.empty_stack] * len(lanes)
    allowed = np.ones((len(lanes), actor.spec.num_actions), bool)
    rngs: dict[int, np.random.Generator] = {}  # by lane, for the episodes in play

    def see(lane: int, step: TimeStep) -> None:
        stacks[lane] = actor.pushed(stacks[lane], step.observation)
        allowed[lane] = True if step.action_mask is None else step.action_mask

    def begin_next_episode(lane: int) -> None:
        rngs.pop(lane, None)
        if (seed := next(unplayed[lane], None)) is not None:
            rngs[lane] = np.random.default_rng([seed, 1])  # not the environment's own stream
            stacks[lane] = actor.empty_stack
            see(lane, lanes.reset(lane, seed))

    for lane in range(len(lanes)):
        begin_next_episode(lane)
    while rngs:
        before_step()
        # Idle lanes stay in the batch, so that there is one shape to compile.
        greedy = exploration.best_allowed(actor.q_values(actor.states(stacks)), allowed)
        actions: list[int | None] = [None] * len(lanes)
        for lane, rng in rngs.items():
            explores = rng.random() < epsilon
            actions[lane] = int(exploration.random_allowed(allowed[lane], rng) if explores else greedy[lane])
        for lane, step in lanes.step(actions).items():
            if step.last:
                episode = lanes.episodes[lane]
                outcomes[episode.seed] = Outcome(episode.score, len(episode.actions), step.info)
                begin_next_episode(lane)
            else:
                see(lane, step)
    return [outcomes[seed] for seed in seeds]
