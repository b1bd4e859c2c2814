"""A Hugging Face classifier as a ready-made reward function."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.errors import UserError, WarnOnce, warn
from dopamine_lm.lm.backbone import open_backbone, recorded_model
from dopamine_lm.lm.chats import Conversation, PlainPrompt, as_text
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.model_files import SENTIMENT_MODEL
from dopamine_lm.lm.truncation import configured_truncation
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.rewards.functions import separators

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

    needs_whole_batch = True  # and all the cores, so it is never sent to workers
    hides_variables = True  # from a part that holds it: they never change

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
        self._backbone = open_backbone(files, None, "float32")
        config = self._backbone.config
        _ = self._backbone.model  # a faulty checkpoint is refused now
        self._has_template = files.runs_on_own_decoder and self._backbone.tokenizer.has_chat_template
        labels = {name.lower(): index for index, name in config.id2label.items()}
        if label.lower() not in labels and config.num_labels > 1:
            raise UserError(f"ClassifierReward.label is {label!r}, and {model_name} has: {', '.join(labels)}.")
        if label.lower() not in (*labels, _DEFAULT_LABEL.lower()):
            warn(f"ClassifierReward.label has no effect: {model_name} has one output.")
        self._label = labels.get(label.lower(), 0)
        self._with_prompt = with_prompt
        reads_pairs = _is_trained_on_pairs(config) if as_pair is None else as_pair
        self._as_pair = with_prompt and reads_pairs
        could_be_cross_encoder = config.num_labels == 1 and not files.runs_on_own_decoder
        if with_prompt and as_pair is None and not self._as_pair and could_be_cross_encoder:
            warn(
                f"{model_name} does not say whether it was trained on pairs of texts, so it reads the prompt and the "
                "completion as one. Set ClassifierReward.as_pair to True or False."
            )
        self._scores = tf.function(self._score, [tf.TensorSpec([None, 2, None], tf.int32)], autograph=False)
        self._truncation = configured_truncation()
        self._warn_once = WarnOnce()

    def __call__(self, prompts: Sequence[PlainPrompt], completions: Sequence[PlainPrompt]) -> list[float]:
        return [scores[self._label] for scores in self.of_each_label(prompts, completions)]

    def of_each_label(self, prompts: Sequence[PlainPrompt], completions: Sequence[PlainPrompt]) -> list[list[float]]:
        """Returns for each completion the scores of all the model's labels, in the model's order."""
        inputs = [self._tokenize(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        most_tokens = max((each.shape[1] for each in inputs), default=1)
        rows_that_fit = self._backbone.footprint.rows_at_once(most_tokens)
        rows = max(1, min(_CLASSIFIED_AT_ONCE, rows_that_fit))
        scores = []
        for start in range(0, len(inputs), rows):
            batch = inputs[start : start + rows]
            longest = max(each.shape[1] for each in batch)
            padded = [np.pad(each, [(0, 0), (0, longest - each.shape[1])], constant_values=PADDING) for each in batch]
            with reporting_exhaustion("Lower Truncation.default_length, or use a smaller ClassifierReward.model_name."):
                scores += self._scores(np.stack(padded)).numpy().tolist()
        return scores

    def _tokenize(self, prompt: PlainPrompt, completion: PlainPrompt) -> np.ndarray:
        """Returns [2, length]: the token ids, and their types."""
        tokenizer = self._backbone.tokenizer
        limit = self._backbone.max_length
        lost_part = "beginning"
        if self._as_pair:
            tokens, types, truncated = tokenizer.tokenize_pair(as_text(prompt), as_text(completion))
        elif self._has_template and self._with_prompt and isinstance(prompt, list) and isinstance(completion, list):
            tokens, truncated = self._truncation.fitted(
                tokenizer, Conversation(prompt + completion), limit, to_reply=False
            )
            lost_part = self._truncation.lost_part
            types = np.zeros_like(tokens)
        else:
            text = _joined(prompt, as_text(completion)) if self._with_prompt else as_text(completion)
            tokens, truncated = tokenizer.tokenize(text)
            types = np.zeros_like(tokens)
        if truncated:
            fate = f"ClassifierReward reads {limit} tokens, and a longer text loses its {lost_part}."
            self._warn_once(f"{fate} {self._backbone.limit.reason}")
        return np.stack([tokens, types])

    def _score(self, inputs: tf.Tensor) -> tf.Tensor:
        config = self._backbone.config
        mask = tf.cast(inputs[:, 0] != PADDING, tf.int32)
        tokens, types = tf.unstack(tf.maximum(inputs, 0), axis=1)
        logits = self._backbone.class_logits(tokens, types, mask)
        if config.problem_type == "multi_label_classification":
            return tf.sigmoid(logits)
        is_regression = config.problem_type == "regression" or logits.shape[1] == 1
        return logits if is_regression else tf.nn.softmax(logits)


def _is_trained_on_pairs(config: Any) -> bool:
    """sentence-transformers marks its cross-encoders, in one of two ways. Entailment shows in the labels."""
    is_cross_encoder = {"sbert_ce_default_activation_function", "sentence_transformers"} & config.to_dict().keys()
    return bool(is_cross_encoder) or "entailment" in map(str.lower, config.id2label.values())


def _joined(prompt: PlainPrompt, completion: str) -> str:
    if not isinstance(prompt, str):
        return f"{as_text(prompt)}\n{completion}"
    # Only the tokenizer that wrote a completion knows whether it goes on with the prompt's last word.
    begins_a_word = completion[:1].isalnum() and bool(prompt[-1:].strip())
    likeliest = " " if begins_a_word else ""
    separator = separators.get().get((prompt, completion), likeliest)
    return prompt + separator + completion
