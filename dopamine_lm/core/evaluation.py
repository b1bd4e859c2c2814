"""Plays a fixed set of episodes with a policy that does not learn."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dopamine_lm.acting.players import Decision, Players
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.transcript import Transcript
from dopamine_lm.envs.lanes import Episode, Lanes
from dopamine_lm.envs.outcomes import logged_info
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import WarnOnce
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.training.cut_share import CutShare
from dopamine_lm.training.value_check import ValueCheck
from dopamine_lm.utils.tally import Tally


@dataclasses.dataclass
class EpisodeResult:
    score: float
    length: int
    last_info: Mapping[str, Any]  # a copy, because an environment may reuse its dict
    trajectory: int | None = None  # a hash of its actions, observations and rewards, for finding copies

    @classmethod
    def of(cls, episode: Episode, last: TimeStep, fingerprints: Sequence[str] = ()) -> "EpisodeResult":
        trajectory = hash((*fingerprints, *episode.actions)) if fingerprints else None
        return cls(episode.score, len(episode.actions), dict(last.info), trajectory)

    def figures(self, info_keys: Sequence[str]) -> dict[str, float]:
        return {"return": self.score, "length": self.length, **logged_info(self.last_info, info_keys)}

    def add_to(self, tally: Tally, info_keys: Sequence[str]) -> None:
        for name, value in self.figures(info_keys).items():
            tally.add(name, value)


class Evaluation(NamedTuple):
    outcomes: list[EpisodeResult]
    metrics: Mapping[str, float | None]  # those that describe all the episodes together
    texts: dict[str, str]  # for TensorBoard, by tag
    samples: Sequence[dict[str, Any]] = ()  # for samples.jsonl

    @property
    def distinct_episodes(self) -> int | None:
        """Counts the episodes that differ, or is None if none was played in an environment."""
        return len({outcome.trajectory for outcome in self.outcomes} - {None}) or None

    def warn_of_copies(self, warn_once: WarnOnce) -> None:
        """Warns if more than half of the episodes repeat another one step for step."""
        distinct, played = self.distinct_episodes, len(self.outcomes)
        if distinct and 2 * distinct < played:
            warn_once(
                f"{played - distinct} of {played} evaluation episodes are exact copies of another, so the mean return "
                f"rests on {distinct}. Let the seed vary the episodes (on Atari, with 'noop_max' or 'sticky_actions' "
                "in create_environment.eval_kwargs), or evaluate fewer.",
                topic="copies",
            )


class Watcher(Protocol):
    def add(self, before: TimeStep, decision: Decision, after: TimeStep) -> None: ...


StopCheck = Callable[[], None]  # raises if the run has been asked to stop
Evaluator = Callable[[range, int | None, StopCheck], Evaluation]  # takes seeds, and Runner.evaluation_steps


def on_lanes(dqn: DQNAgent, lanes: Lanes | None, clip_rewards: bool) -> Evaluator:
    policy, epsilon = dqn.policy, dqn.epsilon_eval

    def evaluate(seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        if lanes is None:
            return Evaluation([], {}, {})
        # Short, because TensorBoard's file gets one in each iteration.
        has_text = policy.task.caches or lanes.spec.writes_actions
        transcript = Transcript(lanes.spec, max_steps=50, max_characters=1000) if has_text else None
        measure = CutShare(policy) if lanes.spec.writes_actions else ValueCheck(dqn.learner.gamma, clip_rewards)
        watchers = [transcript] if transcript else []
        outcomes = play_episodes(policy, lanes, seeds, epsilon, min_steps, check, watchers, measure)
        texts = {} if transcript is None else {"Eval/Transcript": str(transcript)}
        return Evaluation(outcomes, measure.metrics(), texts)

    return evaluate


def play_episodes(
    policy: Policy,
    lanes: Lanes,
    seeds: range,
    epsilon: float,
    min_steps: int | None = None,
    before_step: StopCheck = lambda: None,
    watchers: Sequence[Watcher] = (),
    measure: ValueCheck | CutShare | None = None,
) -> list[EpisodeResult]:
    """Plays one episode for each seed. Each lane gets a fixed share, so short episodes are not over-sampled.

    With `min_steps`, a lane begins no more episodes once it has played its share of those steps.
    The `watchers` see the first episode, and `measure` all of them.
    """
    rounds = 0
    unplayed = [iter(seeds[lane :: len(lanes)]) for lane in range(len(lanes))]
    outcomes: dict[int, EpisodeResult] = {}
    players = Players(policy, len(lanes), epsilon)
    rngs: dict[int, np.random.Generator] = {}  # by lane, for the episodes in play
    fingerprints: dict[int, list[str]] = {}  # by lane, a hash of each step of its episode

    def begin_next_episode(lane: int) -> None:
        rngs.pop(lane, None)
        has_played_enough = min_steps is not None and rounds * len(lanes) >= min_steps
        if not has_played_enough and (seed := next(unplayed[lane], None)) is not None:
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
            for watcher in watchers if episode.seed == seeds[0] else ():
                watcher.add(seen[lane], decisions[lane], step)
            if measure:
                measure.add(lane, decisions[lane], step)
            if step.last:
                outcomes[episode.seed] = EpisodeResult.of(episode, step, fingerprints[lane])
                begin_next_episode(lane)
    return [outcomes[seed] for seed in sorted(outcomes)]
