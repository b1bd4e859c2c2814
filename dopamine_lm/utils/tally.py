"""Accumulates named sums and counts for an iteration's metrics."""


class Tally:
    def __init__(self, state: dict[str, list[float]] | None = None) -> None:
        self._sums_and_counts = state or {}

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums_and_counts.setdefault(name, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def add_with_spread(self, name: str, value: float) -> None:
        """`with_spreads` makes `name/mean` and `name/std` of these."""
        first = self._sums_and_counts.setdefault(f"{name}/first", [value, 1])[0]  # so that large values do not cancel
        self.add(f"{name}/mean", value)
        self.add(f"{name}/std", (value - first) ** 2)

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


def with_spreads(means: dict[str, float]) -> dict[str, float]:
    means = dict(means)
    for name in [each.removesuffix("/first") for each in means if each.endswith("/first") and "rewards/" in each]:
        shift = means[f"{name}/mean"] - means.pop(f"{name}/first")
        means[f"{name}/std"] = max(0.0, means[f"{name}/std"] - shift**2) ** 0.5
    return means
