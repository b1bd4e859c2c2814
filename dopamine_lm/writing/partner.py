"""A Hugging Face model as the partner in a conversation."""

import functools
import os
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone
from dopamine_lm.lm.chats import Message
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import CHAT_MODEL, find_model
from dopamine_lm.lm.recorded import recorded_model
from dopamine_lm.lm.truncation import Truncation, configured_truncation
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.writing.decoding import padded_left, padded_length, require_finite_logits
from dopamine_lm.writing.lora.conversation import as_prompt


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
        self._writer = _shared_writer(files.name, files.revision, max_new_tokens, configured_truncation())

    def __call__(self, messages: list[Message]) -> str:
        with reporting_exhaustion("Lower Truncation.default_length, or use a smaller ModelPartner.model_name."):
            return self._writer.reply(messages)


class _GreedyWriter:
    def __init__(self, name: str, revision: str, new_tokens: int, truncation: Truncation) -> None:
        backbone = open_backbone(find_model(name, revision, Use.GENERATE), None, "float32", frozen=True)
        self._tokenizer, self._new_tokens, decoder = backbone.tokenizer, new_tokens, decoder_of(backbone)
        self._limit = backbone.max_length - (0 if backbone.has_encoder else new_tokens)
        if self._limit < 2:
            raise UserError(f"ModelPartner.max_new_tokens leaves no room for a prompt in {backbone.max_length} tokens.")
        self._truncation = truncation
        self._reason = backbone.limit.reason
        self._warn_once = WarnOnce()
        self._endings = Endings(self._tokenizer, (), ends_with_line=not self._tokenizer.has_chat_template)

        def step(tokens: tf.Tensor, cache: Any) -> tuple[tf.Tensor, Any]:
            states, cache = decoder.step(tokens, cache)
            return decoder.logits(states), cache

        self._begin, self._step = (tf.function(each, autograph=False) for each in (decoder.begin, step))

    def reply(self, messages: list[Message]) -> str:
        text_or_chat = as_prompt(self._tokenizer, messages)
        whole = self._tokenizer.whole(text_or_chat)
        if len(whole) > self._limit:
            self._warn_once(f"ModelPartner reads {self._limit} tokens, and misses the middle of more. {self._reason}")
        prompt = self._truncation.without_middle(self._tokenizer, text_or_chat, whole, self._limit)
        tokens, cache = self._begin(padded_left(prompt, padded_length(len(prompt)))[None], self._new_tokens)
        written, text, has_ended = list[int](), "", False
        while len(written) < self._new_tokens and not has_ended:
            logits, cache = self._step(tokens, cache)
            require_finite_logits(logits.numpy())
            written.append(int(np.argmax(logits)))
            tokens, (text, has_ended) = tf.constant(written[-1:]), self._endings.read(written)
        return text


_shared_writer = functools.lru_cache(maxsize=1)(_GreedyWriter)  # every lane has a partner, and they need one model
