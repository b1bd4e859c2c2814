"""Accumulates named sums and counts for an iteration's metrics."""


class Tally:
    def __init__(self, state: dict[str, list[float]] | None = None) -> None:
        self._sums_and_counts = state or {}

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums_and_counts.setdefault(name, [0.0, 0])
        entry[0] += total
        entry[1] += count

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
