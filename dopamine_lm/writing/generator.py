"""The one loop over tokens. TensorFlow writes many in a call, and Python reads their text to find the stop strings.

B is the number of rows in a batch.
"""

import abc
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.utils.padding import PADDING, bucket
from dopamine_lm.writing.decoding import Completion, Request

_SHORTEST_PROMPT = 8
_NARROWS_AFTER = 32  # tokens. Each count of rows is compiled, which shorter replies would not repay.

Records = Sequence[tf.Tensor]  # what is kept of one token in every row. The first is the [B] tokens.
Carry = Any  # the tensors that pass from one token to the next, such as the model's cache


class Begun(NamedTuple):
    """A batch whose prompts have been read."""

    rows: int  # B
    loop: Callable[[tf.Tensor, tf.Tensor, Carry], tuple]  # `Generator.token_loop`, with its `step` given
    carry: Carry
    first: Records = ()  # those of the first token, if reading the prompts has chosen it
    can_narrow: bool = False  # whether every tensor of the carry is [B, ...], and the loop takes any B


class Generator(abc.ABC):
    """Writes completions token by token. A subclass says how the next token is chosen."""

    def __init__(self, endings: Endings) -> None:
        self.endings = endings
        # Tokens after a stop string are wasted, and a signal is heard only between calls.
        self._tokens_per_call = 8 if endings.has_stop_strings else 32

    def write(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> None:
        """Adds tokens to each completion until it ends, with the noise of its own generator."""
        rows, loop, carry, first, can_narrow = self._begin(batch, rngs, request)
        unfinished = dict(enumerate(batch))  # by row
        written = 0
        if first:
            self._add_token(unfinished, [record.numpy() for record in first], request)
            written = 1
        while unfinished and written < request.max_new_tokens:
            request.before_step()
            needed = bucket(len(unfinished), 1)
            if can_narrow and needed < rows and written >= _NARROWS_AFTER:
                rows = needed
                carry = _only_rows(carry, np.resize(list(unfinished), rows))
                unfinished = dict(enumerate(unfinished.values()))
            span = tf.constant([written, min(written + self._tokens_per_call, request.max_new_tokens)])
            done = tf.constant([row not in unfinished for row in range(rows)])
            count, records, carry = loop(span, done, carry)
            arrays = [record.numpy() for record in records]
            for index in range(int(count)):
                self._add_token(unfinished, [array[index] for array in arrays], request)
            written += int(count)

    def token_loop(
        self,
        step: Callable[[tf.Tensor, Carry], tuple[Records, Carry]],
        dtypes: Sequence[tf.DType],
        span: tf.Tensor,
        done: tf.Tensor,
        carry: Carry,
    ) -> tuple[tf.Tensor, list[tf.Tensor], Carry]:
        """In a graph, writes the tokens from `span[0]` up to `span[1]`, or until every row is `done`, [B].

        `step(index, carry)` chooses one token. This returns how many it wrote, their records with time first, and
        the last carry.
        """
        final_tokens = tf.constant(self.endings.final_tokens, tf.int32)

        def goes_on(count: tf.Tensor, done: tf.Tensor, *others: object) -> tf.Tensor:
            return (span[0] + count < span[1]) & ~tf.reduce_all(done)

        def body(count: tf.Tensor, done: tf.Tensor, arrays: list[tf.TensorArray], carry: Carry) -> tuple:
            records, after = step(span[0] + count, carry)
            done |= tf.reduce_any(records[0][:, None] == final_tokens, axis=1)
            arrays = [array.write(count, record) for array, record in zip(arrays, records, strict=True)]
            after = tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), after, carry)
            return count + 1, done, arrays, after

        empty = [tf.TensorArray(dtype, self._tokens_per_call) for dtype in dtypes]
        count, _, arrays, carry = tf.while_loop(goes_on, body, (0, done, empty, carry), parallel_iterations=1)
        return count, [array.stack() for array in arrays], carry

    @abc.abstractmethod
    def _begin(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> Begun:
        """Reads the prompts."""

    @abc.abstractmethod
    def _keep(self, completion: Completion, records: Sequence[np.ndarray], request: Request) -> None:
        """Takes in the completion's own row of a token's records, before it gets that token."""

    def _add_token(self, unfinished: dict[int, Completion], records: Sequence[np.ndarray], request: Request) -> None:
        for row, completion in list(unfinished.items()):
            self._keep(completion, [record[row] for record in records], request)
            completion.tokens.append(int(records[0][row]))
            if completion.logged is None:
                ending = self.endings.read(completion.tokens, completion.sampling.stop_strings)
                completion.text, completion.has_ended, completion.stop = ending
            else:
                completion.has_ended = len(completion.tokens) == len(completion.logged)
            if completion.has_ended or len(completion.tokens) == completion.sampling.max_tokens:
                del unfinished[row]


def _only_rows(carry: Carry, rows: np.ndarray) -> Carry:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), carry)


def batches(model: LanguageModel, completions: Sequence[Completion], size: int) -> Iterator[tuple[list[int], int]]:
    """Yields the indices of prompts of one padded length, and their batch's rows: `size`, if the memory allows."""
    by_length = collections.defaultdict(list)
    for index, completion in enumerate(completions):
        by_length[padded_length(len(completion.prompt))].append(index)
    for length, alike in by_length.items():
        rows = model.rows_at_once(length, size)
        for start in range(0, len(alike), rows):
            yield alike[start : start + rows], rows


def padded_length(length: int) -> int:
    return bucket(length, _SHORTEST_PROMPT)  # padding takes no position, so this may exceed the model's limit


def padded_left(tokens: np.ndarray, length: int) -> np.ndarray:
    return np.pad(tokens, (length - len(tokens), 0), constant_values=PADDING)


def padded_prompts(batch: Sequence[Completion], rows: int, length: int) -> np.ndarray:
    """Returns [rows, length]. The rows past the batch's end have its prompts again."""
    return np.stack([padded_left(batch[row % len(batch)].prompt, length) for row in range(rows)])


def require_finite_logits(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise UserError("The model gave NaN or infinity. Check its weights, and TransformerEncoder.dtype_policy.")
