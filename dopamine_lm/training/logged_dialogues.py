"""Puts logged episodes and chats in the replay of an agent that writes, as it would have read them itself."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.writing.logged_replies import LoggedReply, lost_ends_message
from dopamine_lm.writing.lora.conversation import Conversation
from dopamine_lm.writing.lora.generator import LoraPolicy
from dopamine_lm.writing.lora.policy import Reply


class DialogueFiller:
    steps_per_action = 1

    def __init__(self, writer: LoraPolicy) -> None:
        self._model = writer.model
        self._max_new_tokens = writer.decoding.max_new_tokens
        self._closing_tokens, self._long_replies = writer.endings.closing_tokens(), 0

    def fill(self, recorder: Any, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        self._long_replies = 0
        for episode in episodes:
            with located(episode.place):
                first, *later = _observations(episode)
                recorder.begin(0, TimeStep(first))
                for turn, (action, reward, seen) in enumerate(
                    zip(episode.actions, episode.rewards, later, strict=True)
                ):
                    last = turn == len(later) - 1
                    step = TimeStep(seen, reward=reward, terminal=last and episode.terminated, last=last)
                    recorder.add(0, self._reply(recorder.memories[0], action.strip()), step)
        if self._long_replies:
            warn(lost_ends_message(self._model, f"{self._long_replies} logged replies"))
        return np.ones(len(recorder.replay), bool)

    def _reply(self, memory: Conversation, text: str) -> Reply:
        prompt = memory.prompt
        if isinstance(prompt, str):  # in a plain transcript, a reply is one line
            prompt, text = "", text.replace("\n", " ")
        reply = LoggedReply.of(self._model, prompt, text, self._closing_tokens)
        tokens, is_cut = reply.within(self._model.room_for_completion(len(memory.tokens)), self._max_new_tokens)
        self._long_replies += is_cut
        return Reply.of(text, tokens)


def _observations(episode: LoggedEpisode) -> list[Any]:
    first, *later = episode.observations
    if episode.is_completion and not isinstance(first, str):  # each later one begins with the reply before it
        return [first, *(messages[1:] for messages in later)]
    for name, texts in (("observations", episode.observations), ("actions", episode.actions)):
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"the field {name} must hold strings, for a language model to read")
    return episode.observations
