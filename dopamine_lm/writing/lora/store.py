"""Stores whole turns of a language model, and makes arrays of them for an update."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.lm.prefix_cache import CHUNK_LENGTH
from dopamine_lm.replay.stores import Stack, Store, join_arrays, split_arrays
from dopamine_lm.utils.padding import PADDING, bucket, close_bucket
from dopamine_lm.writing.reading import SUMMARY_PARTS, Reading


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """A prompt with the reply that it got, which together are a state."""

    tokens: np.ndarray  # the prompt's, and then the reply's
    prompt_length: int
    reading: Reading | None = None  # if the model sampled the reply. Its last bits depend on the batch, so it is saved.
    fold: int = 0  # 0 or 1, by its episode: which of a TurnCritic's twins learns from it
    earned: float = 0.0  # the sum of its episode's earlier rewards

    @classmethod
    def of(cls, prompt: np.ndarray, reply: list[int], reading: Reading | None = None) -> "Turn":
        return cls(np.concatenate([prompt, reply], dtype=np.int32), len(prompt), reading)


class EncodedTurn(NamedTuple):
    """All of a turn that no update changes. The model is W wide.

    The turn has an opening of P tokens that its whole batch shares, and L more. T of those are its completion.
    """

    tokens: Any  # [L], padded on the right
    states: Any  # [L, W], the input of the lowest adapted block
    places: Any  # [T], the places in `tokens` of the completion's, padded on the right
    summary: Any  # [SUMMARY_PARTS, W]. Its first row is the reference's last hidden state after the prompt.
    log_reference: Any  # the completion's log-probability under the reference
    opening: Any  # [P, W], like `states`


def blank_turn(opening: np.ndarray, length: int, written: int) -> EncodedTurn:
    width = opening.shape[1]
    places_size = min(close_bucket(written), bucket(written, 4))  # each place costs a row of logits
    tokens = np.full(close_bucket(length), PADDING, np.int32)
    return EncodedTurn(
        tokens=tokens,
        states=np.zeros((len(tokens), width), np.float32),
        places=np.full(places_size, PADDING, np.int32),
        summary=np.zeros((SUMMARY_PARTS, width), np.float32),
        log_reference=np.zeros((), np.float32),
        opening=opening,
    )


def encoded_batch(encode: Callable[[Turn, int], EncodedTurn], width: int, stacks: np.ndarray) -> EncodedTurn:
    """Maps [..., 1] turns to arrays that have those first axes, and are padded to the longest."""
    turns = stacks.ravel()
    present = {row: turn for row, turn in enumerate(turns) if len(turn.tokens)}
    shared = _shared_opening(list(present.values()))
    encoded = {row: encode(turn, shared) for row, turn in present.items()}
    length = max((len(each.tokens) for each in encoded.values()), default=0)
    written = max((len(each.places) for each in encoded.values()), default=0)
    opening = next((each.opening for each in encoded.values()), np.zeros((0, width), np.float32))
    blank = blank_turn(opening, length, written)
    columns = [np.stack([part] * len(turns)) for part in blank]
    for row, turn in encoded.items():
        for column, part in zip(columns, turn, strict=True):
            unpadded = tuple(slice(size) for size in part.shape)
            padded = column[row, ...]  # a view, even of a single number
            padded[unpadded] = part
    shaped = [column.reshape(*stacks.shape[:-1], *column.shape[1:]) for column in columns]
    return EncodedTurn(*shaped)


def _shared_opening(turns: list[Turn]) -> int:
    """Counts the tokens that all the prompts begin with. It rounds down, because each count is compiled."""
    if not turns:
        return 0
    most = min(turn.prompt_length for turn in turns) - 1  # the last one predicts the completion's first
    beginnings = np.stack([turn.tokens[:most] for turn in turns])
    is_shared = (beginnings == beginnings[0]).all(axis=0)
    count = int(np.cumprod(is_shared).sum())
    return count - count % CHUNK_LENGTH


class TurnStore(Store):
    """Its states are arrays of `Turn` objects."""

    blank = Turn(np.zeros(0, np.int32), 0)

    def batch(self, stacks: Sequence[Stack]) -> np.ndarray:
        return np.array(stacks, object)

    def bytes_per_observation(self, observation: Turn) -> int:
        read_bytes = observation.reading.nbytes if observation.reading else 0
        return 200 + observation.tokens.nbytes + read_bytes  # with its Python objects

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
        exported: dict[str, Any] = {**join_arrays([turn.tokens for turn in turns]), "prompt_lengths": prompt_lengths}
        exported["earned"] = np.array([turn.earned for turn in turns], np.float64)
        if in_second_fold := [row for row, turn in enumerate(turns) if turn.fold]:
            exported["in_second_fold"] = np.array(in_second_fold)
        readings = {row: turn.reading for row, turn in enumerate(turns) if turn.reading}
        if readings:
            exported["readings"] = _exported_readings(readings)
        return exported

    def restore(self, slots: np.ndarray, exported: dict[str, Any]) -> None:
        readings = _restored_readings(exported["readings"]) if "readings" in exported else {}
        in_second_fold = set(exported.get("in_second_fold", ()))
        earned = exported.get("earned", np.zeros(len(slots))).tolist()
        turns = zip(split_arrays(exported), exported["prompt_lengths"], strict=True)
        for row, (tokens, length) in enumerate(turns):
            fold = int(row in in_second_fold)
            self._turns[slots[row]] = Turn(tokens.copy(), int(length), readings.get(row), fold, earned[row])


def _exported_readings(by_row: dict[int, Reading]) -> dict[str, Any]:
    readings = by_row.values()
    return {
        "rows": np.array(list(by_row)),
        "lengths": np.array([len(reading.states) for reading in readings]),
        "states": np.concatenate([reading.states for reading in readings]),
        "log_references": np.array([reading.log_reference for reading in readings]),
        "surprises": np.array([reading.surprise for reading in readings]),
        "summaries": np.stack([reading.summary for reading in readings]),
    }


def _restored_readings(exported: dict[str, Any]) -> dict[int, Reading]:
    states = np.split(exported["states"], np.cumsum(exported["lengths"])[:-1])
    log_references = exported["log_references"].tolist()
    readings = map(Reading, states, log_references, exported["summaries"], exported["surprises"].tolist())
    return dict(zip(exported["rows"].tolist(), readings, strict=True))
