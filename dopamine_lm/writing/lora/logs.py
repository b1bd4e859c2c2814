"""Puts logged completions and chats in the replay of a run with Lora, a turn at a time."""

from collections.abc import Iterable

import numpy as np

from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.chats import Prompt
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.logged_replies import LoggedReply, lost_ends_message
from dopamine_lm.writing.lora.task import Turns


class TurnFiller:
    """Keeps a prompt and its completion whole, if the model holds them together."""

    steps_per_action = 2

    def __init__(self, turns: Turns, is_supervised: bool) -> None:
        self._turns, self._model, self._is_supervised = turns, turns.model, is_supervised
        self._closing_tokens = Endings(turns.model.tokenizer, turns.decoding.stop_strings).closing_tokens()

    def fill(self, recorder: Recorder, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        count = long_prompts = long_completions = 0
        for episode in episodes:
            with located(episode.place):
                self._require_readable(episode)
                for prompt, text, reward in zip(episode.prompts(), episode.actions, episode.rewards, strict=True):
                    turn, is_cut = self._turn(prompt, text)
                    recorder.add_episode(*self._turns.episode([turn], [reward]))
                    count, long_prompts = count + 1, long_prompts + turn.truncated
                    long_completions += is_cut
        if long_prompts:
            fate = f"lose their {self._model.truncation.lost_part}, to fit beside their completions"
            warn(f"{long_prompts} logged prompts {fate}. {self._model.limit.reason}")
        if long_completions:
            warn(lost_ends_message(self._model, f"{long_completions} logged completions"))
        return np.ones(count, bool)

    def _require_readable(self, episode: LoggedEpisode) -> None:
        if not episode.is_completion:
            raise UserError("this is an episode, not a completion or a chat. The configs in dialogue/ learn from those")
        if len(episode.actions) > 1 and not self._is_supervised:
            raise UserError(
                f"the reward could belong to any of {len(episode.actions)} replies. The configs in dialogue/ find out "
                "which. Or give the messages before the rewarded reply as the prompt, and that reply as the completion"
            )

    def _turn(self, prompt: Prompt, text: str) -> tuple[Completion, bool]:
        """Returns the turn, and whether its text had to be cut. Of the two, the prompt gives way first."""
        model = self._model
        reply = LoggedReply.of(model, prompt, text, self._closing_tokens)
        room = max(model.limit.tokens - len(reply.closed), min(model.max_prompt_tokens, model.limit.tokens // 4), 1)
        turn = Completion(*model.tokenize(prompt, room))
        sampled = None if self._is_supervised else self._turns.decoding.max_new_tokens
        turn.tokens, is_cut = reply.within(model.room_for_completion(len(turn.prompt)), sampled)
        return turn, is_cut


def closed_tokens(
    model: LanguageModel, prompt: Prompt, text: str, closing: list[int], max_new_tokens: int
) -> tuple[list[int], bool]:
    """Returns the tokens of a logged reply to a conversation's prompt, and whether its text had to be cut."""
    reply = LoggedReply.of(model, prompt, text, closing)
    prompt_length = min(len(model.tokenizer.whole(prompt)), model.max_prompt_tokens)
    return reply.within(model.room_for_completion(prompt_length), max_new_tokens)
