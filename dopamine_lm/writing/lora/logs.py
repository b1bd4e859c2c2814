"""Puts logged completions, chats and episodes in the replay of a run with Lora, a turn at a time."""

from typing import Any, cast

import numpy as np

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.memory import Recorder
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.lm.chats import Message, Prompt
from dopamine_lm.offline.dataset import Dataset, Subset
from dopamine_lm.offline.episodes import LoggedEpisode
from dopamine_lm.offline.fillers import Filler, filler_for
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.logged_replies import LoggedReply, lost_ends_message
from dopamine_lm.writing.lora.conversation import DialogueMemory
from dopamine_lm.writing.lora.policy import DialoguePolicy
from dopamine_lm.writing.lora.task import TurnTask


@filler_for.register
def _(task: TurnTask, agent: DQNAgent, dataset: Dataset, batch_size: int) -> Filler:
    if task.in_dialogue:
        return DialogueFiller(task, dataset)
    return CompletionFiller(task, dataset, is_supervised=not agent.learner.learns_values)


class _TurnFiller(Filler):
    def __init__(self, task: TurnTask, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._task = task
        self._model = task.model

    def held_out_metrics(self, agreement: float, possible_share: float) -> dict[str, float | None]:
        return {}  # a logged turn is its state's only action


class DialogueFiller(_TurnFiller):
    """Reads each turn as the agent would have, in the conversation so far."""

    def fill(self, recorder: Recorder, subset: Subset, trains: bool) -> np.ndarray:
        policy = cast(DialoguePolicy, self._task.policy)
        long_replies = 0
        for episode in self._dataset.episodes(subset):
            with located(episode.place):
                first, *later = _observations(episode)
                recorder.begin(0, TimeStep(first))
                for turn, (observation, message) in enumerate(zip(later, episode.replies(), strict=True)):
                    last = turn == len(later) - 1
                    terminal = last and episode.terminated
                    dialogue = cast(DialogueMemory, recorder.memories[0])
                    if episode.chat is None:
                        message = dialogue.message_of(message["content"])
                    reply, is_cut = policy.logged(dialogue, message)
                    recorder.add(
                        0, reply, TimeStep(observation, reward=episode.rewards[turn], terminal=terminal, last=last)
                    )
                    long_replies += is_cut
        if long_replies:
            warn(lost_ends_message(self._model, f"{long_replies} logged replies"))
        return np.ones(len(recorder.replay), bool)


class CompletionFiller(_TurnFiller):
    """Makes an episode of each reply. It keeps a prompt and its completion whole, if the model holds them together."""

    def __init__(self, task: TurnTask, dataset: Dataset, is_supervised: bool) -> None:
        super().__init__(task, dataset)
        self._is_supervised = is_supervised
        self._max_new_tokens = task.decoding.max_new_tokens
        self._closing_tokens = task.generator.endings.closing_tokens()

    def steps_in(self, subset: Subset) -> int:
        return 2 * subset.transitions

    def fill(self, recorder: Recorder, subset: Subset, trains: bool) -> np.ndarray:
        long_prompts = 0
        long_completions = 0
        for episode in self._dataset.episodes(subset):
            with located(episode.place):
                self._require_readable(episode)
                for prompt, reply, reward in zip(episode.prompts(), episode.replies(), episode.rewards, strict=True):
                    completion, is_cut = self._completion(prompt, reply)
                    recorder.add(0, completion, TimeStep("", reward=reward, terminal=True, last=True))
                    long_prompts += completion.truncated
                    long_completions += is_cut
        if long_prompts:
            fate = f"lose their {self._model.truncation.lost_part}, to fit beside their completions"
            warn(f"{long_prompts} logged prompts {fate}. {self._model.limit.reason}")
        if long_completions:
            warn(lost_ends_message(self._model, f"{long_completions} logged completions"))
        return np.ones(subset.transitions, bool)

    def _require_readable(self, episode: LoggedEpisode) -> None:
        if not episode.is_completion:
            raise UserError("this is an episode, not a completion or a chat. The configs in dialogue/ learn from those")
        if len(episode.actions) > 1 and not self._is_supervised:
            raise UserError(
                f"the reward could belong to any of {len(episode.actions)} replies. The configs in dialogue/ find out "
                "which. Or give the messages before the rewarded reply as the prompt, and that reply as the completion"
            )

    def _completion(self, prompt: Prompt, message: Message) -> tuple[Completion, bool]:
        """Returns the completion, and whether its text had to be cut. Of the two, the prompt gives way first."""
        model = self._model
        reply = LoggedReply.of(model, prompt, message, self._closing_tokens)
        least_room = min(model.max_prompt_tokens, model.limit.tokens // 4)
        prompt_tokens, truncated = model.tokenize(prompt, max(model.limit.tokens - len(reply.closed), least_room, 1))
        sampled_under = None if self._is_supervised else self._max_new_tokens
        tokens, is_cut = reply.within(model.room_for_completion(len(prompt_tokens)), sampled_under)
        return Completion(prompt_tokens, truncated, text=message["content"], tokens=tokens, logged=tokens), is_cut


def _observations(episode: LoggedEpisode) -> list[Any]:
    if episode.chat:  # each later one begins with the reply before it
        return [episode.chat, *(messages[1:] for messages in episode.observations[1:])]
    if not episode.is_of_text:
        raise UserError("the fields observations and actions must hold strings or messages, for a model to read")
    return episode.observations
