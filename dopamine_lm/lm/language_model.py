"""The language model that a run tunes, which stays frozen as the prior, and the state before each of its tokens."""

import functools
import os
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.data.chats import Prompt, as_text
from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import open_backbone, require_layers
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.recorded import recorded_model


class Prefix(NamedTuple):
    """The state before a token. T is the limit of new tokens, and K the count of candidates."""

    completion: Any  # [..., T] token ids so far, padded on the right
    candidates: Any  # [..., K] token ids
    log_prior: Any  # [..., K], normalized over the candidates
    context: Any  # the model's newest state and the mean of its states; or for trainable layers, the prompt's ids


class LanguageModel:
    """Takes TransformerEncoder's parameters. `max_length` bounds a prompt, with its completion in a causal model."""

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
        self.max_prompt_tokens = self._room_for_prompt(new_tokens)
        if top_k and top_k > self.backbone.vocabulary_size:
            raise UserError(f"Decoding.top_k is {top_k}, and the model has {self.backbone.vocabulary_size} tokens.")

    def tokenize(self, prompt: Prompt, new_tokens: int = 1) -> tuple[np.ndarray, bool]:
        """Leaves room for the run's own count of new tokens, or for `new_tokens` if that is more."""
        limit = min(self.max_prompt_tokens, self._room_for_prompt(new_tokens))
        tokens, truncated = self.tokenizer.tokenize(prompt, limit)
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

    def _room_for_prompt(self, new_tokens: int) -> int:
        room = self.backbone.max_length - (0 if self.backbone.has_encoder else new_tokens)
        if room < 1:
            raise UserError(
                f"max_new_tokens is {new_tokens}, which leaves no room for a prompt in {self.backbone.max_length} "
                "tokens. Lower it, or raise TransformerEncoder.max_length if the model can."
            )
        return room
