"""Writes the replies of a dialogue, and measures them in an evaluation."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from dopamine_lm.core.memory import Memory
from dopamine_lm.core.policy import Exploration, Options, Policy
from dopamine_lm.core.watchers import Decision, ValueCheck
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chats import Conversation, Message, Prompt, as_reply
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.lm.replies import as_line
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import bucket
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.decoding import Completion, Request
from dopamine_lm.writing.logged_replies import LoggedReply, lost_ends_message
from dopamine_lm.writing.lora.conversation import DialogueMemory
from dopamine_lm.writing.lora.turn_critic import ActorCritic, Summaries
from dopamine_lm.writing.reading import Reading
from dopamine_lm.writing.task import WritingTask


class DialoguePolicy(Policy):
    """Writes a reply to each conversation. Sampling is all the exploration there is."""

    acts_on_every_step = False

    def __init__(self, task: WritingTask) -> None:
        super().__init__(task.network, task.new_store(), task.settings.jit_compile)
        self._task = task

    def options(self, memories: Sequence[Memory], step: int = 0, noise_seed: int | None = None) -> Options:
        raise UserError("This policy writes its actions, so it has no list of Q-values. Call act.")

    def act(
        self,
        memories: Sequence[Memory],
        exploration: Exploration,
        rng: np.random.Generator,
        step: int = 0,
        noise_seed: int | None = None,
    ) -> list[Completion]:
        if noise_seed is None:
            return self._reply(memories, [rng] * len(memories), measures=False)
        # Training's generator is left alone, so that a step whose partner fails is taken again with the same draws.
        rngs = [np.random.default_rng([noise_seed, step, lane]) for lane in range(len(memories))]
        return self._reply(memories, rngs, measures=True)

    def act_apart(
        self, memories: Sequence[Memory], exploration: Exploration, rngs: Sequence[np.random.Generator | None]
    ) -> tuple[list[Completion], Options]:
        no_values = np.zeros((len(memories), 0))
        return self._reply(memories, rngs, measures=False), Options(no_values.astype(bool), 0, lambda name: no_values)

    def padded(self, memories: list[Memory]) -> list[Memory]:
        return memories  # the generator pads its own batch

    def adopt(self, memory: Memory, action: int | str) -> Completion:
        dialogue = cast(DialogueMemory, memory)
        reply, is_cut = self.logged(dialogue, dialogue.message_of(str(action)))
        if is_cut:
            self._task.model.warn_once(lost_ends_message(self._task.model, "Long logged replies"))
        reply.text = str(action)
        return reply

    def logged(self, dialogue: DialogueMemory, message: Message) -> tuple[Completion, bool]:
        """Returns a reply that someone else wrote, and whether it had to be cut."""
        model = self._task.model
        prompt: Prompt = dialogue.chat
        if not model.tokenizer.has_chat_template:
            prompt = ""
            message = message | {"content": message["content"].replace("\n", " ")}
        written = message if prompt else as_reply(as_line(message))
        reply = LoggedReply.of(model, prompt, written, self._task.generator.endings.closing_tokens())
        room = model.room_for_completion(len(dialogue.tokens))
        tokens, is_cut = reply.within(room, self._task.decoding.max_new_tokens)
        completion = Completion(dialogue.tokens, text=message["content"], tokens=tokens, logged=tokens, message=message)
        return completion, is_cut

    def _reply(
        self, memories: Sequence[Memory], rngs: Sequence[np.random.Generator | None], measures: bool
    ) -> list[Completion]:
        dialogues = cast(Sequence[DialogueMemory], memories)
        replies = [Completion(each.tokens, sampling=each.sampling) for each in dialogues]
        wanted = {lane: rng for lane, rng in enumerate(rngs) if rng is not None}
        rows = self._task.model.rows_at_once(max(len(replies[lane].prompt) for lane in wanted), len(memories))
        has_critic = isinstance(self.network, ActorCritic)  # which reads what replay would get
        request = Request.of(self._task.decoding, rows, measures)
        request = dataclasses.replace(request, for_replay=measures or has_critic)
        for temperature in dict.fromkeys(replies[lane].sampling.temperature for lane in wanted):
            lanes = [lane for lane in wanted if replies[lane].sampling.temperature == temperature]
            own = request if temperature is None else dataclasses.replace(request, temperature=temperature)
            self._write([replies[lane] for lane in lanes], [wanted[lane] for lane in lanes], own)
        for lane in wanted:
            self._finish(replies[lane], dialogues[lane].chat)
        self._add_estimates([replies[lane] for lane in wanted])
        return replies

    def _write(self, replies: list[Completion], rngs: list[np.random.Generator], request: Request) -> None:
        seeds = [reply.sampling.seed for reply in replies]
        rngs = [rng if seed is None else np.random.default_rng(seed) for rng, seed in zip(rngs, seeds, strict=True)]
        rows = request.batch_size
        with reporting_exhaustion(LESS_TEXT):
            for start in range(0, len(replies), rows):
                self._task.generator.write(replies[start : start + rows], rngs[start : start + rows], request)

    def _finish(self, reply: Completion, chat: Conversation) -> None:
        model = self._task.model
        limit = self._task.spec.longest_action
        reply.read_message(model.tokenizer.template, chat)
        if len(reply.text) > limit:
            model.warn_once(f"Replies are cut to {limit} characters, the action space's max_length.")
            reply.text = reply.text[:limit]
            reply.message = as_reply(reply.text)

    def _add_estimates(self, replies: list[Completion]) -> None:
        network = self._task.network
        if not isinstance(network, ActorCritic):
            return
        summaries = np.array([cast(Reading, reply.reading).summary for reply in replies])
        padded = np.resize(summaries, (bucket(len(replies), 16), *summaries.shape[1:]))
        values, advantages = network.estimate(Summaries.for_both_twins(padded))
        for row, reply in enumerate(replies):
            reply.value = float(values[row])
            reply.advantage = float(advantages[row])


class ReplyCheck(ValueCheck):
    """Measures the shares of empty and cut replies. With a critic of turns, it checks that critic's Q-values too."""

    def __init__(self, gamma: float, clip_rewards: bool) -> None:
        super().__init__(gamma, clip_rewards)
        self._shares = Tally()
        self._has_values = False

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        reply = cast(Completion, decision.action)
        self._shares.add("cut_share", not reply.has_ended)
        self._shares.add("empty_share", reply.is_empty)
        if reply.value is not None:
            self._has_values = True
            super().add(lane, decision, after)

    def metrics(self) -> dict[str, float | None]:
        shares = {"cut_share": None, "empty_share": None, **self._shares.pop_means()}
        return shares | super().metrics() if self._has_values else shares

    def _predicted(self, decision: Decision) -> float:
        reply = cast(Completion, decision.action)
        return cast(float, reply.value) + reply.advantage
