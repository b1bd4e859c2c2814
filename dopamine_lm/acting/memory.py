"""What an agent keeps of an episode: its newest frames, or a text game's task, recent steps and tried actions."""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import NonNegative, PositiveCount
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.replay.text_states import TextState
from dopamine_lm.replay.texts import TextCache

# From the task, the recent steps (oldest first) and the offered actions, to the texts that stand for those actions.
Reading = Callable[[str, list[str], tuple[str, ...]], tuple[str, ...]]


class Memory(Protocol):
    def see(self, step: TimeStep) -> Any:
        """Returns the state to act on. It only rebinds attributes, so a shallow copy can look ahead."""

    def took(self, action: int) -> None: ...


class FrameStack:
    def __init__(self, empty: tuple[Any, ...], perceive: Callable[[Any], Any]) -> None:
        self._stack, self._perceive = empty, perceive

    def see(self, step: TimeStep) -> tuple[Any, ...]:
        self._stack = (*self._stack[1:], self._perceive(step.observation))
        return self._stack

    def took(self, action: int) -> None:
        """A stack holds no actions."""


@configurable()
class TextMemory:
    """The task, which is an episode's first observation; the last steps; and how often each action was tried.

    Args:
        length: how many observations the network reads, each with the action that led to it.
        repeat_penalty: taken off an action's value, in choosing only, for each time that the episode has taken it
            at the same observation and offer. A policy that does not loop never pays it.
    """

    def __init__(self, length: PositiveCount = 4, repeat_penalty: NonNegative = 0.1) -> None:
        self.length, self.repeat_penalty = length, repeat_penalty


@dataclasses.dataclass
class Notes:
    """An episode so far, as JSON."""

    task: str = ""
    task_pieces: list[str] = dataclasses.field(default_factory=list)
    observations: list[str] = dataclasses.field(default_factory=list)  # newest first
    actions: list[str] = dataclasses.field(default_factory=list)
    offered: list[str] = dataclasses.field(default_factory=list)
    sight: str = ""  # a digest of the newest observation and its offer
    uses: dict[str, int] = dataclasses.field(default_factory=dict)
    uses_by_sight: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)


class TextHistory:
    """One episode's TextMemory. `Discrete` actions go by their numbers."""

    def __init__(self, texts: TextCache, length: int, num_actions: int, reading: Reading | None) -> None:
        self.notes = Notes()
        self._texts, self._length, self._reading = texts, length, reading
        self._numbers = tuple(map(str, range(num_actions)))

    def see(self, step: TimeStep) -> TextState:
        observation, offered, texts = str(step.observation), step.valid_actions or self._numbers, self._texts
        notes = self.notes = dataclasses.replace(
            self.notes,
            observations=[observation, *self.notes.observations][: self._length],
            offered=list(offered),
            sight=hashlib.blake2b(ascii((observation, offered)).encode(), digest_size=8).hexdigest(),
        )
        if not notes.task_pieces:
            notes.task, notes.task_pieces = observation, self._whole_pieces(observation)
            notes.observations = notes.task_pieces[-1:]  # the whole would be encoded again, and might be cut
        here = notes.uses_by_sight.get(notes.sight, {})
        tried = [
            (place, notes.uses[name], here.get(name, 0)) for place, name in enumerate(offered) if name in notes.uses
        ]
        return TextState(
            texts.group(tuple(notes.task_pieces)),
            self._padded(notes.observations),
            self._padded(notes.actions),
            texts.group(self._reading(notes.task, self._recent_steps(), offered) if self._reading else offered),
            np.array(tried, np.int32).reshape(-1, 3),
        )

    def took(self, action: int) -> None:
        notes, name = self.notes, self.notes.offered[action]
        notes.actions = [name, *notes.actions][: self._length]
        for uses in (notes.uses, notes.uses_by_sight.setdefault(notes.sight, {})):
            uses[name] = uses.get(name, 0) + 1

    def _padded(self, texts: list[str]) -> tuple[Any, ...]:
        return (*(self._texts[text] for text in texts), *[self._texts.blank] * (self._length - len(texts)))

    def _recent_steps(self) -> list[str]:
        # The first observation has no action before it, and is there as the task.
        pairs = zip(self.notes.observations, self.notes.actions, strict=False)
        return [text for pair in pairs for text in pair][::-1]

    def _whole_pieces(self, task: str) -> list[str]:
        """Returns the paragraphs, halved until the encoder cuts none of them."""
        waiting, pieces = [paragraph.strip() for paragraph in re.split(r"\n\s*\n", task.strip())][::-1], []
        while waiting:
            piece = waiting.pop()
            if len(piece) > 1 and self._texts[piece].truncated:
                middle = len(piece) // 2
                middle = max(piece.rfind(" ", middle // 2, middle), 0) or middle
                waiting += [piece[middle:], piece[:middle]]
            else:
                pieces.append(piece)
        return pieces
