"""What watches an evaluation, step by step: a transcript, and a check of the Q-values against the returns."""

import textwrap
from typing import NamedTuple, Protocol, cast

import numpy as np

from dopamine_lm.envs.actions import Action, Reply
from dopamine_lm.envs.observations import Observation
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.utils.tally import Tally

_LARGEST_UNSEEN_SHARE = 0.05
_TOP_ACTIONS = 5
_LARGEST_SHOWN_ARRAY = 16


class Decision(NamedTuple):
    """An action, and the A that it was chosen among."""

    action: Action
    q_values: np.ndarray  # [A]
    scores: np.ndarray  # [A], the Q-values less the policy's penalties
    allowed: np.ndarray  # [A] bool


class Watcher(Protocol):
    """Sees every step of one episode."""

    def add(self, before: TimeStep, decision: Decision, after: TimeStep) -> None:
        """Takes in a step, the decision that answered it, and the step that followed."""


class Measure(Protocol):
    """Sees every step of all the episodes, and makes metrics of them."""

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        """Takes in a lane's decision, and the step that followed."""

    def metrics(self) -> dict[str, float | None]:
        """Returns what it has measured. None is for a figure that no step contributed to."""


class ValueCheck:
    """Compares the Q-value of each action with the discounted return that followed it.

    Where an episode is cut, a step counts only if the discount has fallen to 5% by the cut.
    """

    def __init__(self, gamma: float, clip_rewards: bool) -> None:
        self._gamma = gamma
        self._clip_rewards = clip_rewards
        self._open: dict[int, list[tuple[float, float]]] = {}  # by lane, each step's Q-value and reward
        self._tally = Tally()

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        """Takes in a lane's decision, and the step that followed."""
        reward = after.clipped_reward if self._clip_rewards else after.reward
        self._open.setdefault(lane, []).append((self._predicted(decision), reward))
        if after.terminal or after.last:
            self._compare(self._open.pop(lane), unseen_share=0.0 if after.terminal else 1.0)

    def metrics(self) -> dict[str, float | None]:
        """Returns the means of the predicted values, and of the returns that followed."""
        return {"predicted_value": None, "discounted_return": None, **self._tally.pop_means()}

    def _predicted(self, decision: Decision) -> float:
        return decision.q_values.item(cast(int, decision.action))

    def _compare(self, steps: list[tuple[float, float]], unseen_share: float) -> None:
        followed = 0.0
        for predicted, reward in reversed(steps):
            followed = reward + self._gamma * followed
            unseen_share *= self._gamma
            if unseen_share <= _LARGEST_UNSEEN_SHARE:
                self._tally.add("predicted_value", predicted)
                self._tally.add("discounted_return", followed)


class Transcript:
    """An episode in plain text, with what was written at each step, or the best actions and their Q-values.

    It keeps up to `max_steps` steps, and up to `max_characters` of each text.
    """

    def __init__(self, spec: EnvSpec, max_steps: int | None = None, max_characters: int | None = None) -> None:
        self._spec = spec
        self._max_steps = max_steps
        self._max_characters = max_characters
        self._lines: list[str] = []
        self._steps = 0
        self._score = 0.0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def add(self, before: TimeStep, decision: Decision, after: TimeStep) -> None:
        """Adds the lines of one step."""
        self._steps += 1
        self._score += after.reward
        if self._max_steps is None or self._steps <= self._max_steps:
            self._lines += [f"Step {self._steps}", *self._observation(before), *self._actions(before, decision)]
            self._lines += [f"  reward {after.reward:g}", ""]
        if after.last:
            ending = "Ended" if after.terminal else "Cut"
            self._lines.append(f"{ending} after step {self._steps}, with return {self._score:g}")
            self._lines += self._observation(after)

    def _observation(self, step: TimeStep) -> list[str]:
        wrapped = []
        for line in self._shortened(_as_text(step.observation).strip()).splitlines():
            wrapped += textwrap.wrap(_printable(line.expandtabs()), 110) or [""]
        return [f"  | {line}" for line in wrapped]

    def _actions(self, step: TimeStep, decision: Decision) -> list[str]:
        taken = decision.action
        if not isinstance(taken, int):
            estimates = taken.estimates() if isinstance(taken, Reply) else {}
            reply = f"  > {_printable(self._shortened(str(taken)))}"
            return [reply, *(f"  {name} {number:.3g}" for name, number in estimates.items())]
        by_score = np.argsort(-decision.scores, kind="stable").tolist()
        ranked = [action for action in by_score if decision.allowed[action]]
        lines = []
        for action in dict.fromkeys([*ranked[:_TOP_ACTIONS], taken]):
            name = _printable(self._shortened(str(self._spec.actions.to_env(action, step))))
            line = f"  {'>' if action == taken else ' '} Q {decision.q_values[action]:8.3f}  {name}"
            if penalty := decision.q_values[action] - decision.scores[action]:
                line += f"  (less {penalty:.3g} for repeats)"
            if action == taken and decision.scores[action] < decision.scores[ranked[0]]:
                line += "  (at random)"
            lines.append(line)
        return lines

    def _shortened(self, text: str) -> str:
        limit = self._max_characters
        return text if limit is None or len(text) <= limit else f"{text[:limit]} [...]"


def _as_text(observation: Observation) -> str:
    if isinstance(observation, list):  # of chat messages, or of tools
        return "\n".join(map(_as_text, observation))
    if isinstance(observation, dict):
        return "\n".join(f"{name}: {text}" for name, entry in observation.items() if (text := _as_text(entry)))
    if not isinstance(observation, np.ndarray):
        return str(observation)
    return np.array2string(observation, precision=3) if observation.size <= _LARGEST_SHOWN_ARRAY else ""


def _printable(text: str) -> str:
    """Spells out control characters, so that a game cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
