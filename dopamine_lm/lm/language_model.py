"""The language model that a run tunes, which stays frozen as the prior."""

import numpy as np

from dopamine_lm.errors import UserError, WarnOnce
from dopamine_lm.lm.backbone import Backbone
from dopamine_lm.lm.chat_template import Chat
from dopamine_lm.lm.chats import Prompt, as_text
from dopamine_lm.lm.decoders import decoder_of
from dopamine_lm.lm.footprint import Update
from dopamine_lm.lm.truncation import Limit, configured_truncation


class LanguageModel:
    """Fits prompts to a backbone, with room for `new_tokens` after them in a causal model."""

    hides_variables = True  # from a layer that holds it: they never change

    def __init__(self, backbone: Backbone, new_tokens: int) -> None:
        self.backbone = backbone
        self.tokenizer = backbone.tokenizer
        self.tokenizer.chat = Chat()
        self.decoder = decoder_of(backbone)
        self.truncation = configured_truncation()
        self.warn_once = WarnOnce()
        self.new_tokens = new_tokens
        self.limit = backbone.limit  # of a text in training
        self._update: Update | None = None
        self.room_for_prompt(self.limit, new_tokens)  # refused now, before the wait for the weights

    @property
    def max_prompt_tokens(self) -> int:
        """The most tokens of a prompt in training."""
        return self.room_for_prompt(self.limit, self.new_tokens)

    def fit_in(self, update: Update) -> None:
        """Lowers the limit of a text to what the memory holds in updates that pass through the model."""
        self._update = update
        length = self.backbone.footprint.longest_learned(update)
        if not self.limit.is_set and length < self.limit.tokens:
            reason = (
                f"The memory holds an update on about {length} tokens. "
                "Lower DQNAgent.batch_size for more, or set TransformerEncoder.max_length."
            )
            self.limit = Limit(length, reason)
        self.room_for_prompt(self.limit, self.new_tokens)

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
        if self.backbone.has_encoder:
            return " "
        decode = self.tokenizer.detokenize
        end = prompt[-4:].tolist()
        start = completion[:4]
        together = decode(end + start)
        apart = decode(end) + decode(start)
        return "" if len(together) <= len(apart) else " "

    def room_for_prompt(self, limit: Limit, new_tokens: int) -> int:
        """Leaves room for the run's own count of new tokens, or for `new_tokens` if that is more."""
        new_tokens = max(new_tokens, self.new_tokens)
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
            longest = self.backbone.footprint.longest_completion(self._update)
            return min(room, max(self.new_tokens, longest))
        return room

    def rows_at_once(self, prompt_length: int, batch_size: int) -> int:
        """Returns how many of a batch's prompts the memory holds together."""
        return max(1, min(batch_size, self.backbone.footprint.rows_at_once(prompt_length)))

    def cut_message(self, prompts: str, limit: Limit | None = None, room: int | None = None) -> str:
        """Says that these prompts were cut to `room` tokens, and why. The defaults are those of training."""
        limit = limit or self.limit
        room = room or self.max_prompt_tokens
        fate = f"{prompts} lose their {self.truncation.lost_part}, to fit in {room} tokens"
        beside = "" if self.backbone.has_encoder else " beside Decoding.max_new_tokens"
        return f"{fate}{beside}. {limit.reason}"
