"""A count-based reward bonus for the text actions that few episodes have tried."""

import zlib

import numpy as np

from dopamine_lm.text.memory import TextHistory

_COUNTERS = 2**16  # texts are hashed to these, so that memory stays flat


class ActionNovelty:
    def __init__(self, scale: float) -> None:
        self.episodes = np.zeros(_COUNTERS, np.int32)  # for each action, the number of episodes that took it
        self._scale = scale

    def bonus(self, history: TextHistory) -> float:
        """Returns the bonus for an episode's last action. An episode earns it once for each action."""
        if (action := history.first_use()) is None:
            return 0.0
        counter = zlib.crc32(action.encode(errors="surrogatepass")) % _COUNTERS
        self.episodes[counter] += 1
        return self._scale / self.episodes.item(counter)
