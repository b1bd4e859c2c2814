"""A tally of episodes, which also measures how much their returns and lengths vary."""

import math

from dopamine_lm.utils.tally import Tally


class EpisodeTally(Tally):
    WITH_SPREADS = ("return", "length")

    def add(self, name: str, total: float, count: int = 1) -> None:
        super().add(name, total, count)
        if name in self.WITH_SPREADS:
            self.add_with_spread(name, total)


def spread(means: dict[str, float], name: str) -> float | None:
    """Returns a standard deviation from an `EpisodeTally`'s means. It is exactly 0 if all the values were equal."""
    if f"{name}/first" not in means:
        return None
    shift = means[f"{name}/mean"] - means[f"{name}/first"]
    return math.sqrt(max(0.0, means[f"{name}/std"] - shift**2))
