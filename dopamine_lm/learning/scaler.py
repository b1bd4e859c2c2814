"""Keeps a network's scaling up to date with the steps that reach replay."""

import math

import numpy as np

from dopamine_lm.errors import WarnOnce
from dopamine_lm.learning.learner import Learner
from dopamine_lm.networks.distributions import Atoms
from dopamine_lm.replay.buffer import Replay, Steps
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.tally import Tally

_MOST_WAITING = 1024  # rows. Taking in each step alone would slow a small network.
_MOST_AT_ONCE = 16 * _MOST_WAITING  # rows
_FEWEST_WAITING_SHARE = 1 / 8  # of the rows so far
_DROWNING_RATIO = 1e4  # of the unit to the usual reward, which a network then cannot resolve
_FEWEST_PAID = 100  # rewards other than 0, before one of them is usual


class Scaler:
    """Takes in new rows in batches that grow with the run, and at once if one has a reward of a new size."""

    def __init__(self, learner: Learner, replay: Replay) -> None:
        self._learner = learner
        self._replay = replay
        self._scaling = learner.online.scaling
        distribution = getattr(learner.online.head, "distribution", None)
        self._atoms = distribution if isinstance(distribution, Atoms) else None
        self._taken = 0  # the count of replay's rows that the statistics hold
        self._largest_reward = 0.0
        self._paid = Tally()  # the logarithms of the sizes of the rewards other than 0
        self._open: dict[int, tuple[float, float]] = {}  # by an episode's newest slot: Σ γᵗ r and Σ γᵗ, backwards
        self._warn_once = WarnOnce()

    def catch_up(self, updates_follow: bool) -> None:
        """Adds replay's new rows to the statistics, if it is time to. Call it while no update is under way."""
        live = self._replay.live_rows("steps")
        waiting = range(max(self._taken, live.start), live.stop)
        enough = min(self._taken * _FEWEST_WAITING_SHARE, _MOST_WAITING, self._replay.capacity / 2)
        if len(waiting) > enough or (waiting and updates_follow and self._is_urgent(waiting)):
            for start in range(0, len(waiting), _MOST_AT_ONCE):  # a data set comes all at once
                rows = waiting[start : start + _MOST_AT_ONCE]
                self._take(self._replay.steps(rows))
            self._taken = live.stop

    def skip_to_end(self) -> None:
        """Counts all of replay's rows as taken in. Call it when they come from a run whose statistics this one has."""
        self._taken = self._replay.live_rows("steps").stop

    def state(self) -> State:
        """Returns what a checkpoint needs beside the statistics, which are among the network's weights."""
        return {
            "taken": self._taken,
            "largest_reward": self._largest_reward,
            "paid": self._paid.state(),
            "open": [[slot, *sums] for slot, sums in self._open.items()],
        }

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""
        self._taken = state["taken"]
        self._largest_reward = state["largest_reward"]
        self._paid = Tally(state["paid"])
        self._open = {slot: (total, weight) for slot, total, weight in state["open"]}

    @property
    def _follows_rewards(self) -> bool:
        return self._scaling.rewards.adapts and self._learner.learns_values

    def _is_urgent(self, rows: range) -> bool:
        """One update on a reward of a thousand units would leave Adam's steps tiny for thousands more."""
        if not self._follows_rewards:
            return False
        is_centred = self._scaling.rewards.is_one_turn  # then a reward of a known size can still be far off
        return is_centred or self._replay.largest_reward(rows) > self._largest_reward

    def _take(self, steps: Steps) -> None:
        valued = steps.slots[~steps.terminals]  # nothing reads the observation after an ending, so it may be anything
        for path, scale in self._scaling.observations.items():
            if scale.adapts and len(valued):
                scale.add(self._replay.observations(valued, path))
        if self._follows_rewards:
            self._take_rewards(steps)

    def _take_rewards(self, steps: Steps) -> None:
        scale = self._scaling.rewards
        has_reward = steps.previous != self._replay.capacity  # an episode's first row has none
        returns = self._returns(steps) if self._atoms else []
        scale.add(steps.rewards[has_reward], steps.terminals[has_reward], self._learner.gamma, returns)
        self._largest_reward = max(self._largest_reward, float(abs(steps.rewards).max()))
        self._warn_of_outliers(steps.rewards[steps.rewards != 0])
        if self._atoms and scale.returns:
            self._warn_of_clipping(self._atoms, *scale.returns)

    def _returns(self, steps: Steps) -> list[float]:
        """Returns the discounted sum of the rewards up to each step, which has the range of those after a step."""
        gamma = self._learner.gamma
        returns = []
        columns = [column.tolist() for column in steps]
        for slot, previous, reward, terminal in zip(*columns, strict=True):
            if previous == self._replay.capacity:
                continue
            total, weight = self._open.pop(previous, (0.0, 0.0))
            total = reward + gamma * total
            if reward or terminal:
                returns.append(total)
            if not terminal:
                self._open[slot] = (total, 1 + gamma * weight)
        newest_slot = (self._replay.live_rows("steps").stop - 1) % self._replay.capacity
        if steps.slots[-1] == newest_slot:
            for slot in self._open.keys() - self._replay.newest_slots():
                total, weight = self._open.pop(slot)
                if gamma < 1:  # a cut episode bootstraps, so it is worth its mean reward for ever
                    returns.append(total / weight / (1 - gamma))
        return returns

    def _warn_of_outliers(self, rewards: np.ndarray) -> None:
        log_sizes = np.log(abs(rewards), dtype=float)
        self._paid.add("log", float(log_sizes.sum()), len(rewards))
        total, count = self._paid.state()["log"]
        if count < _FEWEST_PAID:
            return
        usual = math.exp(total / count)
        if self._scaling.rewards.unit > _DROWNING_RATIO * usual:
            self._warn_once(
                f"A few rewards, up to {self._largest_reward:.3g}, drown the usual ones of about {usual:.3g}, "
                "which the agent can then hardly learn from: try making the largest 100 times the usual at most.",
                topic="outliers",
            )

    def _warn_of_clipping(self, atoms: Atoms, lowest: float, highest: float) -> None:
        vmin, vmax = atoms.range(lowest, highest)
        width = abs(vmax - vmin)
        if highest > vmax + width or highest < vmin - width / 2:  # the worst returns matter less to the policy
            self._warn_once(
                f"Discounted returns have run from {lowest:.3g} to {highest:.3g}, far beyond the atoms from {vmin:.3g} "
                f"to {vmax:.3g}, so try {type(atoms).__name__}.vmax = 'auto' without a vmin.",
                topic="atoms",
            )
