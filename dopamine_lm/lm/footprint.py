"""Estimates how long a text the memory holds. Attention keeps a score for each pair of tokens, so that grows fast.

The estimates depend on the device's whole memory and not on what is free, so a run repeats.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from dopamine_lm.utils.devices import device_bytes
from dopamine_lm.utils.padding import bucket, close_bucket

LESS_TEXT = "Lower Runner.num_envs or TransformerEncoder.max_length."  # the advice where memory runs out all the same

_SHORTEST = 512  # no estimate is below this
_FLOAT_BYTES = 4
_SCORE_COPIES = 3  # of one block's scores, while they are masked and normalized
_CACHE_COPIES = 3  # of the keys and values: as they were read, with room for new tokens, and in the token loop
_BLOCK_STATES = 24  # how many vectors of the model's width a block makes for a token


class Update(NamedTuple):
    """The sizes of an update that passes through the model."""

    batch_size: int
    blocks: int  # that it keeps the activations of
    logit_copies: int  # how many rows of the vocabulary's size it makes for a written token


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The sizes of a model that decide how much memory a text takes."""

    weight_bytes: int
    blocks: int
    width: int
    heads: int
    key_width: int  # of all the key heads together
    vocabulary_size: int

    def longest_read(self) -> int:
        """Returns the most tokens of a text that is read alone."""
        return _longest(lambda length: self.rows_at_once(length) > 0)

    def rows_at_once(self, length: int) -> int:
        """Returns how many texts of this length can be read in a batch: a power of two, or 0."""
        length = bucket(length, 1)
        cache = _CACHE_COPIES * 2 * self.blocks * self.key_width
        per_token = cache + _BLOCK_STATES * self.width + _SCORE_COPIES * (self.heads + 1) * length
        rows = self._floats() // (length * per_token)
        return bucket(rows + 1, 1) // 2

    def longest_learned(self, update: Update) -> int:
        """Returns the most tokens of a prompt and its completion in an update."""

        def fits(length: int) -> bool:
            scores = (update.blocks + _SCORE_COPIES) * self.heads * length
            per_token = update.blocks * _BLOCK_STATES * self.width + scores
            return update.batch_size * length * per_token <= self._floats()

        return _longest(fits)

    def longest_completion(self, update: Update) -> int:
        """Returns the most tokens of a completion in an update, where each has its logits."""
        return self._floats() // (update.batch_size * update.logit_copies * self.vocabulary_size)

    def _floats(self) -> int:
        """The blocks get half of what the weights leave, and the logits the other half."""
        return max(0, device_bytes() - self.weight_bytes) // 2 // _FLOAT_BYTES


def _longest(fits: Callable[[int], bool]) -> int:
    length = _SHORTEST
    while fits(close_bucket(length + 1)):
        length = close_bucket(length + 1)
    return length
