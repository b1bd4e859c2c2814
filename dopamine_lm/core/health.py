"""Notices that a run is going wrong, and says in one sentence what it saw and what to try.

Each check reads the iterations' metrics. It measures a difference against the spread of the run's own returns or
rewards, so their units do not matter. A task or a source may bring checks of its own.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_lm.replay.buffer import Replay
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.runs.metrics import Metrics

FEWEST_EPISODES = 8  # for a mean and a spread
_FEWEST_UPDATES = 50  # before those, a run shows little but its random weights
_FEWEST_EQUAL = 64  # episodes, before it is no accident that their returns are equal
_STANDARD_ERRORS = 4.0  # a larger difference is not chance
_DIVERGED_WIDTHS = 3.0  # how far outside the possible values the mean Q-value must lie, in widths of their range
# A sparse game may pay nothing for long. It is given this share of the run, up to this many steps.
_PATIENT_SHARE = 2 / 3
_PATIENT_STEPS = 1_000_000


class Returns(NamedTuple):
    """The returns of some episodes."""

    episodes: int
    mean: float
    std: float

    @classmethod
    def of(cls, row: Metrics, phase: str) -> "Returns | None":
        """Reads an iteration's metrics of a phase, such as "train". None means that no episode ended."""
        if row.get(f"{phase}_return_std") is None:
            return None
        return cls(row[f"{phase}_episodes"], row[f"{phase}_return"], row[f"{phase}_return_std"])

    def joined(self, other: "Returns") -> "Returns":
        """Returns those of both sets of episodes together."""
        episodes = self.episodes + other.episodes
        share = other.episodes / episodes
        gap = other.mean - self.mean
        variance = (1 - share) * self.std**2 + share * other.std**2 + share * (1 - share) * gap**2
        return Returns(episodes, self.mean + share * gap, math.sqrt(variance))

    def standard_error(self, other: "Returns") -> float:
        """Of the difference of the two means."""
        return math.sqrt(self.std**2 / self.episodes + other.std**2 / other.episodes)

    def is_below(self, other: "Returns") -> bool:
        """Whether it is lower by more than chance or rounding explains."""
        if min(self.episodes, other.episodes) < FEWEST_EPISODES or math.isclose(self.mean, other.mean, rel_tol=1e-12):
            return False
        return other.mean - self.mean > _STANDARD_ERRORS * self.standard_error(other)

    def is_far_below(self, other: "Returns") -> bool:
        """Whether it is also lower by more than one episode differs from another."""
        return self.is_below(other) and other.mean - self.mean > math.sqrt((self.std**2 + other.std**2) / 2)


@dataclasses.dataclass
class Evidence:
    """What the checks read."""

    rows: Sequence[Metrics]  # of all iterations so far
    planned_steps: int
    has_ended: bool = False
    values: Sequence[float] | None = None  # the lowest and highest Q-value that the rewards so far allow

    @property
    def has_had_time(self) -> bool:
        """Whether the run should have found a reward by now."""
        return self.has_ended or self.rows[-1]["steps"] >= min(_PATIENT_SHARE * self.planned_steps, _PATIENT_STEPS)


class Check(NamedTuple):
    """Looks for one kind of trouble. Of the checks on a topic, only the first that finds something is heard."""

    topic: str  # under which a checkpoint notes that it has been said
    find: Callable[[Evidence], str | None]  # returns the sentence


class Health:
    """Runs the checks after each iteration, and remembers which have spoken."""

    def __init__(self, checks: Sequence[Check], iterations: int, steps_per_iteration: int) -> None:
        self._checks = checks
        self._iterations = iterations
        self._planned_steps = iterations * steps_per_iteration
        self._values: list[float] | None = None
        self._said: list[str] = []  # topics

    def after_iteration(self, rows: Sequence[Metrics], values: tuple[float, float] | None) -> list[str]:
        """Returns the sentences that have not been said before. `values` are those of `possible_values`."""
        if values:
            ends = [*values, *(self._values or ())]  # replay forgets rewards that the network remembers
            self._values = [min(ends), max(ends)]
        found = self._diagnose(rows, has_ended=len(rows) == self._iterations)
        new = [topic for topic in found if topic not in self._said]
        self._said += new
        return [found[topic] for topic in new]

    def at_the_end(self, rows: Sequence[Metrics]) -> list[str]:
        """Returns what is still wrong. A run may have recovered from what it said earlier."""
        return list(self._diagnose(rows, has_ended=len(rows) >= self._iterations).values())

    def state(self) -> State:
        """Returns what a checkpoint needs."""
        return {"values": self._values, "said": self._said}

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""
        self._values = state["values"]
        self._said = state["said"]

    def _diagnose(self, rows: Sequence[Metrics], has_ended: bool) -> dict[str, str]:
        return diagnose(Evidence(rows, self._planned_steps, has_ended, self._values), self._checks)


def diagnose(run: Evidence, checks: Sequence[Check] = ()) -> dict[str, str]:
    """Returns a sentence for each topic on which something is wrong. These `checks` are asked before those below."""
    if not run.rows or run.rows[-1].get("updates", 0) < _FEWEST_UPDATES:
        return {}
    general = [
        Check("diverged", diverged),
        Check("dead", _dead_layer),
        Check("fallen", _below_start),
        Check("equal", equal_returns),
    ]
    found = dict.fromkeys(check.topic for check in general)
    for topic, find in (*checks, *general):
        found[topic] = found.get(topic) or find(run)
    return {topic: sentence for topic, sentence in found.items() if sentence}


