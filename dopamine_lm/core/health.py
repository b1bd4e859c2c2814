"""Notices that a run is going wrong, and says in one sentence what it saw and what to try.

Each check reads the iterations' metrics. It measures a difference against the spread of the run's own returns or
rewards, so their units do not matter.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.core.agent import Agent
from dopamine_lm.offline.losses import CloningLoss
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.training.plan import Plan
from dopamine_lm.training.trainer import AgentTraining, Training
from dopamine_lm.writing.lora.losses import SupervisedLoss

_FEWEST_UPDATES = 50  # before those, a run shows little but its random weights
_FEWEST_EPISODES = 8  # for a mean and a spread
_FEWEST_EQUAL = 64  # episodes, before it is no accident that their returns are equal
_STANDARD_ERRORS = 4.0  # a larger difference is not chance
_DIVERGED_WIDTHS = 3.0  # how far outside the possible values the mean Q-value must lie, in widths of their range
_NEARLY_ALL = 0.9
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
        if row.get(f"{phase}_return_std") is None:
            return None
        return cls(row[f"{phase}_episodes"], row[f"{phase}_return"], row[f"{phase}_return_std"])

    def joined(self, other: "Returns") -> "Returns":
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
        if min(self.episodes, other.episodes) < _FEWEST_EPISODES or math.isclose(self.mean, other.mean, rel_tol=1e-12):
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
    writes_text: bool = False
    on_prompts: bool = False  # an episode is one completion
    on_data: bool = False
    values: Sequence[float] | None = None  # the lowest and highest Q-value that the rewards so far allow
    logged: Returns | None = None  # of the data set

    @property
    def has_had_time(self) -> bool:
        return self.has_ended or self.rows[-1]["steps"] >= min(_PATIENT_SHARE * self.planned_steps, _PATIENT_STEPS)


class Health:
    """Runs the checks after each iteration, and remembers which have spoken."""

    def __init__(self, plan: Plan, training: Training) -> None:
        self._plan = plan
        self._training = training
        self._values: list[float] | None = None
        self._said: list[str] = []  # the names of checks
        self._logged = None
        if isinstance(training, AgentTraining) and (returns := training.logged_returns):
            self._logged = Returns(len(returns), statistics.fmean(returns), float(np.std(returns)))

    def after_iteration(self, rows: Sequence[Metrics]) -> list[str]:
        """Returns the sentences that have not been said before."""
        if isinstance(self._training, AgentTraining) and (values := _possible_values(self._training.agent)):
            ends = [*values, *(self._values or ())]  # replay forgets rewards that the network remembers
            self._values = [min(ends), max(ends)]
        found = diagnose(self._evidence(rows, has_ended=len(rows) == self._plan.num_iterations))
        new = [name for name in found if name not in self._said]
        self._said += new
        return [found[name] for name in new]

    def at_the_end(self, rows: Sequence[Metrics]) -> list[str]:
        """Returns what is still wrong. A run may have recovered from what it said earlier."""
        return list(diagnose(self._evidence(rows, has_ended=len(rows) >= self._plan.num_iterations)).values())

    def state(self) -> dict[str, Any]:
        return {"values": self._values, "said": self._said}

    def restore(self, state: dict[str, Any]) -> None:
        self._values = state["values"]
        self._said = state["said"]

    def _evidence(self, rows: Sequence[Metrics], has_ended: bool) -> Evidence:
        return Evidence(
            rows,
            planned_steps=self._plan.num_iterations * self._plan.training_steps,
            has_ended=has_ended,
            writes_text=self._training.writes_text,
            on_prompts=self._training.spec is None,
            on_data=self._plan.dataset is not None,
            values=self._values,
            logged=self._logged,
        )


def diagnose(run: Evidence) -> dict[str, str]:
    """Returns a sentence for each check that finds something wrong, by the name under which a checkpoint notes it."""
    if not run.rows or run.rows[-1].get("updates", 0) < _FEWEST_UPDATES:
        return {}
    found = {
        "diverged": _diverged(run),
        "fallen": _below_untuned(run) or _below_logs(run) or _below_start(run),
        "equal": _equal_in_data(run) if run.on_data else _equal_in_play(run),
        "cut": _cut(run),
    }
    return {name: sentence for name, sentence in found.items() if sentence}


def _diverged(run: Evidence) -> str | None:
    mean_q = run.rows[-1].get("mean_q")
    if mean_q is None or run.values is None:
        return None
    low, high = run.values
    margin = _DIVERGED_WIDTHS * (high - low)
    # Values start near 0, and may still be on their way from there.
    if not margin or min(low, 0) - margin <= mean_q <= max(high, 0) + margin:
        return None
    remedy = "offline/cloning.gin, which never bootstraps" if run.on_data else "a longer DQNAgent.update_horizon"
    return (
        f"The Q-values have diverged, to a mean of {mean_q:.3g} where the rewards allow only {low:.3g} to {high:.3g}: "
        f"try a lower learning rate, a lower DQNAgent.gamma, or {remedy}."
    )


def _below_untuned(run: Evidence) -> str | None:
    """A language model begins with a good policy and has no reason to dip, so one evaluation is enough."""
    last = run.rows[-1]
    untuned = Returns.of(last, "untuned")
    now = Returns.of(last, "eval")
    if not (untuned and now and now.is_below(untuned)):
        return None
    kl = f", at a KL of {last['eval_kl']:.3g}" if last.get("eval_kl") else ""
    return (
        f"The evaluation's return has fallen to {now.mean:.5g} from the untuned model's {untuned.mean:.5g}{kl}: "
        "read samples.jsonl, and try a lower learning rate, or a higher Lora.kl_weight or lower Decoding.beta."
    )


def _below_logs(run: Evidence) -> str | None:
    """Not for a language model, which may gain much from texts that it cannot match."""
    if run.logged is None or run.writes_text:
        return None
    if not run.has_ended and 2 * run.rows[-1]["steps"] < run.planned_steps:  # it dips while values spread backwards
        return None
    curve = _curve(run.rows, "eval")
    if not _stays_far_below(curve, run.logged, run.has_ended):
        return None
    return (
        f"The policy's return, {curve[-1].mean:.5g}, is far below its data set's {run.logged.mean:.5g}: "
        "check that the environment is the one that was logged, and try offline/cloning.gin or a higher cql_weight."
    )


def _below_start(run: Evidence) -> str | None:
    """It reads training's returns, because a greedy policy's dip much deeper, and may begin below random play."""
    curve = _curve(_without_early_endings(run.rows), "train")
    if not (curve and _stays_far_below(curve[1:], curve[0], run.has_ended)):
        return None
    return (
        f"The training return has fallen to {curve[-1].mean:.5g}, far below the {curve[0].mean:.5g} that it began "
        "with: try a lower learning rate, and check that the reward pays for what you want."
    )


def _equal_in_play(run: Evidence) -> str | None:
    rows = [row for row in run.rows if row["train_episodes"]]
    episodes = sum(row["train_episodes"] for row in rows)
    if episodes < _FEWEST_EQUAL or not _is_constant(rows, "train_return"):
        return None
    value = rows[0]["train_return"]
    if run.on_prompts:
        return (
            f"All {episodes:,} completions have had the same reward, {value:.5g}, so there is nothing to learn from: "
            "read samples.jsonl, and try partial credit, easier prompts or a higher Decoding.max_new_tokens."
        )
    # The discount tells a quick win from a slow one, so equal returns may still teach something.
    if not run.has_had_time or (value and not _is_constant(rows, "train_length")):
        return None
    exploration = "Decoding.temperature" if run.writes_text else "DQNAgent.epsilon_train"
    return (
        f"All {episodes:,} training episodes have had the same return, {value:.5g}, so there is nothing to learn "
        f"from: check the reward, and try one for partial progress, or more exploration ({exploration})."
    )


def _equal_in_data(run: Evidence) -> str | None:
    if run.values is None or run.values[0] != run.values[1]:
        return None
    return (
        f"Every reward in the data set is {run.values[0]:.5g}, so no action looks better than another: "
        "check the rewards, or imitate the data with CloningLoss or SupervisedLoss."
    )


def _cut(run: Evidence) -> str | None:
    """A base model never ends its text, and a short answer may come before the cut. So a cut alone is no fault."""
    last = run.rows[-1]
    phase = "train" if last.get("eval_cut_share") is None else "eval"
    share = last.get(f"{phase}_cut_share")
    if share is None or share < _NEARLY_ALL or last[f"{phase}_episodes"] < _FEWEST_EPISODES:
        return None
    seen = f"{share:.0%} of the {'completions' if run.on_prompts else 'replies'} are cut at Decoding.max_new_tokens"
    at_first = last.get("untuned_cut_share") if phase == "eval" else run.rows[0].get("train_cut_share")
    if at_first is not None and at_first <= 0.5:
        return (
            f"{seen}, where {at_first:.0%} were at first: raise that limit, or give less reward to a text that is cut."
        )
    untuned = Returns.of(last, "untuned")
    latest = [returns for each in ("train", "eval") if (returns := Returns.of(last, each))]
    if not (untuned and latest and run.has_had_time):
        return None
    if _below_untuned(run) or _equal_in_play(run):  # those say better why the return has not risen
        return None
    if any(returns.mean - untuned.mean > returns.standard_error(untuned) for returns in latest):
        return None
    return (
        f"{seen}, and the return has not risen above the untuned model's {untuned.mean:.5g}: "
        "raise that limit if the reward needs a finished text, or set Decoding.stop_strings."
    )


def _curve(rows: Sequence[Metrics], phase: str) -> list[Returns]:
    """Returns a point for each iteration. One with too few episodes is joined to those that follow."""
    curve = []
    point = None
    for row in rows:
        if returns := Returns.of(row, phase):
            point = point.joined(returns) if point else returns
            if point.episodes >= _FEWEST_EPISODES:
                curve.append(point)
                point = None
    return curve


def _without_early_endings(rows: Sequence[Metrics]) -> Sequence[Metrics]:
    """Skips the iterations in which most steps belong to open episodes. Only the shortest have ended by then."""
    ended_steps = 0.0
    for index, row in enumerate(rows):
        ended_steps += row["train_episodes"] * (row["train_length"] or 0)
        if 2 * ended_steps >= row["steps"]:
            return rows[index:]
    return []


def _stays_far_below(curve: Sequence[Returns], reference: Returns, has_ended: bool) -> bool:
    """A curve may dip and recover. So until the run ends, this takes two points that show no real recovery."""
    if not (curve and curve[-1].is_far_below(reference)):
        return False
    if has_ended:
        return True
    if len(curve) < 2 or not curve[-2].is_far_below(reference):
        return False
    return reference.mean - curve[-1].mean > 0.75 * (reference.mean - curve[-2].mean)


def _is_constant(rows: Sequence[Metrics], name: str) -> bool:
    """Whether all the episodes had one value. Means of equal numbers can differ in their last bits."""
    return all(row.get(f"{name}_std") == 0 and math.isclose(row[name], rows[0][name]) for row in rows)


def _possible_values(agent: Agent) -> tuple[float, float] | None:
    """Returns the lowest and highest Q-value that replay's rewards allow, or None if the loss learns no values."""
    if not len(agent.replay) or isinstance(agent.learner.objective.loss, CloningLoss | SupervisedLoss):
        return None
    steps = agent.replay.steps(agent.replay.live_rows("steps"))
    rewards = steps.rewards.astype(float)
    values = rewards[steps.terminals]  # nothing follows these
    if agent.task.spec is not None or not values.size:  # a completion has no other reward
        gamma = agent.learner.gamma
        horizon = 1 / (1 - gamma) if gamma < 1 else len(rewards) / max(1, len(values))
        values = np.concatenate([[0.0], values, horizon * rewards[~steps.terminals]])
    return float(values.min()), float(values.max())
