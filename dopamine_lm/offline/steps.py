"""Logs with a row for each step, as tables and files of arrays have them, and the episodes that those rows make."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dopamine_lm.offline.episodes import LoggedEpisode


@dataclasses.dataclass
class StepLog:
    """N rows, episode after episode. Each has an observation, the action that answered it, and that action's reward."""

    observations: np.ndarray  # [N, ...], or [N] records with a field for each column
    next_observations: np.ndarray | None
    actions: np.ndarray  # None in a row that only holds its episode's last observation
    rewards: np.ndarray
    terminated: np.ndarray
    is_last: np.ndarray  # of its episode, whether that has ended or was cut
    place: Callable[[int], str]  # of a row, for messages

    def episodes(self) -> Iterator[LoggedEpisode]:
        stops = np.flatnonzero(self.is_last | self._leads_elsewhere()) + 1
        return itertools.starmap(self._episode, itertools.pairwise([0, *stops.tolist()]))

    def _leads_elsewhere(self) -> np.ndarray:
        """Transitions may be shuffled or thinned out, and then the next row does not continue this one."""
        differs = np.zeros(len(self.rewards), bool)
        if self.next_observations is not None:
            unequal = self.next_observations[:-1] != self.observations[1:]
            differs[:-1] = unequal.any(axis=tuple(range(1, unequal.ndim)))
        differs[:-1] &= np.not_equal(self.actions[1:], np.array(None))
        return differs

    def _episode(self, start: int, stop: int) -> LoggedEpisode:
        episode = LoggedEpisode(
            observations=_listed(self.observations[start:stop]),
            actions=self.actions[start:stop].tolist(),
            rewards=self.rewards[start:stop].tolist(),
            terminated=bool(self.terminated[stop - 1]),
            place=f"{self.place(start)}, and the rest of its episode",
        )
        if episode.actions[-1] is None:
            episode.actions.pop()
            outcome = episode.rewards.pop()
            episode.rewards[-1] += outcome
        elif episode.terminated:
            episode.observations.append(episode.observations[-1])  # what follows an ending is never valued
        elif self.next_observations is not None:
            episode.observations += _listed(self.next_observations[stop - 1 : stop])
        else:  # nothing says where the last action led, so its row only gives the state to bootstrap from
            episode.actions.pop()
            episode.unlearned_reward = episode.rewards.pop()
        return episode


def _listed(observations: np.ndarray) -> list[Any]:
    return observations.tolist() if observations.dtype.names else list(observations)
