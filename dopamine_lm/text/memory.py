"""The memory of a text game's episode: its task, its recent steps, and how often each action has been tried."""

import dataclasses
import hashlib
import json
import re
import zlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import NonNegative, PositiveCount
from dopamine_lm.core.memory import Memories, Memory, Recorder
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Stack
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.text.cache import TextCache
from dopamine_lm.text.states import TextState

# Maps the task, the recent steps (oldest first) and the offered actions to the text that is encoded for each action.
ActionTexts = Callable[[str, list[str], tuple[str, ...]], tuple[str, ...]]

_NOVELTY_COUNTERS = 2**16  # texts are hashed to these, so that memory stays flat


@configurable()
class TextMemory:
    """The settings of a text game's memory. The task is the episode's first observation.

    Args:
        length: how many observations the network reads, each with the action that led to it.
        repeat_penalty: taken off an action's value, in choosing only, for each time that the episode has taken it
            at the same observation and offer. A policy that does not loop never pays it. 'auto' is 0.1 reward units.
    """

    def __init__(self, length: PositiveCount = 4, repeat_penalty: NonNegative | Auto = "auto") -> None:
        self.length = length
        self.repeat_penalty = repeat_penalty


@dataclasses.dataclass
class Record:
    """The texts and counts that a TextHistory keeps. A checkpoint stores these fields by name."""

    task: str = ""
    task_pieces: list[str] = dataclasses.field(default_factory=list)
    observations: list[str] = dataclasses.field(default_factory=list)  # newest first
    actions: list[str] = dataclasses.field(default_factory=list)
    offered: list[str] = dataclasses.field(default_factory=list)
    sight: str = ""  # a digest of the newest observation and its offer
    uses: dict[str, int] = dataclasses.field(default_factory=dict)
    uses_by_sight: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)


class TextHistory(Memory):
    """One episode's memory. It names `Discrete` actions by their numbers."""

    def __init__(self, texts: TextCache, length: int, num_actions: int, action_texts: ActionTexts | None) -> None:
        self.record = Record()
        self.stack: Stack = ()
        self.allowed = np.zeros(0, bool)
        self._texts = texts
        self._length = length
        self._action_texts = action_texts
        self._numbers = tuple(map(str, range(num_actions)))

    def see(self, step: TimeStep) -> None:
        observation = str(step.observation)
        offered = step.valid_actions or self._numbers
        seen = ascii((observation, offered)).encode()
        record = dataclasses.replace(
            self.record,
            observations=[observation, *self.record.observations][: self._length],
            offered=list(offered),
            sight=hashlib.blake2b(seen, digest_size=8).hexdigest(),
        )
        self.record = record
        if not record.task_pieces:
            record.task = observation
            record.task_pieces = self._whole_pieces(observation)
            record.observations = record.task_pieces[-1:]  # the whole task would be encoded again, and might be cut
        here = record.uses_by_sight.get(record.sight, {})
        tried = [
            (place, record.uses[name], here.get(name, 0)) for place, name in enumerate(offered) if name in record.uses
        ]
        state = TextState(
            task=self._texts.group(tuple(record.task_pieces)),
            observations=self._padded(record.observations),
            past_actions=self._padded(record.actions),
            offer=self._texts.group(self._offer_texts(offered)),
            tried=np.array(tried, np.int32).reshape(-1, 3),
        )
        self.stack = (state,)
        self.allowed = np.ones(len(offered), bool) if step.action_mask is None else step.action_mask

    def took(self, action: Action) -> None:
        record = self.record
        name = record.offered[cast(int, action)]
        record.actions = [name, *record.actions][: self._length]
        record.uses[name] = record.uses.get(name, 0) + 1
        here = record.uses_by_sight.setdefault(record.sight, {})
        here[name] = here.get(name, 0) + 1

    def first_use(self) -> str | None:
        """Returns the last action, if the episode had not taken it before."""
        name = self.record.actions[0]
        return name if self.record.uses[name] == 1 else None

    def state(self) -> str:
        # As text, because a game's own words are keys here, and one could be the checkpoint format's "$array".
        return json.dumps(dataclasses.asdict(self.record))

    def restore(self, stack: Stack, mask: np.ndarray, state: object) -> None:
        self.record = Record(**json.loads(str(state)))
        self.stack = stack
        self.allowed = mask if self._numbers else np.ones(len(self.record.offered), bool)

    def _padded(self, texts: list[str]) -> tuple[Any, ...]:
        encoded = [self._texts[text] for text in texts]
        blanks = [self._texts.blank] * (self._length - len(texts))
        return tuple(encoded + blanks)

    def _offer_texts(self, offered: tuple[str, ...]) -> tuple[str, ...]:
        if not self._action_texts:
            return offered
        return self._action_texts(self.record.task, self._recent_steps(), offered)

    def _recent_steps(self) -> list[str]:
        # The first observation has no action before it, and is there as the task.
        pairs = zip(self.record.observations, self.record.actions, strict=False)
        newest_first = [text for pair in pairs for text in pair]
        return newest_first[::-1]

    def _whole_pieces(self, task: str) -> list[str]:
        """Splits the task into paragraphs, and halves any that is too long for the encoder."""
        paragraphs = re.split(r"\n\s*\n", task.strip())
        waiting = [paragraph.strip() for paragraph in reversed(paragraphs)]
        pieces = []
        while waiting:
            piece = waiting.pop()
            if len(piece) > 1 and self._texts[piece].truncated:
                middle = len(piece) // 2
                space = piece.rfind(" ", middle // 2, middle)
                cut = space if space > 0 else middle
                waiting += [piece[cut:], piece[:cut]]
            else:
                pieces.append(piece)
        return pieces


class NoveltyRecorder(Recorder):
    """Adds a bonus to the reward of an action that few episodes have tried. An episode earns each once."""

    def __init__(self, replay: Replay, memories: Memories, clip_rewards: bool, scale: float) -> None:
        super().__init__(replay, memories, clip_rewards)
        self._scale = scale
        self._episodes = np.zeros(_NOVELTY_COUNTERS, np.int32)  # for each action, how many episodes took it

    def state(self) -> State:
        return super().state() | {"novelty": self._episodes}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._episodes[:] = state["novelty"]

    def _reward(self, lane: int, step: TimeStep) -> float:
        reward = super()._reward(lane, step)
        action = cast(TextHistory, self.memories[lane]).first_use()
        if action is None:
            return reward
        counter = zlib.crc32(action.encode(errors="surrogatepass")) % _NOVELTY_COUNTERS
        self._episodes[counter] += 1
        return reward + self._scale / self._episodes.item(counter)
