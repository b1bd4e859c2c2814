"""Puts logged completions and chats in the replay of a run with Lora, a turn at a time."""

from collections.abc import Iterable

import numpy as np

from dopamine_lm.acting.decoding import Completion
from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.data.chats import Prompt
from dopamine_lm.data.episodes import LoggedEpisode
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.tasks.turns import Turns


class TurnFiller:
    """A supervised completion may be as long as the model reads. A rewarded one ends where sampling would."""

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
            warn(f"{long_prompts} logged prompts lose their beginning, to fit {self._model.max_prompt_tokens} tokens.")
        if long_completions:
            setting = "TransformerEncoder.max_length" if self._is_supervised else "Decoding.max_new_tokens"
            warn(f"{long_completions} logged completions lose their end. Raise {setting} to keep it.")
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
        """Returns the turn, and whether its text had to be cut."""
        model, turn = self._model, Completion(*self._model.tokenize(prompt))
        room = model.backbone.max_length - len(turn.prompt)
        limit = room if self._is_supervised else self._turns.decoding.max_new_tokens
        turn.tokens, is_cut = closed_tokens(model, prompt, text, self._closing_tokens, limit)
        return turn, is_cut


def closed_tokens(
    model: LanguageModel, prompt: Prompt, text: str, closing: list[int], limit: int
) -> tuple[list[int], bool]:
    """Returns a logged reply's tokens, ended as sampling would end them, and whether its text had to be cut."""
    tokens = model.tokenizer.reply_tokens(prompt, text)
    model.warn_of_unknown_words("logged completion", text, tokens)
    is_closed = bool(tokens) and tokens[-1] in model.tokenizer.end_tokens
    if not (tokens or closing):
        raise UserError("a completion is empty, and the model has no end token to stand for it")
    return (tokens if is_closed else tokens + closing)[:limit], len(tokens) - is_closed > limit
