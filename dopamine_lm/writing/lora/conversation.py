"""An episode's memory where the agent writes, and how its turns reach replay."""

import dataclasses
import itertools
from typing import Any, cast

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count
from dopamine_lm.core.memory import Memories, Memory, Recorder
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.lm.chats import Message, Prompt, as_text
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.tokenizer import as_prompt
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Stack
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.lora.store import Turn, TurnStore

UNCUT = 2**30


@configurable()
@dataclasses.dataclass
class Dialogue:
    """How much of a conversation the model reads.

    Args:
        max_turns: how many of its own earlier turns it reads, after the first message. With 0, it reads the newest
            observation alone. None is as many as fit.
    """

    max_turns: Count | None = None


class Conversation(Memory):
    """A turn is a reply and the messages that followed it. The opening messages are kept when old turns are dropped."""

    stack = ()  # replay gets a state only once it has its reply
    allowed = np.zeros(0, bool)  # no action is listed

    def __init__(self, model: LanguageModel, max_turns: int | None) -> None:
        self._model = model
        self._max_turns = max_turns
        self._opening: list[Message] = []
        self._turns: list[list[Message]] = []
        self._reply: Message = {}
        self.tokens = np.zeros(0, np.int32)  # up to where the next reply begins

    @property
    def prompt(self) -> Prompt:
        return as_prompt(self._model.tokenizer, [*self._opening, *itertools.chain(*self._turns)])

    def see(self, step: TimeStep) -> None:
        """The observation is a user's message, or from a chat log a list of messages.

        It only rebinds attributes, so a shallow copy can look ahead.
        """
        seen: Any = step.observation
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        if self._opening and self._max_turns != 0:
            self._turns = [*self._turns, [self._reply, *messages]][-(self._max_turns or UNCUT) :]
        else:
            self._opening = messages
        self._tokenize()
        if self._model.tokenizer.has_unknown_words(self.tokens):  # the model itself may have written that token
            text = as_text(messages)
            self._model.warn_of_unknown_words("observation", text, self._model.tokenizer.plain_tokens(text))

    def took(self, action: Action) -> None:
        self._reply = {"role": "assistant", "content": str(action)}

    def state(self) -> list[list[Message]]:
        return [self._opening, *self._turns]

    def restore(self, stack: Stack, mask: np.ndarray, state: object) -> None:
        self._opening, *self._turns = cast(list[list[Message]], state)
        self._tokenize()

    def _tokenize(self) -> None:
        model = self._model
        limit = model.max_prompt_tokens
        while len(tokens := model.tokenizer.whole(self.prompt)) > limit and len(self._turns) > 1:
            # Half go at once, so that the beginning stays the same for a while, and its cache is reused.
            self._turns = self._turns[len(self._turns) // 2 :]
            model.warn_once(f"A conversation over {limit} tokens loses its oldest turns. {model.limit.reason}")
        if len(tokens) > limit:
            model.warn_once(
                f"The first message and the newest turn exceed {limit} tokens, so the model misses their middle. "
                f"{model.limit.reason}"
            )
        self.tokens = model.truncation.without_middle(model.tokenizer, self.prompt, tokens, limit)


class TurnRecorder(Recorder):
    """A state is a prompt with its reply. So a step reaches replay once the next reply is written, or its episode ends.

    An episode that ends at once needs no `begin`, because its reply has its prompt. A step that the chat template
    refuses changes nothing, so the episode can still be cut, saved and restored.
    """

    def __init__(self, replay: Replay, memories: Memories, clip_rewards: bool) -> None:
        super().__init__(replay, memories, clip_rewards)
        self._waiting: dict[int, tuple[float, bool]] = {}  # by lane: the newest reward, and whether it was terminal
        self._episodes = 0

    def begin(self, lane: int, first: TimeStep) -> None:
        self.memories.begin(lane, first)
        self._waiting.pop(lane, None)

    def add(self, lane: int, action: Action, step: TimeStep) -> None:
        assert isinstance(action, Completion)
        is_over = step.last and step.terminal
        if not is_over:
            self.memories[lane].took(action)
            self.memories[lane] = self.memories.after(lane, step)
        self._store(lane, Turn.of(action.prompt, action.tokens, action.reading), last=False)
        self._waiting[lane] = (self._reward(lane, step), step.terminal)
        if is_over:
            self._store(lane, TurnStore.blank, last=True)
        elif step.last:
            self.cut(lane)

    def cut(self, lane: int) -> None:
        """Only the value before the next turn's first token is read, so any token will do for that turn."""
        if lane in self._waiting:
            self._store(lane, Turn.of(cast(Conversation, self.memories[lane]).tokens, [0]), last=True)

    def renew(self, lane: int, oldest: int) -> None:
        if lane in self._waiting:  # an episode has no rows before its first reward
            super().renew(lane, oldest)

    def state(self) -> State:
        waiting = [self._waiting.get(lane) for lane in range(len(self.memories))]
        return super().state() | {"waiting": waiting, "episodes": self._episodes}

    def restore(self, state: State) -> None:
        self._episodes = state["episodes"]
        for lane, (messages, waiting) in enumerate(zip(state["memories"], state["waiting"], strict=True)):
            self.memories.clear(lane).restore((), Conversation.allowed, messages)
            if waiting is not None:
                self._waiting[lane] = tuple(waiting)

    def _store(self, lane: int, turn: Turn, last: bool) -> None:
        if lane in self._waiting:
            reward, terminal = self._waiting.pop(lane)
            before = self.replay.newest(lane)
            turn = dataclasses.replace(turn, fold=before.fold, earned=before.earned + reward)
            self.replay.add(lane, 0, reward, turn, None, terminal, last)
            return
        # Not in turn, because logs may come in pairs of a good episode and a bad one.
        turn = dataclasses.replace(turn, fold=derive_seed("fold", self._episodes) % 2)
        self._episodes += 1
        # Replay opens its lanes in order, and a server's clients send their first rewards in any order.
        for skipped in range(self.replay.num_lanes, lane):
            self.replay.begin_episode(skipped, TurnStore.blank, None)
        self.replay.begin_episode(lane, turn, None)
