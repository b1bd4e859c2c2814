"""Draws slots in proportion to their priorities, a whole batch of N at a time."""

import math

import numpy as np

_FAN_OUT = 32  # a wide tree has few levels, and each level costs the same few NumPy calls


class SumTree:
    """A tree whose leaves are the [capacity] `priorities`, and whose other nodes hold the sum of their children."""

    def __init__(self, capacity: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first; row i holds the children of node i one level up
        rows = capacity
        while not self._levels or rows > 1:
            rows = math.ceil(rows / _FAN_OUT)
            self._levels.append(np.zeros((rows, _FAN_OUT)))
        self.priorities = self._levels[0].reshape(-1)[:capacity]

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return float(self._levels[-1].sum())

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Gives [N] slots these [N] priorities, or all the same one, and updates the sums above them."""
        self.priorities[slots] = priorities
        nodes = slots
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FAN_OUT)
            # Sums are recomputed, not incremented, so no rounding error accumulates and a rebuilt tree is identical.
            parents.reshape(-1)[nodes] = children[nodes].sum(axis=1)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """Maps [N] cumulative priorities in [0, `total`] to their [N] slots. A slot of priority 0 is never found."""
        nodes = np.zeros(len(masses), np.int64)
        draws = np.arange(len(masses))
        edges = np.zeros((len(masses), _FAN_OUT + 1))
        for level in reversed(self._levels):
            np.cumsum(level[nodes], axis=1, out=edges[:, 1:])
            # Rounding, or a draw at the very total, must not pass the last child that has any mass.
            masses = np.minimum(masses, np.nextafter(edges[:, -1], 0))
            child = (edges > masses[:, None]).argmax(axis=1) - 1
            masses = masses - edges[draws, child]
            nodes = nodes * _FAN_OUT + child
        return nodes
