"""Runs a frozen model on many texts, in batches that waste little on padding."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.backbone import Backbone
from dopamine_lm.utils.compiled import Compiled, reporting_exhaustion
from dopamine_lm.utils.padding import PADDING

_MOST_TOKENS = 2048  # in a batch, which bounds its memory
_MOST_PADDING = 64  # tokens in a batch; more would cost more than another call does
# XLA can be much faster, but takes seconds for each shape. So it gets only short texts, in a few shapes.
_COMPILED_ROWS = 8
_COMPILED_LENGTHS = range(4, 65, 4)


class InBatches:
    """Wraps a function of padded token ids, [batch, length], so that it maps a list of texts to a list of rows.

    The batches, and which of them XLA runs, follow from the texts' lengths alone. So a run's last bits repeat.
    """

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor], backbone: Backbone) -> None:
        self._function = tf.function(function, [tf.TensorSpec([None, None], tf.int32)], autograph=False)
        self._compiled = Compiled(lambda tokens: [function(tokens)], jit_compile=True)
        # Padding must not pass the model's positions. Our own decoder's many blocks would take long to compile.
        fitting = [length for length in _COMPILED_LENGTHS if length <= backbone.max_length]
        self._longest_compiled = -1 if backbone.files.runs_on_own_decoder else max(fitting, default=-1)

    def __call__(self, texts: list[str], tokens: list[np.ndarray]) -> list[np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        for indices in _batches_by_length([len(each) for each in tokens]):
            with reporting_exhaustion("Lower TransformerEncoder.max_length, or use a smaller model."):
                outputs.update(zip(indices, self._rows([tokens[index] for index in indices]), strict=True))
        for index, text in enumerate(texts):
            if not np.isfinite(outputs[index]).all():
                raise UserError(
                    f"The transformer gave NaN or infinity for {text[:80]!r}. "
                    "Set TransformerEncoder.dtype_policy to 'mixed_bfloat16' or 'float32'."
                )
        return [outputs[index] for index in range(len(texts))]

    def _rows(self, tokens: list[np.ndarray]) -> list[np.ndarray]:
        """Runs one batch, whose longest text is first."""
        rows: list[np.ndarray] = []
        while len(tokens) >= _COMPILED_ROWS and len(tokens[0]) <= self._longest_compiled:
            length = next(length for length in _COMPILED_LENGTHS if length >= len(tokens[0]))
            rows.extend(self._compiled(_padded(tokens[:_COMPILED_ROWS], length))[0])
            tokens = tokens[_COMPILED_ROWS:]
        if tokens:
            rows.extend(self._function(_padded(tokens, len(tokens[0]))).numpy())
        return rows


def _padded(tokens: list[np.ndarray], length: int) -> np.ndarray:
    batch = np.full((len(tokens), length), PADDING, np.int32)
    for row, each in zip(batch, tokens, strict=True):
        row[: len(each)] = each
    return batch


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
