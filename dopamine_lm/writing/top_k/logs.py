"""Puts logged completions and dialogues in replay, token by token."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from dopamine_lm.acting.recorder import Recorder
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.chats import Prompt
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.logged_replies import LoggedReply
from dopamine_lm.writing.top_k.generator import TopKPolicy
from dopamine_lm.writing.top_k.task import Writing

_BATCHES_AT_ONCE = 16  # read together, so that prompts of one length can fill their batches
_MOST_CHARACTERS_IN_A_TOKEN = 16  # on average, over a long text


class TokenFiller:
    def __init__(self, writing: Writing, policy: TopKPolicy, batch_size: int) -> None:
        self.steps_per_action, self._batch_size = policy.decoding.max_new_tokens, batch_size
        self._writing, self._policy, self._closing_tokens = writing, policy, policy.endings.closing_tokens()

    def steps_in(self, episodes: Iterable[LoggedEpisode]) -> int:
        """Counts the tokens. One long reply would make `steps_per_action` for each action far too many."""
        return sum(len(tokens) for episode in episodes for tokens, _ in self._turns(episode))

    def fill(self, recorder: Recorder, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        policy, unread, long_prompts, long_completions = self._policy, iter(episodes), 0, 0
        is_candidate: list[bool] = []
        while group := list(itertools.islice(unread, _BATCHES_AT_ONCE * self._batch_size)):
            prompts = [prompt for episode in group for prompt in prompts_of(episode, policy.model)]
            written = [turn for episode in group for turn in self._turns(episode)]
            completions = policy.follow(
                [tokens for tokens, _ in prompts], [tokens for tokens, _ in written], trains, self._batch_size
            )
            long_prompts += sum(is_cut for _, is_cut in prompts)
            long_completions += sum(is_cut for _, is_cut in written)
            turns = iter(completions)
            for episode in group:
                own = list(itertools.islice(turns, len(episode.actions) + _goes_on(episode)))
                steps, actions = self._writing.episode(own, episode.rewards)
                recorder.add_episode(steps, [max(action, 0) for action in actions])
                is_candidate += [action >= 0 for action in actions]
        if long_prompts:
            warn(policy.model.cut_message(f"{long_prompts} logged prompts"))
        if long_completions:
            warn(
                f"{long_completions} logged completions are longer than Decoding.max_new_tokens, "
                f"{self.steps_per_action}, the most that the head reads. They lose their end, and keep their reward. "
                f"Unbound, it fits the logs as far as their prompts leave room. {policy.model.limit.reason}"
            )
        return np.array(is_candidate, bool)

    def _turns(self, episode: LoggedEpisode) -> list[tuple[list[int], bool]]:
        """Tokenizes each action. A cut dialogue gets one more, empty turn, whose first state is bootstrapped from."""
        is_chat = episode.is_completion and not isinstance(episode.observations[0], str)
        prompts: Iterable[Prompt] = episode.prompts() if is_chat else itertools.repeat("")
        turns = []
        with located(episode.place):
            for prompt, action in zip(prompts, episode.actions, strict=False):
                text = action if episode.is_completion else action.rstrip("\n")
                reply = LoggedReply.of(self._policy.model, prompt, text, self._closing_tokens)
                turns.append(reply.within(self.steps_per_action))
        if _goes_on(episode):
            turns.append(([PADDING], False))
        return turns


def prompts_of(episode: LoggedEpisode, model: LanguageModel) -> Iterator[tuple[np.ndarray, bool]]:
    """Tokenizes the context of each action: the prompt, or the dialogue so far with a line for each turn."""
    if episode.is_completion:
        yield from map(model.tokenize, episode.prompts())
        return
    for name, texts in (("observations", episode.observations), ("actions", episode.actions)):
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"{episode.place}: the field {name} must hold strings, for a language model to read.")
    history = ""
    for observation, action in zip(episode.observations, [*episode.actions, *[""] * _goes_on(episode)], strict=False):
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
