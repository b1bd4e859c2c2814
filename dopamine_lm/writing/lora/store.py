"""Stores whole turns of a language model as their tokens, and caches what its frozen part makes of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from dopamine_lm.replay.stores import Stack, Store, join_arrays, split_arrays
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING, bucket, close_bucket

_CACHE_BYTES = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """A prompt with the reply that it got, which together are a state."""

    tokens: np.ndarray  # the prompt's, and then the reply's
    prompt_length: int

    @classmethod
    def of(cls, prompt: np.ndarray, reply: list[int]) -> "Turn":
        return cls(np.concatenate([prompt, reply], dtype=np.int32), len(prompt))


class EncodedTurn(NamedTuple):
    """All of a turn that no update changes. It has L tokens, T of them in its completion, and the model is W wide."""

    tokens: Any  # [L], padded on the right
    states: Any  # [L, W], the input of the lowest adapted block
    places: Any  # [T], the places in `tokens` of the completion's, padded on the right
    prompt_state: Any  # [W], the reference's last hidden state after the prompt
    log_reference: Any  # the completion's log-probability under the reference


def blank_turn(width: int, length: int, written: int) -> EncodedTurn:
    places_size = min(close_bucket(written), bucket(written, 4))  # each place costs a row of logits
    tokens = np.full(close_bucket(length), PADDING, np.int32)
    return EncodedTurn(
        tokens=tokens,
        states=np.zeros((len(tokens), width), np.float32),
        places=np.full(places_size, PADDING, np.int32),
        prompt_state=np.zeros(width, np.float32),
        log_reference=np.zeros((), np.float32),
    )


class TurnEncoder:
    """Makes arrays of the turns that replay gives, and caches them.

    `encode` must depend on its turn alone. Then the cache can drop any, and checkpoints need only the tokens.
    """

    def __init__(self, encode: Callable[[Turn], EncodedTurn], width: int) -> None:
        cache = cachetools.LRUCache[Any, EncodedTurn](_CACHE_BYTES, getsizeof=lambda encoded: encoded.states.nbytes)
        cached = cachetools.cached(cache, key=lambda turn: (turn.tokens.tobytes(), turn.prompt_length))
        self._encoded = cached(encode)
        self._width = width

    def __call__(self, stacks: np.ndarray) -> EncodedTurn:
        """Maps [..., 1] turns to arrays that have those first axes, and are padded to the longest."""
        turns = stacks.ravel()
        with reporting_exhaustion("Lower TransformerEncoder.max_length."):
            encoded = {row: self._encoded(turn) for row, turn in enumerate(turns) if len(turn.tokens)}
        length = max((len(each.tokens) for each in encoded.values()), default=0)
        written = max((len(each.places) for each in encoded.values()), default=0)
        blank = blank_turn(self._width, length, written)
        columns = [np.stack([part] * len(turns)) for part in blank]
        for row, turn in encoded.items():
            for column, part in zip(columns, turn, strict=True):
                unpadded = tuple(slice(size) for size in part.shape)
                padded = column[row, ...]  # a view, even of a single number
                padded[unpadded] = part
        shaped = [column.reshape(*stacks.shape[:-1], *column.shape[1:]) for column in columns]
        return EncodedTurn(*shaped)


class TurnStore(Store):
    """Its states are arrays of `Turn` objects."""

    blank = Turn(np.zeros(0, np.int32), 0)

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        return np.array(stacks, object)

    def bytes_per_observation(self, observation: Turn) -> int:
        return 200 + observation.tokens.nbytes  # with its Python objects

    def allocate(self, capacity: int) -> None:
        self._turns = np.full(capacity + 1, self.blank, object)

    def put(self, slot: int, observation: Turn) -> None:
        self._turns[slot] = observation

    def get(self, slot: int) -> Turn:
        return self._turns[slot]

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self._turns[slots]

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        turns = self._turns[slots]
        prompt_lengths = np.array([turn.prompt_length for turn in turns], np.int32)
        return {**join_arrays([turn.tokens for turn in turns]), "prompt_lengths": prompt_lengths}

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        for slot, tokens, length in zip(slots, split_arrays(exported), exported["prompt_lengths"], strict=True):
            self._turns[slot] = Turn(tokens.copy(), int(length))
