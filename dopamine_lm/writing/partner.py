"""A Hugging Face model as the partner in a conversation."""

import functools
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone, recorded_model
from dopamine_lm.lm.chats import Conversation, Message
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import CHAT_MODEL, find_model
from dopamine_lm.lm.truncation import Truncation, configured_truncation
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.writing.decoding import Completion, Request
from dopamine_lm.writing.generator import (
    Begun,
    Carry,
    Generator,
    Records,
    padded_length,
    padded_prompts,
    require_finite_logits,
)


@configurable()
class ModelPartner:
    """Replies greedily, so that an episode repeats. A conversation that is too long loses its middle."""

    def __init__(
        self,
        model_name: str | os.PathLike = CHAT_MODEL,
        revision: str | None = None,
        max_new_tokens: PositiveCount = 48,
    ) -> None:
        files = recorded_model("ModelPartner", model_name, revision, Use.GENERATE)
        self._generator = _shared_generator(files.name, files.revision, max_new_tokens, configured_truncation())

    def __call__(self, messages: list[Message]) -> str:
        with reporting_exhaustion("Lower Truncation.default_length, or use a smaller ModelPartner.model_name."):
            return self._generator.reply(messages)


class _GreedyGenerator(Generator):
    """Takes the untuned model's likeliest token."""

    def __init__(self, name: str, revision: str, new_tokens: int, truncation: Truncation) -> None:
        backbone = open_backbone(find_model(name, revision, Use.GENERATE), None, "float32", frozen=True)
        self._tokenizer = backbone.tokenizer
        super().__init__(Endings(self._tokenizer, (), ends_with_line=not self._tokenizer.has_chat_template))
        self._decoder = decoder_of(backbone)
        self._request = Request(max_new_tokens=new_tokens, temperature=0.0, beta=None, batch_size=1)
        self._limit = backbone.max_length - (0 if backbone.has_encoder else new_tokens)
        if self._limit < 2:
            raise UserError(f"ModelPartner.max_new_tokens leaves no room for a prompt in {backbone.max_length} tokens.")
        self._truncation = truncation
        self._reason = backbone.limit.reason
        self._warn_once = WarnOnce()
        self._read_prompts = tf.function(self._decoder.begin, autograph=False)
        loop = functools.partial(self.token_loop, self._next_token, [tf.int32, tf.float32])
        self._loop = tf.function(loop, autograph=False)

    def reply(self, messages: list[Message]) -> str:
        text_or_chat = self._tokenizer.as_prompt(Conversation(messages))
        whole = self._tokenizer.whole(text_or_chat)
        if len(whole) > self._limit:
            self._warn_once(f"ModelPartner reads {self._limit} tokens, and misses the middle of more. {self._reason}")
        completion = Completion(self._truncation.without_middle(self._tokenizer, text_or_chat, whole, self._limit))
        self.write([completion], (), self._request)
        return completion.text

    def _begin(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> Begun:
        prompts = padded_prompts(batch, 1, padded_length(len(batch[0].prompt)))
        return Begun(1, self._loop, self._read_prompts(prompts, request.max_new_tokens))

    def _next_token(self, index: tf.Tensor, carry: Carry) -> tuple[Records, Carry]:
        states, cache = self._decoder.step(*carry)
        logits = self._decoder.logits(states)
        tokens = tf.argmax(logits, axis=1, output_type=tf.int32)
        return [tokens, tf.reduce_sum(logits, axis=1)], (tokens, cache)

    def _keep(self, completion: Completion, records: Sequence[np.ndarray], request: Request) -> None:
        require_finite_logits(records[1])  # their sum


_shared_generator = functools.lru_cache(maxsize=1)(
    _GreedyGenerator
)  # every lane has a partner, and they need one model