def possible_values(replay: Replay, gamma: float, pays_once: bool) -> tuple[float, float]:
    """Returns the lowest and highest Q-value that replay's rewards allow. `pays_once` says that only endings pay."""
    steps = replay.steps(replay.live_rows("steps"))
    rewards = steps.rewards.astype(float)
    values = rewards[steps.terminals]  # nothing follows these
    if not (pays_once and values.size):
        horizon = 1 / (1 - gamma) if gamma < 1 else len(rewards) / max(1, len(values))
        values = np.concatenate([[0.0], values, horizon * rewards[~steps.terminals]])
    return float(values.min()), float(values.max())


def diverged(run: Evidence, remedy: str = "a longer DQNAgent.update_horizon") -> str | None:
    """Finds a mean Q-value far outside what the rewards allow."""
    mean_q = run.rows[-1].get("mean_q")
    if mean_q is None or run.values is None:
        return None
    low, high = run.values
    margin = _DIVERGED_WIDTHS * (high - low)
    # Values start near 0, and may still be on their way from there.
    if not margin or min(low, 0) - margin <= mean_q <= max(high, 0) + margin:
        return None
    return (
        f"The Q-values have diverged, to a mean of {mean_q:.3g} where the rewards allow only {low:.3g} to {high:.3g}: "
        f"try a lower learning rate, a lower DQNAgent.gamma, or {remedy}."
    )


def equal_returns(run: Evidence, exploration: str = "DQNAgent.epsilon_train") -> str | None:
    """Finds that every training episode has been the same to the agent."""
    episodes, value = common_return(run)
    if value is None or not run.has_had_time:
        return None
    # The discount tells a quick win from a slow one, so equal returns may still teach something.
    if value and not _is_constant([row for row in run.rows if row["train_episodes"]], "train_length"):
        return None
    return (
        f"All {episodes:,} training episodes have had the same return, {value:.5g}, so there is nothing to learn "
        f"from: check the reward, and try one for partial progress, or more exploration ({exploration})."
    )


def common_return(run: Evidence) -> tuple[int, float | None]:
    """Returns the count of training episodes, and their return if they are many and all had the same."""
    rows = [row for row in run.rows if row["train_episodes"]]
    episodes = sum(row["train_episodes"] for row in rows)
    if episodes < _FEWEST_EQUAL or not _is_constant(rows, "train_return"):
        return episodes, None
    return episodes, rows[0]["train_return"]


def curve_of(rows: Sequence[Metrics], phase: str) -> list[Returns]:
    """Returns a point for each iteration. One with too few episodes is joined to those that follow."""
    curve = []
    point = None
    for row in rows:
        if returns := Returns.of(row, phase):
            point = point.joined(returns) if point else returns
            if point.episodes >= FEWEST_EPISODES:
                curve.append(point)
                point = None
    return curve


def stays_far_below(curve: Sequence[Returns], reference: Returns, has_ended: bool) -> bool:
    """A curve may dip and recover. So until the run ends, this takes two points that show no real recovery."""
    if not (curve and curve[-1].is_far_below(reference)):
        return False
    if has_ended:
        return True
    if len(curve) < 2 or not curve[-2].is_far_below(reference):
        return False
    return reference.mean - curve[-1].mean > 0.75 * (reference.mean - curve[-2].mean)


def _below_start(run: Evidence) -> str | None:
    """It reads training's returns, because a greedy policy's dip much deeper, and may begin below random play."""
    curve = curve_of(_without_early_endings(run.rows), "train")
    if not (curve and stays_far_below(curve[1:], curve[0], run.has_ended)):
        return None
    return (
        f"The training return has fallen to {curve[-1].mean:.5g}, far below the {curve[0].mean:.5g} that it began "
        "with: try a lower learning rate, and check that the reward pays for what you want."
    )


def _dead_layer(run: Evidence) -> str | None:
    """A network that has other paths may learn without the layer, so a return that has risen is left in peace."""
    curve = curve_of(run.rows, "train") or curve_of(run.rows, "eval")
    if not run.rows[-1].get("dead_layers") or (curve and curve[0].is_below(curve[-1])):
        return None
    return (
        "Every ReLU unit of one layer has died, so the network sees nothing through it, and no gradient can revive "
        "it: try a lower learning rate, the encoder's layer_norm, or @ReDo among DQNAgent.hooks."
    )


def _without_early_endings(rows: Sequence[Metrics]) -> Sequence[Metrics]:
    """Skips the iterations in which most steps belong to open episodes. Only the shortest have ended by then."""
    ended_steps = 0.0
    for index, row in enumerate(rows):
        ended_steps += row["train_episodes"] * (row["train_length"] or 0)
        if 2 * ended_steps >= row["steps"]:
            return rows[index:]
    return []


def _is_constant(rows: Sequence[Metrics], name: str) -> bool:
    """Whether all the episodes had one value. Means of equal numbers can differ in their last bits."""
    return all(row.get(f"{name}_std") == 0 and math.isclose(row[name], rows[0][name]) for row in rows)
