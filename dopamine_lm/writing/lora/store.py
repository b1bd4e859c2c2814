"""Stores whole turns of a language model as their tokens, and caches what its frozen part makes of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from dopamine_lm.replay.stores import Stack, join_arrays, split_arrays
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING, bucket, close_bucket

_CACHE_BYTES = 2**30


class Turn(NamedTuple):
    tokens: np.ndarray  # the prompt's, and then the completion's
    prompt_length: int


class EncodedTurn(NamedTuple):
    """All of a turn that no update changes. It has L tokens, T of them in its completion, and the model is W wide."""

    tokens: Any  # [L], padded on the right
    states: Any  # [L, W], the input of the lowest adapted block
    places: Any  # [T], the places in `tokens` of the completion's, padded on the right
    prompt_state: Any  # [W], the reference's last hidden state after the prompt
    log_reference: Any  # the completion's log-probability under the reference


def blank_turn(width: int, length: int, written: int) -> EncodedTurn:
    places_size = min(close_bucket(written), bucket(written, 4))  # each place costs a row of logits
    tokens, places = (np.full(size, PADDING, np.int32) for size in (close_bucket(length), places_size))
    states = np.zeros((len(tokens), width), np.float32)
    return EncodedTurn(tokens, states, places, np.zeros(width, np.float32), np.zeros((), np.float32))


class TurnStore:
    """`encode` must depend on its turn alone. Then the cache can drop any, and checkpoints need only the tokens."""

    blank = Turn(np.zeros(0, np.int32), 0)

    def __init__(self, encode: Callable[[Turn], EncodedTurn], width: int) -> None:
        cache = cachetools.LRUCache[Any, EncodedTurn](_CACHE_BYTES, getsizeof=lambda encoded: encoded.states.nbytes)
        self._encoded = cachetools.cached(cache, key=lambda turn: (turn.tokens.tobytes(), turn.prompt_length))(encode)
        self._width = width

    def batch(self, stacks: Sequence[Stack]) -> EncodedTurn:
        with reporting_exhaustion("Lower TransformerEncoder.max_length."):
            encoded = {row: self._encoded(turn) for row, (turn,) in enumerate(stacks) if len(turn.tokens)}
        length = max((len(each.tokens) for each in encoded.values()), default=0)
        written = max((len(each.places) for each in encoded.values()), default=0)
        batch = EncodedTurn(*(np.stack([part] * len(stacks)) for part in blank_turn(self._width, length, written)))
        for row, turn in encoded.items():
            for column, part in zip(batch, turn, strict=True):
                column[(row, *map(slice, part.shape))] = part
        return batch

    def bytes_per_observation(self, observation: Turn) -> int:
        return 200 + observation.tokens.nbytes  # with its Python objects

    def allocate(self, capacity: int) -> None:
        self._turns = [self.blank] * (capacity + 1)

    def put(self, slot: int, observation: Turn) -> None:
        self._turns[slot] = observation

    def get(self, slot: int) -> Turn:
        return self._turns[slot]

    def take(self, slots: np.ndarray) -> EncodedTurn:
        batch = self.batch([[self._turns[slot]] for slot in slots.ravel()])
        return EncodedTurn(*(part.reshape(*slots.shape[:-1], *part.shape[1:]) for part in batch))

    def export(self, slots: np.ndarray) -> dict[str, Any]:
        tokens, prompt_lengths = zip(*(self._turns[slot] for slot in slots), strict=True)
        return {**join_arrays(list(tokens)), "prompt_lengths": np.array(prompt_lengths, np.int32)}

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        for slot, tokens, length in zip(slots, split_arrays(exported), exported["prompt_lengths"], strict=True):
            self._turns[slot] = Turn(tokens.copy(), int(length))
