"""Runs a frozen model on many texts, in batches that waste little on padding."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING

_MOST_TOKENS = 2048  # in a batch, which bounds its memory
_MOST_PADDING = 64  # tokens in a batch; more would cost more than another call does


class InBatches:
    """Wraps a function of padded token ids, [batch, length], so that it maps a list of texts to a list of rows."""

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self._function = tf.function(function, [tf.TensorSpec([None, None], tf.int32)], autograph=False)

    def __call__(self, texts: list[str], tokens: list[np.ndarray]) -> list[np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        for indices in _batches_by_length([len(each) for each in tokens]):
            longest = len(tokens[indices[0]])
            batch = np.full((len(indices), longest), PADDING, np.int32)
            for row, index in zip(batch, indices, strict=True):
                row[: len(tokens[index])] = tokens[index]
            with reporting_exhaustion("Lower TransformerEncoder.max_length, or use a smaller model."):
                outputs.update(zip(indices, self._function(batch).numpy(), strict=True))
        for index, text in enumerate(texts):
            if not np.isfinite(outputs[index]).all():
                raise UserError(
                    f"The transformer gave NaN or infinity for {text[:80]!r}. "
                    "Set TransformerEncoder.dtype_policy to 'mixed_bfloat16' or 'float32'."
                )
        return [outputs[index] for index in range(len(texts))]


def _batches_by_length(lengths: list[int]) -> list[list[int]]:
    """Groups the indices of texts of about one length. Each batch begins with its longest."""
    batches: list[list[int]] = []
    width = 0
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        if batches and padding <= _MOST_PADDING and (len(batches[-1]) + 1) * width <= _MOST_TOKENS:
            batches[-1].append(index)
        else:
            batches.append([index])
            width = lengths[index]
            padding = 0
    return batches
