"""The language model that a run tunes, which stays frozen as the prior, and the state before each of its tokens."""

import os
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.backbone import Backbone, require_layers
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
        top_k: int,
        model_name: str | os.PathLike[str],
        revision: str | None,
        trainable_layers: int | str,
        max_length: int | None,
        dtype_policy: str,
    ) -> None:
        if dtype_policy == "mixed_float16":
            raise UserError("Generation overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'.")
        self.frozen = trainable_layers == 0
        self._arguments = (
            recorded_model("TransformerEncoder", model_name, revision, Use.GENERATE),
            max_length,
            dtype_policy,
        )
        self.backbone = self.new_backbone()
        self.tokenizer = self.backbone.tokenizer
        self._warned_of: set[str] = set()
        self.trainable_layers = require_layers(self.backbone, trainable_layers)
        self.decoder = decoder_of(self.backbone)
        self.max_prompt_tokens = self.backbone.max_length - (0 if self.backbone.has_encoder else new_tokens)
        if self.max_prompt_tokens < 1:
            raise UserError(
                f"Decoding.max_new_tokens is {new_tokens}, which leaves no room for a prompt in "
                f"{self.backbone.max_length} tokens. Lower it, or raise TransformerEncoder.max_length if the model can."
            )
        if top_k > self.backbone.vocabulary_size:
            raise UserError(f"Decoding.top_k is {top_k}, and the model has {self.backbone.vocabulary_size} tokens.")

    def new_backbone(self) -> Backbone:
        return Backbone(*self._arguments)

    def tokenize(self, prompt: str) -> tuple[np.ndarray, bool]:
        tokens, truncated = self.tokenizer.tokenize(prompt, self.max_prompt_tokens)
        self.warn_of_unknown_words("prompt", prompt, tokens)
        return tokens, truncated

    def warn_of_unknown_words(self, role: str, text: str, tokens: np.ndarray | list[int]) -> None:
        """Warns once for prompts, and once for logged completions."""
        if role not in self._warned_of and self.tokenizer.has_unknown_words(tokens):
            self._warned_of.add(role)
            warn(
                f"The model's vocabulary lacks some of the {role} {text[-80:]!r}. In every {role}, such characters "
                "become the unknown token. GPT-2's tokens can spell any text."
            )

    def separator(self, prompt: np.ndarray, completion: list[int]) -> str:
        """Returns the space that decoding puts between a prompt and its completion, or nothing if a word runs on."""
        decode, end, start = self.tokenizer.detokenize, prompt[-4:].tolist(), completion[:4]
        runs_on = not self.backbone.has_encoder and len(decode(end + start)) <= len(decode(end) + decode(start))
        return "" if runs_on else " "
