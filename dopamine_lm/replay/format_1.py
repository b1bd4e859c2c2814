"""Reads the replay of a format 1 checkpoint, which holds finished n-step transitions in place of single steps."""

from typing import Any

import numpy as np

from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.chunks import oldest_first
from dopamine_lm.runs.checkpoint import Chunks

# The stack of slots, the slot that it ends at, the action, the return, and whether it is terminal.
Transition = tuple[list[int], int, int, float, bool]


def restore_format_1(replay: Replay, state: dict[str, Any], chunks: Chunks, gamma: float) -> None:
    """Every step and window keeps its slot, so the sampler draws the same transitions as before."""
    numbers = range(state["first_transition"], state["transition_count"])
    transitions: list[Transition] = []
    for ring, rows, read in oldest_first(chunks):
        if ring == "transitions":
            chunk = read()
            columns = (chunk["stacks"][:, 0], chunk["stacks"][:, 1, -1], chunk["actions"], chunk["rewards"])
            listed = zip(*(column.tolist() for column in (*columns, chunk["discounts"] == 0)), strict=True)
            transitions += list(listed)[max(0, numbers.start - rows.start) :]
    for lane in state["lanes"]:  # the steps that were still short of n successors
        for index, (stack, action, _) in enumerate(lane["waiting"]):
            total = sum(gamma**delay * reward for delay, (*_, reward) in enumerate(lane["waiting"][index:]))
            transitions.append((stack, lane["stack"][-1], action, total, False))
    steps, successors = _single_steps(transitions, replay.capacity, replay.window_length, gamma)
    for lane in state["lanes"]:
        _link(steps["previous"], lane["stack"])

    for ring, rows, read in oldest_first(chunks):
        if ring == "observations":
            slots = np.arange(rows.start, rows.stop) % replay.capacity
            replay.restore_rows("steps", rows, read() | {name: column[slots] for name, column in steps.items()})
    firsts = [successors[stack[-1]] for stack, *_ in transitions[: len(numbers)]]
    replay.restore_rows("windows", numbers, {"first_steps": firsts})
    lanes = [
        {"newest": lane["stack"][-1], "waiting": [successors[stack[-1]] for stack, *_ in lane["waiting"]]}
        for lane in state["lanes"]
    ]
    counts = {"step_count": state["observation_count"], "first_window": numbers.start, "window_count": numbers.stop}
    replay.restore({**counts, "lanes": lanes, "sampler": state["sampler"]})


def _single_steps(
    transitions: list[Transition], capacity: int, horizon: int, gamma: float
) -> tuple[dict[str, np.ndarray], dict[int, int]]:
    """Returns the columns of the `steps` ring, and each slot's successor.

    It works backwards. The transition that follows another in its episode ends at the same slot, or one step later.
    The difference between their returns is the first one's own reward.
    """
    actions, rewards, terminals = np.zeros(capacity, np.int32), np.zeros(capacity), np.zeros(capacity, bool)
    previous = np.full(capacity + 1, capacity, np.int32)
    successors: dict[int, int] = {}
    longest: dict[int, tuple[int, float]] = {}  # by the slot it ends at: a transition's start and return
    for stack, end, action, total, terminal in reversed(transitions):
        after_end = successors.get(end, capacity)
        if end in longest:
            step, later = longest[end]
            reward = total - gamma * later
        elif after_end in longest and longest[after_end][0] != end:
            step, later = longest[after_end]
            reward = total - gamma * later + gamma**horizon * rewards[after_end]
        else:
            step, reward, terminals[end] = end, total, terminal
        successors[stack[-1]], longest[end] = step, (stack[-1], total)
        actions[step], rewards[step] = action, reward
        _link(previous, [*stack, step])
    return {"actions": actions, "rewards": rewards, "terminals": terminals, "previous": previous}, successors


def _link(previous: np.ndarray, slots: list[int]) -> None:
    previous[slots[1:]] = slots[:-1]
