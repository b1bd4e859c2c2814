"""A Hugging Face model's tokenizer, apart from its weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.chat_template import BREAK, Chat, ChatTemplate
from dopamine_lm.lm.chats import Conversation, Message, Prompt
from dopamine_lm.lm.llama_tokenizer import LlamaTokenizer, has_llama_tokenizer
from dopamine_lm.lm.model_files import GENERATION_CONFIG, ModelFiles
from dopamine_lm.lm.quiet import quiet_transformers

_TOKENIZED_AT_ONCE = 1024


class Tokenizer:
    """It loads on first use. A text of more than `max_length` tokens loses its beginning."""

    def __init__(self, files: ModelFiles, config: Any, max_length: int) -> None:
        self.name = files.name
        self.max_length = max_length
        self.chat: Chat | None = None  # for the model that a run tunes. Set it before the first chat.
        self._files = files
        self._config = config
        # Text that spells a special token stays text. With transformers' classes it is that token, as stored runs need.
        self._as_text = {"split_special_tokens": True} if files.runs_on_own_decoder else {}
        with gin.config_scope(None):  # one setting for all of a run's models
            self._llama = LlamaTokenizer() if has_llama_tokenizer(files) else None

    def whole(self, text: Prompt, to_reply: bool = True) -> np.ndarray:
        """Returns all of a text's token ids. `to_reply` opens the assistant's next message in a chat."""
        tokens = self._tokens(text) if isinstance(text, str) else self.chat_tokens(text, to_reply)
        return np.array(tokens or [self._tokenizer.eos_token_id or 0], np.int32)

    def tokenize(self, text: Prompt, max_length: int | None = None) -> tuple[np.ndarray, bool]:
        """Returns token ids, and whether the text's beginning was cut to make them fit. A chat awaits a reply."""
        max_length = max_length or self.max_length
        if not isinstance(text, str):
            tokens = self.chat_tokens(text, to_reply=True)
            return np.array(tokens[-max_length:], np.int32), len(tokens) > max_length
        tokens = self._tokens(text, truncation=True, max_length=max_length + 1)
        truncated = len(tokens) > max_length
        if truncated:
            tokens = self._tokens(text, truncation=True, max_length=max_length)
        # GPT-2 has no token at all for an empty text.
        return np.array(tokens or [self._tokenizer.eos_token_id or 0], np.int32), truncated

    def tokenize_pair(self, first: str, second: str) -> tuple[np.ndarray, np.ndarray, bool]:
        """Returns token ids, their types, and whether the longer text's beginning was cut to make them fit."""
        texts = [[text.encode(errors="replace").decode()] for text in (first, second)]  # in lists, or '' is dropped
        (encoding,) = self._tokenizer(*texts, truncation=True, max_length=self.max_length, **self._as_text).encodings
        return np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int32), bool(encoding.overflowing)

    def most_tokens(self, prompts: list[Prompt]) -> int:
        """Returns the length of the longest text, uncut. It is many times faster than `tokenize` on each."""
        chats = [each for each in prompts if not isinstance(each, str)]
        texts = [each for each in prompts if isinstance(each, str)]
        most = max((len(self.chat_tokens(chat, to_reply=True)) for chat in chats), default=0)
        tokenizer = self._tokenizer.backend_tokenizer
        tokenizer.encode_special_tokens = bool(self._as_text) or self._tokenizer.split_special_tokens
        tokenizer.no_truncation()  # transformers sets both anew for each call of its own
        tokenizer.no_padding()
        for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
            batch = [text.encode(errors="replace").decode() for text in texts[start : start + _TOKENIZED_AT_ONCE]]
            lengths = [len(encoding) for encoding in tokenizer.encode_batch_fast(batch)]
            most = max(most, *lengths)
        return most

    def plain_tokens(self, text: str) -> list[int]:
        """Tokenizes a text whole, and adds no special tokens."""
        return self._tokens(text, add_special_tokens=False)

    def chat_tokens(self, chat: Conversation, to_reply: bool) -> list[int]:
        if not self.has_chat_template:
            raise UserError(
                f"{self.name} has no chat template. Give it plain strings, bind Chat.template, or use a model that was "
                "tuned for chat."
            )
        if tokens := self._rendered_tokens(self.template.prompt(chat) if to_reply else self.template.whole(chat)):
            return tokens
        raise UserError(f"The chat template of {self.name} wrote nothing for {str(chat.messages)[:200]}.")

    def reply_tokens(self, prompt: Prompt, reply: Message) -> list[int]:
        """Tokenizes a reply as it reads after its prompt. In a chat, it runs to the template's end token."""
        if isinstance(prompt, str):
            text = reply["content"]
            before = self.plain_tokens(prompt)
            whole = self.plain_tokens(prompt + text)
        else:
            opening = self.template.prompt(prompt)
            text = self.template.reply(prompt, reply)
            before = self._rendered_tokens(opening)
            whole = self._rendered_tokens(opening + text)
        if whole[: len(before)] == before:
            tokens = whole[len(before) :]
        elif isinstance(prompt, str):  # a token spans the two
            tokens = self.plain_tokens(text)
        else:
            with self._within_a_text():
                tokens = self._rendered_tokens(text)
        ends = [index for index, token in enumerate(tokens) if token in self.end_tokens]
        return tokens[: ends[0] + 1] if ends else tokens

    def as_prompt(self, chat: Conversation) -> Prompt:
        """A model without a chat template reads a plain transcript, in which each message ends its line."""
        return chat if self.has_chat_template else self.template.prompt(chat).replace(BREAK, "")

    def spells_special_token(self, text: str) -> bool:
        return bool(self._as_text) and any(token in text for token in self.special_tokens)

    @property
    def has_chat_template(self) -> bool:
        return self.template.exists

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.name, self._tokenizer, self.special_tokens, self.chat)

    def detokenize(self, tokens: list[int], with_special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False)
        return str(text)

    @functools.cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """A model may name its end tokens in three places, and in each as a number or a list."""
        in_generation_config = self._files.settings(GENERATION_CONFIG).get("eos_token_id")
        named = tf.nest.flatten([self._config.eos_token_id, in_generation_config, self._tokenizer.eos_token_id])
        distinct = dict.fromkeys(named)
        return [token for token in distinct if token is not None and token in range(self._config.vocab_size)]

    def has_unknown_words(self, tokens: np.ndarray | list[int]) -> bool:
        return self._tokenizer.unk_token_id in tokens and self._tokenizer.unk_token_id != self._tokenizer.eos_token_id

    def _tokens(self, text: str, **options: Any) -> list[int]:
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        return list(self._tokenizer(text, verbose=False, **self._as_text, **options)["input_ids"])

    def _rendered_tokens(self, text: str) -> list[int]:
        """Only the template writes special tokens. A message that spells one is tokenized as text."""
        tokenize = functools.partial(self._tokenizer, add_special_tokens=False, verbose=False)
        if BREAK not in text:
            return list(tokenize(text, split_special_tokens=False)["input_ids"])
        pieces = [piece.replace(BREAK, "") for piece in self.template.spelling.split(text)]
        tokens = list(tokenize(pieces[0], split_special_tokens=True)["input_ids"])
        with self._within_a_text():
            for index, piece in enumerate(pieces[1:]):
                is_text = index % 2 == 1  # special tokens and texts come in turn
                tokens += tokenize(piece, split_special_tokens=is_text)["input_ids"]
        return tokens

    @contextlib.contextmanager
    def _within_a_text(self) -> Iterator[None]:
        """Keeps a tokenizer that puts a space before a text's first word from putting one before each piece."""
        splitter = self._tokenizer.backend_tokenizer.pre_tokenizer
        if getattr(splitter, "prepend_scheme", None) != "first":
            yield
            return
        splitter.prepend_scheme = "never"
        try:
            yield
        finally:
            splitter.prepend_scheme = "first"

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import transformers

        settings = self._files.settings("tokenizer_config.json")
        loader = transformers.AutoTokenizer
        options: dict[str, Any] = {"config": self._config, "trust_remote_code": False}
        is_list = isinstance(settings.get("extra_special_tokens"), list)
        is_version_5 = is_list or "backend" in settings or settings.get("tokenizer_class") == "TokenizersBackend"
        if is_version_5 or (self._files.runs_on_own_decoder and (self._files.folder / "tokenizer.json").exists()):
            # tokenizer.json says it all. Our version misreads version 5's settings, and its Llama needs sentencepiece.
            loader = transformers.PreTrainedTokenizerFast
            options = {"extra_special_tokens": {}} if is_list else {}
        try:
            with quiet_transformers():
                tokenizer = loader.from_pretrained(self._files.folder, truncation_side="left", **options)
        except Exception as error:  # the tokenizers library raises this very class
            raise UserError(f"{self._files.name} has no usable tokenizer; it needs a tokenizer.json: {error}") from None
        if self._llama:
            self._llama.apply_settings(tokenizer, settings)
        # Gemma 3's small models lack an embedding for their last special token, which stands for an image.
        needed_embeddings = len(tokenizer)
        if self._as_text:
            last_token = tokenizer.added_tokens_decoder.get(len(tokenizer) - 1)
            if last_token and last_token.special:
                needed_embeddings -= 1
        if needed_embeddings > self._config.vocab_size:
            raise UserError(
                f"{self._files.name} has {len(tokenizer)} tokens and only {self._config.vocab_size} embeddings."
            )
        if self.max_length <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"TransformerEncoder.max_length is {self.max_length}, which special tokens alone fill.")
        return tokenizer
