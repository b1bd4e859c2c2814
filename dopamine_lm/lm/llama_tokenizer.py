"""Splits text as transformers 5 does for Llama's SentencePiece vocabularies."""

import dataclasses
from typing import Any

from dopamine_lm.config.parts import configurable
from dopamine_lm.lm.model_files import ModelFiles


@configurable()
@dataclasses.dataclass
class LlamaTokenizer:
    """An older tokenizer.json puts a space after each special token, even if the tokenizer's settings say otherwise.

    Args:
        as_saved: whether to follow tokenizer.json all the same.
    """

    as_saved: bool = False

    def apply_settings(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        """Makes a fast tokenizer follow `legacy` and `add_prefix_space` in its tokenizer_config.json."""
        from tokenizers import decoders, pre_tokenizers

        backend = tokenizer.backend_tokenizer
        if self.as_saved or not getattr(backend.model, "byte_fallback", False):  # some name this class for GPT-2's kind
            return
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        else:
            scheme = "always" if settings.get("legacy") else "first"
            steps.append(decoders.Strip(" ", left=1))
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(steps)


def has_llama_tokenizer(files: ModelFiles) -> bool:
    """Mistral's and Qwen's folders may name this class too, and transformers 5 reads their tokenizer.json as it is."""
    if files.config["model_type"] != "llama":
        return False
    return files.settings("tokenizer_config.json").get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
