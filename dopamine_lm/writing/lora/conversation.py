"""An episode's memory where the agent writes, and how its turns reach replay."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count
from dopamine_lm.core.memory import Memories, Memory, Recorder
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.lm.chats import Conversation, Message, Prompt, Sampling, as_text, is_system, read_observation
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Stack
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.lora.store import Turn, TurnStore


@configurable()
@dataclasses.dataclass
class Dialogue:
    """How much of a conversation the model reads.

    Args:
        max_turns: how many of its own earlier turns it reads, after the first message. With 0, it reads the newest
            observation alone. None is as many as fit.
    """

    max_turns: Count | None = None


class DialogueMemory(Memory):
    """A turn is a reply and the messages that followed it. The opening messages are kept when old turns are dropped."""

    stack = ()  # replay gets a state only once it has its reply
    allowed = np.zeros(0, bool)  # no action is listed

    def __init__(self, model: LanguageModel, max_turns: int | None) -> None:
        self._model = model
        self._max_turns = max_turns
        self._reply: Message = {}
        self.chat = Conversation()
        self.sampling = Sampling()  # of the next reply
        self.tokens = np.zeros(0, np.int32)  # up to where that begins

    @property
    def prompt(self) -> Prompt:
        return self._model.tokenizer.as_prompt(self.chat)

    def see(self, step: TimeStep) -> None:
        """A string is a user's message, and a list holds messages. Anything else replaces the whole conversation.

        It only rebinds attributes, so a shallow copy can look ahead.
        """
        seen = step.observation
        if self.chat.messages and isinstance(seen, str | list):
            messages = read_observation(seen).messages if seen != [] else []
            chat = self.chat.followed_by([self._reply, *messages])
        else:
            chat = read_observation(seen)
            messages = chat.messages
        self.chat = chat if self._max_turns is None else _with_latest_turns(chat, self._max_turns)
        wanted = step.info.get("sampling")  # by a server's client
        self.sampling = wanted if isinstance(wanted, Sampling) else Sampling()
        self._tokenize()
        if self._model.tokenizer.has_unknown_words(self.tokens):  # the model itself may have written that token
            text = as_text(list(messages))
            self._model.warn_of_unknown_words("observation", text, self._model.tokenizer.plain_tokens(text))

    def took(self, action: Action) -> None:
        self._reply = action.as_read() if isinstance(action, Completion) else self.message_of(str(action))

    def message_of(self, text: str) -> Message:
        """Reads a reply that someone else wrote, as the model's own would be read."""
        reply = Completion(self.tokens, text=text)
        reply.read_message(self._model.tokenizer.template, self.chat)
        return reply.message

    def state(self) -> State:
        return dataclasses.asdict(self.chat)

    def restore(self, stack: Stack, mask: np.ndarray, state: object) -> None:
        self.chat = Conversation(**cast(State, state))
        self._tokenize()

    def _tokenize(self) -> None:
        model = self._model
        limit = model.max_prompt_tokens
        while len(tokens := model.tokenizer.whole(self.prompt)) > limit and (turns := len(_starts(self.chat))) > 1:
            # Half go at once, so that the beginning stays the same for a while, and its cache is reused.
            self.chat = _with_latest_turns(self.chat, turns - turns // 2)
            model.warn_once(f"A conversation over {limit} tokens loses its oldest turns. {model.limit.reason}")
        if len(tokens) > limit:
            model.warn_once(
                f"The first message and the newest turn exceed {limit} tokens, so the model misses their middle. "
                f"{model.limit.reason}"
            )
            tokens = model.truncation.without_middle(model.tokenizer, self.prompt, tokens, limit)
        self.tokens = tokens


def _starts(chat: Conversation) -> list[int]:
    """Returns the places of the messages that begin a turn."""
    whole = chat.messages[:-1] if chat.is_prefilled else chat.messages
    return [index for index, message in enumerate(whole) if index and message["role"] == "assistant"]


def _with_latest_turns(chat: Conversation, count: int) -> Conversation:
    """With a `count` of 0, the system message and the newest observation stay."""
    starts = _starts(chat)
    messages = list(chat.messages)
    if len(starts) <= count:
        return chat
    if count:
        return chat.with_messages(messages[: starts[0]] + messages[starts[-count] :])
    newest = messages[starts[-1] + 1 :]
    keeps_system = _opens_with_system(messages) and not _opens_with_system(newest)
    return chat.with_messages(messages[:1] + newest if keeps_system else newest)


def _opens_with_system(messages: list[Message]) -> bool:
    return bool(messages) and is_system(messages[0])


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

    def add_replies(self, replies: Sequence[Completion], reward: float) -> None:
        """Records a conversation that only its end pays for."""
        for reply in replies[:-1]:
            self._store(0, Turn.of(reply.prompt, reply.tokens, reply.reading), last=False)
            self._waiting[0] = (0.0, False)
        self.add(0, replies[-1], TimeStep("", reward=reward, terminal=True, last=True))

    def cut(self, lane: int) -> None:
        """Only the value before the next turn's first token is read, so any token will do for that turn."""
        if lane in self._waiting:
            self._store(lane, Turn.of(cast(DialogueMemory, self.memories[lane]).tokens, [0]), last=True)

    def renew(self, lane: int, oldest: int) -> None:
        if lane in self._waiting:  # an episode has no rows before its first reward
            super().renew(lane, oldest)

    def state(self) -> State:
        waiting = [self._waiting.get(lane) for lane in range(len(self.memories))]
        return super().state() | {"waiting": waiting, "episodes": self._episodes}

    def restore(self, state: State) -> None:
        self._episodes = state["episodes"]
        for lane, (messages, waiting) in enumerate(zip(state["memories"], state["waiting"], strict=True)):
            self.memories.clear(lane).restore((), DialogueMemory.allowed, messages)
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
