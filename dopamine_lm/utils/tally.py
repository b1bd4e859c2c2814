"""Accumulates named sums and counts for an iteration's metrics."""

import math
from collections.abc import Mapping


class Tally:
    """A sum and a count for each name. `state` is what an earlier tally's `state()` returned."""

    def __init__(self, state: dict[str, list[float]] | None = None) -> None:
        self._sums_and_counts = state or {}

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums_and_counts.setdefault(name, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def add_with_spread(self, name: str, value: float) -> None:
        """Adds a value whose standard deviation `spread` can then give."""
        first = self._sums_and_counts.setdefault(f"{name}/first", [value, 1])[0]  # so that large values do not cancel
        self.add(f"{name}/mean", value)
        self.add(f"{name}/std", (value - first) ** 2)

    def add_episode(self, figures: Mapping[str, float]) -> None:
        """Adds an episode's figures. Its return and its length get a spread too."""
        for name, value in figures.items():
            self.add(name, value)
            if name in ("return", "length"):
                self.add_with_spread(name, value)

    def pop_total(self, name: str) -> float:
        return self._sums_and_counts.pop(name, [0.0])[0]

    def count(self, name: str) -> int:
        return int(self._sums_and_counts.get(name, [0.0, 0])[1])

    def pop_means(self) -> dict[str, float]:
        means = {name: total / count for name, (total, count) in self._sums_and_counts.items()}
        self._sums_and_counts = {}
        return means

    def state(self) -> dict[str, list[float]]:
        return self._sums_and_counts


def spread(means: Mapping[str, float], name: str) -> float | None:
    """Returns a standard deviation from a tally's means. It is exactly 0 if all the values were equal."""
    if f"{name}/first" not in means:
        return None
    shift = means[f"{name}/mean"] - means[f"{name}/first"]
    return math.sqrt(max(0.0, means[f"{name}/std"] - shift**2))


def with_spreads(means: Mapping[str, float]) -> dict[str, float | None]:
    """Returns a tally's means, in which each reward function's `name/std` is its standard deviation."""
    figures: dict[str, float | None] = dict(means)
    for key in means:
        if key.endswith("/first") and "rewards/" in key:
            name = key.removesuffix("/first")
            figures[f"{name}/std"] = spread(means, name)
            del figures[key]
    return figures
