"""Plays a fixed set of episodes with a policy that does not learn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dopamine_lm.agents import exploration
from dopamine_lm.agents.actor import Actor
from dopamine_lm.envs.lanes import Episode, Lanes, TimeStep, logged_info
from dopamine_lm.tally import Tally


@dataclasses.dataclass
class Outcome:
    score: float
    length: int
    last_info: dict[str, Any]

    @classmethod
    def of(cls, episode: Episode, last: TimeStep) -> "Outcome":
        return cls(episode.score, len(episode.actions), last.info)

    def add_to(self, tally: Tally, info_keys: Sequence[str]) -> None:
        figures = {"return": self.score, "length": self.length, **logged_info(self.last_info, info_keys)}
        for name, value in figures.items():
            tally.add(name, value)


def play_episodes(
    actor: Actor,
    lanes: Lanes,
    seeds: range,
    epsilon: float,
    min_steps: int | None = None,
    before_step: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """Plays one episode for each seed, a fixed share to a lane, so that short episodes weigh no more than long ones.

    With `min_steps`, a lane begins no more episodes once it has played its share of those steps.
    """
    rounds = 0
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
        has_played_enough = min_steps is not None and rounds * len(lanes) >= min_steps
        if not has_played_enough and (seed := next(unplayed[lane], None)) is not None:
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
        rounds += 1
        for lane, step in lanes.step(actions).items():
            if step.last:
                outcomes[lanes.episodes[lane].seed] = Outcome.of(lanes.episodes[lane], step)
                begin_next_episode(lane)
            else:
                see(lane, step)
    return [outcomes[seed] for seed in sorted(outcomes)]
