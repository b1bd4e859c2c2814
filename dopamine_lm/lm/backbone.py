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
from dopamine_lm.lm.families import Use, require_honoured
from dopamine_lm.lm.model_files import GENERATION_CONFIG, ModelFiles
from dopamine_lm.utils import legacy
from dopamine_lm.utils.scope import building

_LONGEST_DEFAULT = 512
_TOKENIZED_AT_ONCE = 1024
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
            self._config = _config_for(self._model_class, files)
        self.width: int = getattr(self._config, family.width_key)
        self.name, self.vocabulary_size = files.name, self._config.vocab_size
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

    def tokenize_pair(self, first: str, second: str) -> tuple[np.ndarray, np.ndarray, bool]:
        """Returns token ids, their types, and whether the longer text's beginning was cut to make them fit."""
        texts = [[text.encode(errors="replace").decode()] for text in (first, second)]  # in lists, or '' is dropped
        (encoding,) = self._tokenizer(*texts, truncation=True, max_length=self.max_length).encodings
        return np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int32), bool(encoding.overflowing)

    def most_tokens(self, texts: list[str]) -> int:
        """Returns the length of the longest text, uncut. It is many times faster than `tokenize` on each."""
        tokenizer, most = self._tokenizer.backend_tokenizer, 0
        tokenizer.no_truncation()  # transformers sets both anew for each call of its own
        tokenizer.no_padding()
        for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
            batch = [text.encode(errors="replace").decode() for text in texts[start : start + _TOKENIZED_AT_ONCE]]
            most = max(most, *map(len, tokenizer.encode_batch_fast(batch)))
        return most

    def plain_tokens(self, text: str) -> list[int]:
        """Without special tokens around it, and uncut."""
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def detokenize(self, tokens: list[int], with_special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False)
        return str(text)

    @functools.cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """A model may name them in three places, and in each as a number or a list."""
        named = (self._config.eos_token_id, self._files.settings(GENERATION_CONFIG).get("eos_token_id"))
        tokens = tf.nest.flatten([*named, self._tokenizer.eos_token_id])
        return [token for token in dict.fromkeys(tokens) if token is not None and token in range(self.vocabulary_size)]

    @property
    def token_embeddings(self) -> tf.Variable:
        return self.model.get_input_embeddings().embeddings

    def has_unknown_words(self, tokens: np.ndarray | list[int]) -> bool:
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
        name = self._files.name
        with building(), _computing_in(self._dtype_policy), _quiet_transformers():
            try:
                model, report = self._model_class.from_pretrained(
                    self._files.folder,
                    config=self._config,
                    use_safetensors=True,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that it reports them, for us to refuse
                )
            except (
                OSError,
                ValueError,
                safetensors.SafetensorError,
                tf.errors.InvalidArgumentError,
            ) as error:
                raise UserError(f"The weights of {name} cannot be loaded: {error}") from None
        # transformers would only warn, and use random ones.
        for key, found, wanted in report["mismatched_keys"]:
            # PyTorch stores a dense layer's kernel transposed.
            is_kernel = any(each.shape == wanted and each.name.endswith("kernel:0") for each in model.weights)
            wanted = tuple(wanted)[:: -1 if is_kernel and "/" not in key and "embed" not in key else 1]
            raise UserError(
                f"The weights of {name} cannot be loaded: the tensor {key} has the shape {tuple(found)}, "
                f"and its config.json needs {wanted}."
            )
        uses_all = self._files.use is Use.CLASSIFY
        if lacking := sorted(key for key in report["missing_keys"] if uses_all or _UNUSED not in key):
            raise UserError(
                f"The checkpoint of {name} lacks {len(lacking)} tensors that we use: {', '.join(lacking[:3])}"
            )
        return model

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import transformers

        settings, loader = self._files.settings("tokenizer_config.json"), transformers.AutoTokenizer
        options: dict[str, Any] = {"config": self._config, "trust_remote_code": False}
        is_list = isinstance(settings.get("extra_special_tokens"), list)
        if is_list or "backend" in settings or settings.get("tokenizer_class") == "TokenizersBackend":
            # Saved by transformers 5, whose tokenizer.json says it all, and whose settings our version misreads.
            loader, options = transformers.PreTrainedTokenizerFast, {"extra_special_tokens": {}} if is_list else {}
        try:
            with _quiet_transformers():
                tokenizer = loader.from_pretrained(self._files.folder, truncation_side="left", **options)
        except Exception as error:  # the tokenizers library raises this very class
            raise UserError(f"{self._files.name} has no usable tokenizer; it needs a tokenizer.json: {error}") from None
        if len(tokenizer) > self._config.vocab_size:
            raise UserError(
                f"{self._files.name} has {len(tokenizer)} tokens and only {self._config.vocab_size} embeddings."
            )
        if self.max_length <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"TransformerEncoder.max_length is {self.max_length}, which special tokens alone fill.")
        return tokenizer


def require_layers(backbone: Backbone, trainable_layers: int | str) -> int | None:
    """Returns how many top blocks learn, or None for the whole model."""
    if isinstance(trainable_layers, str):
        return None
    if trainable_layers > backbone.num_layers:
        raise UserError(
            f"TransformerEncoder.trainable_layers is {trainable_layers}, and {backbone.name} has {backbone.num_layers}."
        )
    return trainable_layers


def _config_for(model_class: Any, files: ModelFiles) -> Any:
    """Says in the terms of our version of transformers what config.json means to the current one."""
    entries, is_t5 = dict(files.config), files.config["model_type"] == "t5"
    if files.use is Use.GENERATE and is_t5:
        entries["is_decoder"] = False  # PyTorch overrides it for the encoder, and TensorFlow does not
        entries.setdefault("scale_decoder_outputs", entries.get("tie_word_embeddings") is not False)
        entries["tie_word_embeddings"] = not files.has_own_output_layer()
        in_generation_config = files.settings(GENERATION_CONFIG).get("decoder_start_token_id")
        starts = (entries.get("decoder_start_token_id"), in_generation_config, entries.get("pad_token_id"), 0)
        entries["decoder_start_token_id"] = next(token for token in starts if token is not None)
    elif files.use is Use.GENERATE and files.has_own_output_layer():
        legacy.refuse(f"{files.name} has an lm_head of its own (tie_word_embeddings), which we cannot read for GPT-2.")
    try:
        config = model_class.config_class.from_dict(entries)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"The config.json of {files.name} is not valid: {error}") from None
    require_honoured(files.name, config)
    return config


@contextlib.contextmanager
def _computing_in(dtype_policy: str) -> Iterator[None]:
    from tf_keras import mixed_precision

    outer = mixed_precision.global_policy()
    mixed_precision.set_global_policy(dtype_policy)
    try:
        yield
    finally:
        mixed_precision.set_global_policy(outer)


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
