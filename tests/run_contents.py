"""Reads all that a run folder holds, less what may differ between two runs that are the same."""

import itertools

import numpy as np
from helpers import rows

from dopamine_lm.replay.stores import split_arrays
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.writing.lora.store import _restored_readings

MAY_DIFFER = ("steps_per_second", "cache_hits", "cache_misses")


def run_contents(folder):
    checkpoint = RunFolder.existing(folder).resume()
    training = checkpoint.training()
    training["collector"].get("reward", {}).pop("held", None)  # such as a reward function's count of its failures
    return {
        "policy": checkpoint.policy(),
        "agent": training["agent"],  # target network, optimizer, generators, priorities
        "collector": training["collector"],
        "replay": replay_rows(checkpoint, training["agent"]["replay"]),
        "metrics": [{name: row[name] for name in row if name not in MAY_DIFFER} for row in rows(folder)],
    }


def assert_same_run(folder, reference):
    np.testing.assert_equal(run_contents(folder), run_contents(reference))


def replay_rows(checkpoint, replay_state):
    """The live rows by number, however they were cut into chunks."""
    capacity = int(checkpoint.manifest["settings"]["DQNAgent.replay_capacity"])
    first = {
        "steps": replay_state["step_count"] - capacity,
        "windows": replay_state["first_window"],
    }
    live = {}
    for name, read in checkpoint.replay_chunks().items():
        ring, start, _ = name.split("-")
        columns = stored_columns(read())
        for number, row in zip(itertools.count(int(start)), zip(*columns.values(), strict=True)):
            if number >= first[ring]:
                live[ring, number] = b"".join(np.asarray(value).tobytes() for value in row)
    return live


def turn_columns(columns):
    rows = range(len(columns["prompt_lengths"]))
    in_second_fold = columns.pop("in_second_fold", ())
    readings = _restored_readings(columns.pop("readings")) if "readings" in columns else {}
    as_bytes = [b"".join(np.asarray(part).tobytes() for part in readings.get(row, ())) for row in rows]
    earned = columns.pop("earned", np.zeros(len(rows)))
    return columns | {"folds": [row in in_second_fold for row in rows], "earned": earned, "readings": as_bytes}


def stored_columns(columns):
    """Spells out what a store shares between its rows, so that each column has an item for each row."""
    for index, entry in enumerate(columns.pop("entries", ())):
        columns |= {f"{index}/{name}": column for name, column in stored_columns(entry).items()}
    if "joined" in columns:
        columns["joined"] = split_arrays(columns)
        del columns["lengths"]
    if "prompt_lengths" in columns:
        columns = turn_columns(columns)
    if "remembered" in columns:
        columns = text_state_columns(columns)
    if (indices := columns.pop("indices", None)) is not None:
        for column in ("joined", "texts", "truncated"):
            columns[column] = [columns[column][index] for index in indices]
    return columns


def text_state_columns(columns):
    def spelled(numbers):
        return ascii([(columns["texts"][number], columns["joined"][number].tobytes()) for number in numbers])

    groups = [spelled(group) for group in split_arrays(columns["groups"])]
    return {
        "remembered": [spelled(numbers.ravel()) for numbers in columns["remembered"]],
        "groups": [groups[task] + groups[offer] for task, offer in columns["tasks_and_offers"]],
        "tried": split_arrays(columns["tried"]),
        **{name: columns[name] for name in ("forbidden", "actions", "rewards", "terminals", "previous")},
    }
