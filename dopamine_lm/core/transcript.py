"""An episode in plain text, with what was written at each step, or the best actions and their Q-values."""

import textwrap

import numpy as np

from dopamine_lm.acting.players import Decision
from dopamine_lm.envs.observations import Observation
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep

_TOP_ACTIONS = 5
_LARGEST_SHOWN_ARRAY = 16


class Transcript:
    """Keeps up to `max_steps` steps, and up to `max_characters` of each text."""

    def __init__(self, spec: EnvSpec, max_steps: int | None = None, max_characters: int | None = None) -> None:
        self._spec, self._max_steps, self._max_characters = spec, max_steps, max_characters
        self._lines: list[str] = []
        self._steps, self._score = 0, 0.0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def add(self, before: TimeStep, decision: Decision, after: TimeStep) -> None:
        self._steps += 1
        self._score += after.reward
        if self._max_steps is None or self._steps <= self._max_steps:
            self._lines += [f"Step {self._steps}", *self._observation(before), *self._actions(before, decision)]
            self._lines += [f"  reward {after.reward:g}", ""]
        if after.last:
            ending = "Ended" if after.terminal else "Cut"
            self._lines += [
                f"{ending} after step {self._steps}, with return {self._score:g}",
                *self._observation(after),
            ]

    def _observation(self, step: TimeStep) -> list[str]:
        lines = self._shortened(_as_text(step.observation).strip()).splitlines()
        return [f"  | {part}" for line in lines for part in textwrap.wrap(_printable(line.expandtabs()), 110) or [""]]

    def _actions(self, step: TimeStep, decision: Decision) -> list[str]:
        if self._spec.writes_actions:
            return [f"  > {_printable(self._shortened(str(decision.action)))}"]
        ranked = [action for action in np.argsort(-decision.scores, kind="stable").tolist() if decision.allowed[action]]
        lines = []
        for action in dict.fromkeys([*ranked[:_TOP_ACTIONS], decision.action]):
            is_taken, penalty = action == decision.action, decision.q_values[action] - decision.scores[action]
            name = _printable(self._shortened(str(step.env_action(self._spec, action))))
            notes = f"  (less {penalty:.3g} for repeats)" if penalty else ""
            notes += "  (at random)" if is_taken and decision.scores[action] < decision.scores[ranked[0]] else ""
            lines.append(f"  {'>' if is_taken else ' '} Q {decision.q_values[action]:8.3f}  {name}{notes}")
        return lines

    def _shortened(self, text: str) -> str:
        limit = self._max_characters
        return text if limit is None or len(text) <= limit else f"{text[:limit]} [...]"


def _as_text(observation: Observation) -> str:
    if isinstance(observation, dict):
        return "\n".join(f"{name}: {text}" for name, entry in observation.items() if (text := _as_text(entry)))
    if isinstance(observation, str):
        return observation
    return np.array2string(observation, precision=3) if observation.size <= _LARGEST_SHOWN_ARRAY else ""


def _printable(text: str) -> str:
    """Spells out control characters, so that a game cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
