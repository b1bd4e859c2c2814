"""A Hugging Face classifier as a ready-made reward function."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.backbone import Backbone, forward
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import SENTIMENT_MODEL
from dopamine_lm.lm.recorded import recorded_model
from dopamine_lm.tasks.rewards import separators
from dopamine_lm.utils import legacy
from dopamine_lm.utils.padding import PADDING

_CLASSIFIED_AT_ONCE = 16
_DEFAULT_LABEL = "POSITIVE"


@configurable()
class ClassifierReward:
    """The probability that a Hugging Face classifier gives to one label, or a regression model's output as it is.

    Args:
        label: in any letter case.
        with_prompt: whether it reads the prompt before the completion.
        as_pair: whether it reads them as two segments. None says yes for cross-encoders and entailment models.
    """

    def __init__(
        self,
        model_name: str | os.PathLike = SENTIMENT_MODEL,
        label: str = _DEFAULT_LABEL,
        with_prompt: bool = True,
        revision: str | None = None,
        as_pair: bool | None = None,
    ) -> None:
        if as_pair and not with_prompt:
            raise UserError("ClassifierReward.as_pair needs with_prompt = True.")
        files = recorded_model("ClassifierReward", model_name, revision, Use.CLASSIFY)
        self._backbone = Backbone(files, None, "float32")
        config = self._backbone.model.config
        labels = {name.lower(): index for index, name in config.id2label.items()}
        if label.lower() not in labels and config.num_labels > 1:
            raise UserError(f"ClassifierReward.label is {label!r}, and {model_name} has: {', '.join(labels)}.")
        if label.lower() not in (*labels, _DEFAULT_LABEL.lower()):
            warn(f"ClassifierReward.label has no effect: {model_name} has one output.")
        self._label, self._with_prompt = labels.get(label.lower(), 0), with_prompt
        self._as_pair = with_prompt and (_is_trained_on_pairs(config) if as_pair is None else as_pair)
        if with_prompt and as_pair is None and not self._as_pair and config.num_labels == 1:
            warn(
                f"{model_name} does not say whether it was trained on pairs of texts, so it reads the prompt and the "
                "completion as one. Set ClassifierReward.as_pair to True or False."
            )
        if legacy.format_1.get():
            warn("ClassifierReward may score otherwise than when this run began. docs/run_folder.md says when.")
        self._scores = tf.function(self._score, [tf.TensorSpec([None, 2, None], tf.int32)], autograph=False)
        self._has_warned = False

    def __call__(self, prompts: Sequence[str], completions: Sequence[str]) -> list[float]:
        inputs, scores = [self._tokenize(*texts) for texts in zip(prompts, completions, strict=True)], []
        for start in range(0, len(inputs), _CLASSIFIED_AT_ONCE):
            batch = inputs[start : start + _CLASSIFIED_AT_ONCE]
            longest = max(each.shape[1] for each in batch)
            padded = [np.pad(each, [(0, 0), (0, longest - each.shape[1])], constant_values=PADDING) for each in batch]
            scores += self._scores(np.stack(padded)).numpy().tolist()
        return scores

    def _tokenize(self, prompt: str, completion: str) -> np.ndarray:
        """Returns [2, length]: the token ids, and their types."""
        if self._as_pair:
            tokens, types, truncated = self._backbone.tokenizer.tokenize_pair(prompt, completion)
        else:
            text = _joined(prompt, completion) if self._with_prompt else completion
            tokens, truncated = self._backbone.tokenizer.tokenize(text)
            types = np.zeros_like(tokens)
        if truncated and not self._has_warned:
            self._has_warned = True
            warn(f"ClassifierReward reads {self._backbone.max_length} tokens, and a longer text loses its beginning.")
        return np.stack([tokens, types])

    def _score(self, inputs: tf.Tensor) -> tf.Tensor:
        model, mask = self._backbone.model, tf.cast(inputs[:, 0] != PADDING, tf.int32)
        tokens, types = tf.unstack(tf.maximum(inputs, 0), axis=1)
        segments = {"token_type_ids": types} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
        logits = forward(model, input_ids=tokens, attention_mask=mask, **segments).logits
        if model.config.problem_type == "multi_label_classification":
            return tf.sigmoid(logits[:, self._label])
        is_regression = model.config.problem_type == "regression" or logits.shape[1] == 1
        return (logits if is_regression else tf.nn.softmax(logits))[:, self._label]


def _is_trained_on_pairs(config: Any) -> bool:
    """sentence-transformers marks its cross-encoders, in one of two ways. Entailment shows in the labels."""
    is_cross_encoder = {"sbert_ce_default_activation_function", "sentence_transformers"} & config.to_dict().keys()
    return bool(is_cross_encoder) or "entailment" in map(str.lower, config.id2label.values())


def _joined(prompt: str, completion: str) -> str:
    # Only the tokenizer that wrote a completion knows whether it goes on with the prompt's last word.
    begins_a_word = completion[:1].isalnum() and bool(prompt[-1:].strip())
    return prompt + separators.get().get((prompt, completion), " " * begins_a_word) + completion
