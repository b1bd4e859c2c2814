"""Calls the user's reward functions and checks what they return; a classifier as a ready-made one."""

import inspect
import math
import numbers
import os
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.errors import EnvironmentCrash, UserError
from dopamine_lm.generation.prompts import Row
from dopamine_lm.networks.backbone import Backbone, forward
from dopamine_lm.networks.model_files import SENTIMENT_MODEL, Use
from dopamine_lm.networks.transformer import recorded_model
from dopamine_lm.replay.texts import PADDING

_CLASSIFIED_AT_ONCE = 16
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@configurable()
class ClassifierReward:
    """The probability that a Hugging Face classifier gives to one label, or a model's one output as it is.

    Args:
        label: in any letter case.
        with_prompt: whether it reads the prompt before the completion.
    """

    def __init__(
        self,
        model_name: str | os.PathLike = SENTIMENT_MODEL,
        label: str = "POSITIVE",
        with_prompt: bool = True,
        revision: str | None = None,
    ) -> None:
        self._backbone = Backbone(
            recorded_model("ClassifierReward", model_name, revision, Use.CLASSIFY), None, "float32"
        )
        labels = {name.lower(): index for index, name in self._backbone.model.config.id2label.items()}
        if len(labels) > 1 and label.lower() not in labels:
            raise UserError(f"ClassifierReward.label is {label!r}, and {model_name} has: {', '.join(labels)}.")
        self._label, self._with_prompt = labels.get(label.lower(), 0), with_prompt
        self._scores = tf.function(self._score, [tf.TensorSpec([None, None], tf.int32)], autograph=False)

    def __call__(self, prompts: Sequence[str], completions: Sequence[str]) -> list[float]:
        texts = map(_joined, prompts, completions) if self._with_prompt else completions
        tokenized, scores = [self._backbone.tokenize(text)[0] for text in texts], []
        for start in range(0, len(tokenized), _CLASSIFIED_AT_ONCE):
            batch = tokenized[start : start + _CLASSIFIED_AT_ONCE]
            longest = max(map(len, batch))
            padded = [np.pad(tokens, (0, longest - len(tokens)), constant_values=PADDING) for tokens in batch]
            scores += self._scores(np.stack(padded)).numpy().tolist()
        return scores

    def _score(self, tokens: tf.Tensor) -> tf.Tensor:
        mask = tf.cast(tokens != PADDING, tf.int32)
        logits = forward(self._backbone.model, input_ids=tf.maximum(tokens, 0), attention_mask=mask).logits
        return (tf.nn.softmax(logits) if logits.shape[1] > 1 else logits)[:, self._label]


class Reward:
    """One function, or a weighted sum given as (weight, function) pairs."""

    def __init__(self, reward_fn: Any, columns: Sequence[str]) -> None:
        pairs = reward_fn if isinstance(reward_fn, list | tuple) and reward_fn else [(1.0, reward_fn)]
        for pair in pairs:
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            if not (is_pair and isinstance(pair[0], numbers.Real) and math.isfinite(pair[0]) and callable(pair[1])):
                raise UserError(
                    "reward_fn must be a function of prompts and completions, or a list of (weight, function) pairs, "
                    f"not {reprlib.repr(reward_fn)}."
                )
        self._terms = [(weight, _Term(each() if inspect.isclass(each) else each, columns)) for weight, each in pairs]

    def __call__(self, rows: Sequence[Row], completions: Sequence[str]) -> list[float]:
        return list(np.sum([weight * term(rows, completions) for weight, term in self._terms], axis=0).tolist())


class _Term:
    def __init__(self, function: Any, columns: Sequence[str]) -> None:
        self._function = function
        self._name = f"The reward function {getattr(function, '__name__', type(function).__name__)}"
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        first_two = [each.name for each in parameters[:2] if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._keywords = {
            keyword: column
            for column in columns
            if (keyword := _as_keyword(column, signature)) not in first_two
            and (takes_any or keyword in signature.parameters)
        }
        self._columns = columns

    def __call__(self, rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        extras = {keyword: [row.get(column) for row in rows] for keyword, column in self._keywords.items()}
        try:
            result = self._function([row["prompt"] for row in rows], list(completions), **extras)
        except Exception as error:
            if isinstance(error, TypeError) and "positional argument" in str(error):
                raise UserError(
                    f"{self._name} must take prompts, completions, and any of the prompts' other columns "
                    f"({', '.join(self._columns) or 'there are none'}): {str(error).splitlines()[0]}."
                ) from None
            raise EnvironmentCrash(f"{self._name} raised {error!r}") from error
        return self._checked(result, rows, completions)

    def _checked(self, result: Any, rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
        try:
            values = np.asarray(list(result) if isinstance(result, Iterator) else result)
        except (ValueError, TypeError):
            values = np.asarray(None)
        if values.dtype.kind not in "biuf" or values.ndim == 0:
            raise UserError(f"{self._name} must return a list of numbers, and returned {reprlib.repr(result)}.")
        if values.shape not in ((len(rows),), (len(rows), 1)):
            given = f"{len(values)} rewards" if values.ndim == 1 else f"the shape {values.shape}"
            raise UserError(f"{self._name} returned the wrong length: {given} for {len(rows)} completions.")
        values = values.astype(np.float64).ravel()
        for index in np.flatnonzero(~(np.abs(values) <= _LARGEST_FLOAT32)).tolist():
            raise UserError(
                f"{self._name} returned {'NaN' if np.isnan(values[index]) else values[index]} for the prompt "
                f"{reprlib.repr(rows[index]['prompt'])} and the completion {completions[index]!r}."
            )
        return values


def _as_keyword(column: str, signature: inspect.Signature) -> str:
    """A column `Target Word` reaches a parameter `target_word`."""
    plain = "_".join(column.lower().split())
    return plain if plain in signature.parameters and column not in signature.parameters else column


def _joined(prompt: str, completion: str) -> str:
    # A causal model's first word brings its own space, and T5's does not.
    return prompt + (" " if completion[:1].isalnum() and not prompt[-1:].isalnum() else "") + completion
