"""Plays a fixed set of episodes with a policy that does not learn."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_lm.core.policy import EpsilonGreedy
from dopamine_lm.core.task import Task
from dopamine_lm.core.watchers import Decision, Measure, Watcher
from dopamine_lm.envs.lanes import EpisodeResult, Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import WarnOnce
from dopamine_lm.runs.samples import SampleLine
from dopamine_lm.runs.stopping import waiting_for

StopCheck = Callable[[], None]  # raises if the run has been asked to stop


class Evaluation(NamedTuple):
    """What a policy did in some episodes that it did not learn from."""

    outcomes: list[EpisodeResult]
    metrics: Mapping[str, float | None]  # those that describe all the episodes together
    texts: dict[str, str]  # for TensorBoard, by tag
    samples: Sequence[SampleLine] = ()  # for samples.jsonl

    @property
    def distinct_episodes(self) -> int | None:
        """Counts the episodes that differ, or is None if none was played in an environment."""
        return len({outcome.trajectory for outcome in self.outcomes} - {None}) or None

    def warn_of_copies(self, warn_once: WarnOnce) -> None:
        """Warns if more than half of the episodes repeat another one step for step."""
        distinct = self.distinct_episodes
        played = len(self.outcomes)
        if distinct and 2 * distinct < played:
            warn_once(
                f"{played - distinct} of {played} evaluation episodes are exact copies of another, so the mean return "
                f"rests on {distinct}. Let the seed vary the episodes (on Atari, with 'noop_max' or 'sticky_actions' "
                "in create_environment.eval_kwargs), or evaluate fewer.",
                topic="copies",
            )


class Players:
    """Answers the steps of one episode in each of several lanes. Idle lanes stay in the batch, to keep its shape."""

    def __init__(self, task: Task, lanes: int = 1, epsilon: float = 0.0) -> None:
        self._policy = task.policy
        self._exploration = EpsilonGreedy(lambda step: epsilon, task.settings.temperature)
        self._memories = task.private_memories()
        for lane in range(lanes):
            self.begin_episode(lane)

    def __len__(self) -> int:
        return len(self._memories)

    def begin_episode(self, lane: int) -> None:
        """Forgets the lane's last episode."""
        self._memories.clear(lane)

    def q_values(self, lane: int, step: TimeStep) -> np.ndarray:
        """Returns the [A] Q-values that `act` would find, and remembers nothing."""
        return self._policy.options([self._memories.after(lane, step)])["q_values"][0]

    def act(self, steps: Mapping[int, TimeStep], rngs: Mapping[int, np.random.Generator]) -> dict[int, Decision]:
        """Answers the newest step of each lane in play, with that lane's generator. A refusal leaves no trace."""
        self._memories.expect(steps.values())
        seen = {lane: self._memories.after(lane, step) for lane, step in steps.items()}
        spare = next(iter(seen.values()))
        lanes = range(len(self._memories))
        batch = [seen.get(lane, spare) for lane in lanes]
        actions, options = self._policy.act_apart(batch, self._exploration, [rngs.get(lane) for lane in lanes])
        decisions = {}
        for lane, memory in seen.items():
            own = np.s_[lane, : len(memory.allowed)]
            decisions[lane] = Decision(actions[lane], options["q_values"][own], options["scores"][own], memory.allowed)
            memory.took(actions[lane])
            self._memories[lane] = memory
        return decisions


def play_episodes(
    task: Task,
    lanes: Lanes,
    seeds: range,
    epsilon: float,
    min_steps: int | None = None,
    before_step: StopCheck = lambda: None,
    watchers: Sequence[Watcher] = (),
    measure: Measure | None = None,
) -> list[EpisodeResult]:
    """Plays one episode for each seed. Each lane gets a fixed share, so short episodes are not over-sampled.

    With `min_steps`, a lane begins no more episodes once it has played its share of those steps.
    The `watchers` see the first episode, and `measure` all of them.
    """
    rounds = 0
    unplayed = [iter(seeds[lane :: len(lanes)]) for lane in range(len(lanes))]
    outcomes: dict[int, EpisodeResult] = {}
    players = Players(task, len(lanes), epsilon)
    rngs: dict[int, np.random.Generator] = {}  # by lane, for the episodes in play
    fingerprints: dict[int, list[str]] = {}  # by lane, a hash of each step of its episode

    def begin_next_episode(lane: int) -> None:
        rngs.pop(lane, None)
        has_played_enough = min_steps is not None and rounds * len(lanes) >= min_steps
        seed = None if has_played_enough else next(unplayed[lane], None)
        if seed is None:
            return
        rngs[lane] = np.random.default_rng([seed, 1])  # the 1 keeps it apart from the environment's stream
        players.begin_episode(lane)
        with waiting_for("the environment's reset"):
            fingerprints[lane] = [lanes.reset(lane, seed).fingerprint()]

    for lane in range(len(lanes)):
        begin_next_episode(lane)
    while rngs:
        before_step()
        seen = {lane: lanes.newest[lane] for lane in rngs}
        decisions = players.act(seen, rngs)
        rounds += 1
        actions = [decisions[lane].action if lane in decisions else None for lane in range(len(lanes))]
        with waiting_for("the environment"):
            steps = lanes.step(actions)
        for lane, step in steps.items():
            episode = lanes.episodes[lane]
            fingerprints[lane].append(step.fingerprint())
            if episode.seed == seeds[0]:
                for watcher in watchers:
                    watcher.add(seen[lane], decisions[lane], step)
            if measure:
                measure.add(lane, decisions[lane], step)
            if step.last:
                outcomes[episode.seed] = EpisodeResult.of(episode, step, fingerprints[lane])
                begin_next_episode(lane)
    return [outcomes[seed] for seed in sorted(outcomes)]
