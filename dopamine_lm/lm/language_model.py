"""The language model that a run tunes, which stays frozen as the prior, and the state before each of its tokens."""

import functools
import os
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone, require_layers
from dopamine_lm.lm.chats import Prompt, as_text
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Update
from dopamine_lm.lm.lengths import Limit
from dopamine_lm.lm.recorded import recorded_model
from dopamine_lm.lm.truncation import configured_truncation


class Prefix(NamedTuple):
    """The state before a token. T is the limit of new tokens, and K the count of candidates."""

    completion: Any  # [..., T] token ids so far, padded on the right
    candidates: Any  # [..., K] token ids
    log_prior: Any  # [..., K], normalized over the candidates
    context: Any  # the model's newest state and the mean of its states; or for trainable layers, the prompt's ids


class LanguageModel:
    """Takes TransformerEncoder's parameters. `max_length` bounds a prompt, with its completion in a causal model.

    Args:
        update: the sizes of the run's updates, if they pass through the model. Its texts must fit in those too.
    """

    def __init__(
        self,
        new_tokens: int,
        top_k: int | None,
        use: Use,
        model_name: str | os.PathLike[str],
        revision: str | None,
        trainable_layers: int | str,
        max_length: int | None,
        dtype_policy: str,
        update: Update | None = None,
    ) -> None:
        if dtype_policy == "mixed_float16":
            raise UserError("Generation overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'.")
        self.frozen = trainable_layers == 0
        files = recorded_model("TransformerEncoder", model_name, revision, use)
        self.new_backbone = functools.partial(open_backbone, files, max_length, dtype_policy)
        self.backbone = self.new_backbone(frozen=True)
        self.tokenizer = self.backbone.tokenizer
        self.warn_once = WarnOnce()
        self.trainable_layers = require_layers(self.backbone, trainable_layers)
        self.decoder = decoder_of(self.backbone)
        self.truncation = configured_truncation()
        self._new_tokens = new_tokens
        self._update = update and update._replace(blocks=min(update.blocks, self.backbone.num_layers))
        self.limit = self._limit_in_training()
        self.max_prompt_tokens = self.room_for_prompt(self.limit, new_tokens)
        if top_k and top_k > self.backbone.vocabulary_size:
            raise UserError(f"Decoding.top_k is {top_k}, and the model has {self.backbone.vocabulary_size} tokens.")

    def tokenize(self, prompt: Prompt, most_tokens: int | None = None) -> tuple[np.ndarray, bool]:
        """Returns token ids, and whether any were cut. By default, they fit in training with the run's new tokens."""
        tokens, truncated = self.truncation.fitted(self.tokenizer, prompt, most_tokens or self.max_prompt_tokens)
        self.warn_of_unknown_words("prompt", as_text(prompt), tokens)
        if isinstance(prompt, str) and self.tokenizer.spells_special_token(prompt):
            fault = f"The prompt {prompt[:80]!r} spells a special token, which is read as plain text."
            self.warn_once(f"{fault} To use the model's chat template, give a list of messages.", "spelling")
        return tokens, truncated

    def warn_of_unknown_words(self, role: str, text: str, tokens: np.ndarray | list[int]) -> None:
        """Warns once for prompts, and once for logged completions."""
        if self.tokenizer.has_unknown_words(tokens):
            fate = f"In every {role}, such characters become the unknown token. GPT-2's tokens can spell any text."
            self.warn_once(f"The model's vocabulary lacks some of the {role} {text[-80:]!r}. {fate}", role)

    def separator(self, prompt: np.ndarray, completion: list[int]) -> str:
        """Returns the space that decoding puts between a prompt and its completion, or nothing if a word runs on."""
        decode, end, start = self.tokenizer.detokenize, prompt[-4:].tolist(), completion[:4]
        runs_on = not self.backbone.has_encoder and len(decode(end + start)) <= len(decode(end) + decode(start))
        return "" if runs_on else " "

    def room_for_prompt(self, limit: Limit, new_tokens: int) -> int:
        """Leaves room for the run's own count of new tokens, or for `new_tokens` if that is more."""
        new_tokens = max(new_tokens, self._new_tokens)
        room = limit.tokens - (0 if self.backbone.has_encoder else new_tokens)
        if room < 1:
            raise UserError(
                f"max_new_tokens is {new_tokens}, which leaves no room for a prompt in {limit.tokens} tokens. "
                f"{limit.reason}"
            )
        return room

    def room_for_completion(self, prompt_length: int) -> int:
        """Returns how many logged tokens an update can learn after such a prompt."""
        room = self.limit.tokens - (0 if self.backbone.has_encoder else prompt_length)
        if self._update and self._update.logit_copies and not self.limit.is_set:
            return min(room, max(self._new_tokens, self.backbone.footprint.longest_completion(self._update)))
        return room

    def rows_at_once(self, prompt_length: int, batch_size: int) -> int:
        """Returns how many of a batch's prompts the memory holds together."""
        return max(1, min(batch_size, self.backbone.footprint.rows_at_once(prompt_length)))

    def cut_message(self, prompts: str, limit: Limit | None = None, room: int | None = None) -> str:
        """Says that these prompts were cut to `room` tokens, and why. The defaults are those of training."""
        fate = f"{prompts} lose their {self.truncation.lost_part}, to fit in {room or self.max_prompt_tokens} tokens"
        beside = "" if self.backbone.has_encoder else " beside Decoding.max_new_tokens"
        return f"{fate}{beside}. {(limit or self.limit).reason}"

    def _limit_in_training(self) -> Limit:
        limit = self.backbone.limit
        if limit.is_set or self._update is None:
            return limit
        length = self.backbone.footprint.longest_learned(self._update)
        if length >= limit.tokens:
            return limit
        reason = (
            f"The memory holds an update on about {length} tokens. "
            "Lower DQNAgent.batch_size for more, or set TransformerEncoder.max_length."
        )
        return Limit(length, reason)
