"""Samples many tokens in one call of TensorFlow. Python then reads their text, to find the stop strings."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.endings import Endings
from dopamine_lm.writing.decoding import Completion, Request

Step = Callable[[tf.Tensor, Any], tuple[list[tf.Tensor], Any]]


def tokens_per_call(endings: Endings) -> int:
    """Tokens after a stop string are wasted, and a signal is heard only between calls."""
    return 8 if endings.has_stop_strings else 32


def token_loop(
    step: Step, dtypes: Sequence[tf.DType], endings: Endings, span: tf.Tensor, done: tf.Tensor, state: Any
) -> Any:
    """Writes the tokens from `span[0]` up to `span[1]`, or until every row is `done`, [B].

    `step(index, state)` returns the token's records, of which the first is the [B] tokens, and the next state.
    This returns how many tokens were written, the records with time first, and the last state.
    """

    def body(count: tf.Tensor, done: tf.Tensor, arrays: list[tf.TensorArray], state: Any) -> tuple[Any, ...]:
        records, after = step(span[0] + count, state)
        done |= tf.reduce_any(records[0][:, None] == tf.constant(endings.final_tokens, tf.int32), axis=1)
        arrays = [array.write(count, record) for array, record in zip(arrays, records, strict=True)]
        return count + 1, done, arrays, tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, state)

    count, _, arrays, state = tf.while_loop(
        lambda count, done, *_: (span[0] + count < span[1]) & ~tf.reduce_all(done),
        body,
        (0, done, [tf.TensorArray(dtype, tokens_per_call(endings)) for dtype in dtypes], state),
        parallel_iterations=1,
    )
    return count, [array.stack() for array in arrays], state


class Writer:
    """Adds tokens to the completions of a batch, each until it ends."""

    def __init__(self, batch: list[Completion], rows: int, endings: Endings, request: Request) -> None:
        self._unfinished, self._rows, self._endings, self._request = dict(enumerate(batch)), rows, endings, request
        self._index = 0

    def take(self, records: Sequence[np.ndarray]) -> Iterator[tuple[Completion, list[Any]]]:
        """Takes one token's records, and yields each completion that got the token with its own row of them."""
        self._index += 1
        for row, completion in list(self._unfinished.items()):
            yield completion, [record[row] for record in records]
            completion.tokens.append(int(records[0][row]))
            completion.text, has_ended = self._endings.read(completion.tokens)
            if has_ended:
                del self._unfinished[row]

    def take_all(self, loop: Callable[..., Any], state: Any) -> Iterator[tuple[Completion, list[Any]]]:
        """`loop(span, done, state)` is a `token_loop`."""
        while self._unfinished and self._index < self._request.max_new_tokens:
            self._request.before_step()
            span = [self._index, min(self._index + tokens_per_call(self._endings), self._request.max_new_tokens)]
            done = [row not in self._unfinished for row in range(self._rows)]
            count, records, state = loop(tf.constant(span), tf.constant(done), state)
            for own in zip(*(record.numpy()[: int(count)] for record in records), strict=True):
                yield from self.take(own)
