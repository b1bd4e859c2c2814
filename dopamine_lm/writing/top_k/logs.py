"""Puts logged completions and dialogues in replay, token by token."""

import itertools
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import tensorflow as tf

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.memory import Recorder
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.chats import Prompt, as_reply
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.distributions import Values
from dopamine_lm.offline.dataset import Dataset, Subset
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.offline.fillers import Filler, filler_for
from dopamine_lm.offline.implicit import policy_terms
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.generator import padded_length
from dopamine_lm.writing.logged_replies import LoggedReply
from dopamine_lm.writing.top_k.task import TokenRecorder, TopKTask

_BATCHES_AT_ONCE = 16  # read together, so that prompts of one length can fill their batches
_MOST_CHARACTERS_IN_A_TOKEN = 16  # on average, over a long text


@filler_for.register
def _(task: TopKTask, agent: DQNAgent, dataset: Dataset, batch_size: int) -> Filler:
    return TokenFiller(task, dataset, batch_size)


class TokenFiller(Filler):
    """Has the model read the logs, `batch_size` turns at once."""

    def __init__(self, task: TopKTask, dataset: Dataset, batch_size: int) -> None:
        super().__init__(dataset)
        self._task = task
        self._model = task.model
        self._max_new_tokens = task.decoding.max_new_tokens
        self._batch_size = batch_size
        self._closing_tokens = task.generator.endings.closing_tokens()
        task.expect_prompts(self._longest_prompt)

    def steps_in(self, subset: Subset) -> int:
        return sum(len(tokens) for episode in self._dataset.episodes(subset) for tokens, _ in self._turns(episode))

    def fill(self, recorder: Recorder, subset: Subset, trains: bool) -> np.ndarray:
        unread = self._dataset.episodes(subset)
        long_prompts = 0
        long_completions = 0
        is_candidate: list[bool] = []
        while group := list(itertools.islice(unread, _BATCHES_AT_ONCE * self._batch_size)):
            prompts = [prompt for episode in group for prompt in _prompts_of(episode, self._model)]
            written = [turn for episode in group for turn in self._turns(episode)]
            long_prompts += sum(is_cut for _, is_cut in prompts)
            long_completions += sum(is_cut for _, is_cut in written)
            completions = [
                Completion(prompt, logged=tokens) for (prompt, _), (tokens, _) in zip(prompts, written, strict=True)
            ]
            self._task.generator.follow(completions, self._batch_size, trains)
            remaining = iter(completions)
            for episode in group:
                turns = list(itertools.islice(remaining, len(episode.actions) + _goes_on(episode)))
                cast(TokenRecorder, recorder).add_turns(turns, episode.rewards)
                is_candidate += [action >= 0 for turn in turns[: len(episode.actions)] for action in turn.actions]
        if long_prompts:
            warn(self._model.cut_message(f"{long_prompts} logged prompts"))
        if long_completions:
            warn(
                f"{long_completions} logged completions are longer than Decoding.max_new_tokens, "
                f"{self._max_new_tokens}, the most that the head reads. They lose their end, and keep their reward. "
                f"Unbound, it fits the logs as far as their prompts leave room. {self._model.limit.reason}"
            )
        return np.array(is_candidate, bool)

    def scores(self, values: Values) -> tf.Tensor:
        clone, q_values = policy_terms(values)
        return values.log_prior + clone + self._task.network.tilt(self._task.decoding.beta) * q_values / values.unit

    def held_out_metrics(self, agreement: float, possible_share: float) -> dict[str, float | None]:
        return {"agreement": agreement, "outside_top_k": 1 - possible_share}

    def _longest_prompt(self) -> int:
        prompts = (prompt for episode in self._dataset.kept_episodes() for prompt in _prompts_of(episode, self._model))
        return max(padded_length(len(tokens)) for tokens, _ in prompts)

    def _turns(self, episode: LoggedEpisode) -> list[tuple[list[int], bool]]:
        """Tokenizes each action. A cut dialogue gets one more, empty turn, whose first state is bootstrapped from."""
        prompts: Iterable[Prompt] = episode.prompts() if episode.chat else itertools.repeat("")
        turns = []
        with located(episode.place):
            for prompt, logged in zip(prompts, episode.replies(), strict=False):
                message = logged if episode.is_completion else as_reply(logged["content"].rstrip("\n"))
                reply = LoggedReply.of(self._model, prompt, message, self._closing_tokens)
                turns.append(reply.within(self._max_new_tokens))
        if _goes_on(episode):
            turns.append(([PADDING], False))
        return turns


def _prompts_of(episode: LoggedEpisode, model: LanguageModel) -> Iterator[tuple[np.ndarray, bool]]:
    """Tokenizes the context of each action: the prompt, or the dialogue so far with a line for each turn."""
    if episode.is_completion:
        yield from map(model.tokenize, episode.prompts())
        return
    for name, texts in (("observations", episode.observations), ("actions", episode.actions)):
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"{episode.place}: the field {name} must hold strings, for a language model to read.")
    history = ""
    actions = [*episode.actions, ""] if _goes_on(episode) else episode.actions
    for observation, action in zip(episode.observations, actions, strict=False):
        history += _line(observation) if observation else ""
        tokens, is_cut = model.tokenize(history)
        yield tokens, is_cut
        # Text that no longer fits is dropped for good, which keeps the time linear in a dialogue's length.
        kept = _MOST_CHARACTERS_IN_A_TOKEN * model.max_prompt_tokens
        if is_cut and len(history) > 2 * kept:
            history = history[:kept] + history[-kept:]
        history += _line(action)


def _goes_on(episode: LoggedEpisode) -> bool:
    return not episode.terminated


def _line(text: str) -> str:
    return text.rstrip("\n") + "\n"
