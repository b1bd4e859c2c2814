"""A pretrained Hugging Face model behind a small interface: tokens in, hidden states and variables out."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.networks.model_files import ModelFiles, Use
from dopamine_lm.networks.scope import building

_LONGEST_DEFAULT = 512
_UNUSED = "pooler"  # a layer of the BERT families, which many checkpoints lack


class Backbone:
    """The weights load on first use, so the target network of a frozen encoder never holds a copy."""

    def __init__(self, files: ModelFiles, max_length: int | None, dtype_policy: str) -> None:
        import transformers  # it takes seconds, which a run without text should not pay

        family = files.family
        if dtype_policy == "mixed_float16" and not family.bears_float16:
            raise UserError(
                f"{files.name} overflows in float16. Set TransformerEncoder.dtype_policy = 'mixed_bfloat16'."
            )
        self._files, self._dtype_policy = files, dtype_policy
        with _quiet_transformers():
            self._model_class = getattr(transformers, family.model_classes[files.use])
        self._config = self._model_class.config_class.from_dict(files.config)
        self.width: int = getattr(self._config, family.width_key)
        self.name, self.vocabulary_size, self.end_token = files.name, self._config.vocab_size, self._config.eos_token_id
        # Of a model that generates from an encoder's states, the layers that count are the decoder's.
        self.has_encoder = files.use is Use.GENERATE and "num_decoder_layers" in self._config.to_dict()
        self.num_layers: int = getattr(self._config, "num_decoder_layers" if self.has_encoder else family.layers_key)
        self.max_length = max_length or _LONGEST_DEFAULT
        if family.positions_key:
            # Checked here, because XLA and GPUs read past the position table in silence.
            limit = getattr(self._config, family.positions_key) - family.reserved_positions
            if max_length and max_length > limit:
                raise UserError(
                    f"TransformerEncoder.max_length is {max_length}, and {files.name} reads {limit} tokens at most."
                )
            self.max_length = min(self.max_length, limit)

    def tokenize(self, text: str, max_length: int | None = None) -> tuple[np.ndarray, bool]:
        """Returns token ids, and whether the text's beginning was cut to make them fit."""
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        max_length = max_length or self.max_length
        tokens = self._tokenizer(text, truncation=True, max_length=max_length + 1)["input_ids"]
        truncated = len(tokens) > max_length
        if truncated:
            tokens = self._tokenizer(text, truncation=True, max_length=max_length)["input_ids"]
        # GPT-2 has no token at all for an empty text.
        return np.array(tokens or [self._tokenizer.eos_token_id or 0], np.int32), truncated

    def plain_tokens(self, text: str) -> list[int]:
        """Without special tokens around it, and uncut."""
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    @property
    def token_embeddings(self) -> tf.Variable:
        return self.model.get_input_embeddings().embeddings

    def has_unknown_words(self, tokens: np.ndarray) -> bool:
        return self._tokenizer.unk_token_id in tokens and self._tokenizer.unk_token_id != self._tokenizer.eos_token_id

    def hidden_states(self, tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Maps [batch, length] to float32 [batch, length, width]. Padding goes on the right."""
        # Dropout stays off: its randomness is stateful, so no checkpoint could restore it.
        outputs = forward(self.model, input_ids=tokens, attention_mask=tf.cast(mask, tf.int32), training=False)
        return tf.cast(outputs.last_hidden_state, tf.float32)

    def top_variables(self, layers: int | None) -> dict[str, tf.Variable]:
        """Returns the variables of the last `layers` blocks, or for None every one, embeddings included."""
        family = self._files.family
        chosen = {}
        for variable in self.model.weights:
            name = variable.name.split("/", 1)[1].removesuffix(":0")  # the model's own name has a counter
            if _UNUSED in name or (self.has_encoder and layers is not None and not name.startswith("decoder/")):
                continue
            block = re.search(rf"{re.escape(family.block_prefix)}(\d+)/", name)
            after_last_block = family.final_norm is not None and f"/{family.final_norm}/" in name
            if layers is None or after_last_block or (block and int(block[1]) >= self.num_layers - layers):
                chosen[name] = variable
        return chosen

    @functools.cached_property
    def model(self) -> Any:
        from tf_keras.src.mixed_precision.policy import Policy, policy_scope

        name = self._files.name
        with building(), policy_scope(Policy(self._dtype_policy)), _quiet_transformers():
            try:
                model, report = self._model_class.from_pretrained(
                    self._files.folder,
                    config=self._config,
                    use_safetensors=True,
                    output_loading_info=True,
                )
            except (
                OSError,
                ValueError,
                safetensors.SafetensorError,
                tf.errors.InvalidArgumentError,
            ) as error:
                raise UserError(f"The weights of {name} cannot be loaded: {error}") from None
        # transformers would only warn, and use random ones.
        uses_all = self._files.use is Use.CLASSIFY
        if lacking := sorted(key for key in report["missing_keys"] if uses_all or _UNUSED not in key):
            raise UserError(
                f"The checkpoint of {name} lacks {len(lacking)} tensors that we use: {', '.join(lacking[:3])}"
            )
        return model

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import transformers

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._files.folder, config=self._config, trust_remote_code=False, truncation_side="left"
            )
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise UserError(f"{self._files.name} has no usable tokenizer; it needs a tokenizer.json: {error}") from None
        if len(tokenizer) > self._config.vocab_size:
            raise UserError(
                f"{self._files.name} has {len(tokenizer)} tokens and only {self._config.vocab_size} embeddings."
            )
        if self.max_length <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"TransformerEncoder.max_length is {self.max_length}, which special tokens alone fill.")
        return tokenizer


def forward(layer: Any, **inputs: Any) -> Any:
    """Calls a layer of transformers. tf_keras would first spend seconds rewriting its source with AutoGraph."""
    return tf.autograph.experimental.do_not_convert(layer.__call__)(**inputs, return_dict=True)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides its pages about tensors that we do not use. We check for missing ones ourselves."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The initializer .* is unseeded")  # T5's, whose values the file replaces
            yield
    finally:
        logging.set_verbosity(verbosity)
