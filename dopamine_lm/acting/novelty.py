"""Draws a text agent to the commands that it has seldom tried."""

import zlib

import numpy as np

_COUNTERS = 2**16  # texts are hashed to these, so that memory stays flat


class ActionNovelty:
    def __init__(self, scale: float) -> None:
        self.episodes = np.zeros(_COUNTERS, np.int32)  # in how many each action was taken
        self._scale = scale

    def bonus(self, action: str) -> float:
        """Call at an action's first use in an episode."""
        counter = zlib.crc32(action.encode(errors="surrogatepass")) % _COUNTERS
        self.episodes[counter] += 1
        return self._scale / self.episodes.item(counter)
