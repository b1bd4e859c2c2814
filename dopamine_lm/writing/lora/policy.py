"""The policy of an agent that writes its actions. It takes the place of `Policy` wherever that is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.core.policy import Options, PolicyTask
from dopamine_lm.errors import UserError
from dopamine_lm.lm.footprint import LESS_TEXT
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.writing.decoding import Completion, Request
from dopamine_lm.writing.lora.conversation import Conversation
from dopamine_lm.writing.lora.generator import LoraPolicy


class Reply(str):
    """An action's text, with the tokens that it was written in. Tokenizing the text again could give others."""

    tokens: list[int]
    kl: float | None  # None for a reply that a client wrote

    @classmethod
    def of(cls, text: str, tokens: list[int], kl: float | None = 0.0) -> "Reply":
        reply = cls(text)
        reply.tokens, reply.kl = tokens, kl
        return reply


class DialoguePolicy:
    temperature = 0.0  # Decoding has the one that it samples at

    def __init__(self, writer: LoraPolicy, task: PolicyTask) -> None:
        self.task, self.network, self.writer = task, task.network, writer

    def act(
        self,
        memories: Sequence[Conversation],
        exploration: object,
        rng: np.random.Generator | Sequence[np.random.Generator | None],
        step: int = 0,
        noise_seed: int = 0,
    ) -> tuple[list[Reply], Options]:
        """Writes a reply to each conversation. Sampling is all the exploration there is.

        Args:
            rng: a generator for each episode, or None for one that needs no reply. Training gives a single one, which
                is left alone, so that a step whose partner fails can be taken again with the same draws.
        """
        is_training, decoding = isinstance(rng, np.random.Generator), self.writer.decoding
        rngs: Any = [np.random.default_rng([noise_seed, step, i]) for i in range(len(memories))] if is_training else rng
        completions = [Completion(memory.tokens) for memory in memories]
        batch, batch_rngs = zip(*(pair for pair in zip(completions, rngs, strict=True) if pair[1]), strict=True)
        rows = self.writer.model.rows_at_once(max(len(each.prompt) for each in batch), len(memories))
        request = Request(decoding.max_new_tokens, decoding.temperature, decoding.beta, rows, is_training)
        with reporting_exhaustion(LESS_TEXT):
            for start in range(0, len(batch), rows):
                self.writer.write(list(batch[start : start + rows]), list(batch_rngs[start : start + rows]), request)
        no_values = np.zeros((len(memories), 0))
        return list(map(self._reply, completions)), Options(no_values.astype(bool), step, lambda name: no_values)

    def options(self, memories: Sequence[Conversation]) -> Options:
        raise UserError("This policy writes its actions, so it has no list of Q-values. Call act.")

    def _reply(self, completion: Completion) -> Reply:
        text, limit = completion.text.strip(), self.task.spec.longest_action
        if len(text) > limit:
            self.writer.model.warn_once(f"Replies are cut to {limit} characters, the action space's max_length.")
        return Reply.of(text[:limit], completion.tokens, completion.kl)
