"""The statistics by which a network works in any units. They are part of the policy, and are saved with its weights.

The layers see observations of unit spread, and put out values in reward units. Outside the network, everything is in
the user's units.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
import tensorflow as tf

Auto = Literal["auto"]  # a setting that follows the reward unit
Scalar: TypeAlias = "float | tf.Tensor"  # a number, or one that a graph reads from the statistics

# The names of the statistics among a policy's weights.
REWARD_SUMS = "scaling/rewards"
OBSERVATION_SUMS = "scaling/observations"

_LARGEST_INPUT = 10.0  # in standard deviations
_LARGEST_COUNTED = 100.0  # likewise: a sensor's glitch must not flatten its number for the rest of the run
_HEADROOM = 0.25  # of the returns' range, at both ends: a better policy earns returns that have not been seen


def in_units(setting: float | Auto, automatic: float, unit: Scalar) -> Scalar:
    """Returns a setting that has the rewards' units: the user's number, or `automatic` reward units."""
    return automatic * unit if setting == "auto" else setting


class _Scale:
    """Sums on the host, and a variable that graphs read. One that is off and has seen nothing adds no op to them."""

    def __init__(self, sums: np.ndarray, adapts: bool) -> None:
        self.sums = sums
        self.adapts = adapts
        self._variable = tf.Variable(self._transform(), trainable=False)

    @property
    def is_applied(self) -> bool:
        """Whether the network uses it: it still adapts, or it has statistics from before."""
        return self.adapts or bool(self.sums.any())

    def set_sums(self, sums: np.ndarray) -> None:
        """Replaces the sums, and updates what graphs read."""
        self.sums = np.array(sums, np.float64)
        self._variable.assign(self._transform())

    def _transform(self) -> np.ndarray:
        """Returns the float32 numbers that graphs read, made from the sums."""
        raise NotImplementedError


class ObservationScale(_Scale):
    """Standardizes each number of an array by its mean and deviation so far. One that has never varied reads as 0.

    Args:
        has_units: false for the numbers to leave alone, such as a one-hot's. Its shape is that of the array's last
            axes, and the statistics are shared over the others, as over the pixels of an image.
    """

    def __init__(self, has_units: np.ndarray, adapts: bool) -> None:
        self._has_units = has_units
        super().__init__(np.zeros((3, *has_units.shape)), adapts)  # the count, the mean and the variance

    def __call__(self, observations: tf.Tensor) -> tf.Tensor:
        """Maps float observations [batch, ...] to the same, standardized and clipped."""
        if not self.is_applied:
            return observations
        mean, gain, constant = tf.unstack(self._variable)
        # Halves, whose difference cannot overflow.
        standardized = (observations / 2 - mean / 2) * gain * 2 + constant
        return tf.clip_by_value(standardized, -_LARGEST_INPUT, _LARGEST_INPUT)

    def add(self, observations: np.ndarray) -> None:
        """Adds observations [N, ...] to the mean and the variance (Chan et al. 1979)."""
        count, mean, variance = self.sums
        rows = observations.reshape(-1, *mean.shape).astype(np.float64)
        reach = np.where(variance > 0, _LARGEST_COUNTED * np.sqrt(variance), np.inf)
        rows = np.clip(rows, mean - reach, mean + reach)
        share = len(rows) / (count + len(rows))
        shift = rows.mean(axis=0) - mean
        variance = (1 - share) * variance + share * rows.var(axis=0) + share * (1 - share) * shift**2
        self.set_sums(np.array([count + len(rows), mean + share * shift, variance]))

    def _transform(self) -> np.ndarray:
        count, mean, variance = self.sums
        varies = variance > np.finfo(np.float32).tiny ** 1.5  # below this, float32 cannot hold the gain
        gain = varies / np.sqrt(np.where(varies, variance, 1.0))
        is_scaled = self._has_units & (count > 0)
        # With nothing but zeros to read, no ReLU would be active, and only the last bias would learn.
        constant = 0.0 if varies.any() else is_scaled / np.sqrt(mean.size)
        mean = np.where(is_scaled, mean, 0)
        gain = np.where(is_scaled, gain, 1)
        return np.array(np.broadcast_arrays(mean, gain, constant), np.float32)


@dataclasses.dataclass
class _RewardSums:
    """Names the entries of a RewardScale's `sums`."""

    has_turns: float = 0.0  # 1 once a reward or a discount has come before an episode's end
    sizes: float = 0.0  # of |r|
    squares: float = 0.0
    endings: float = 0.0  # this count and the next three sums are over the episodes' last rewards
    total: float = 0.0
    deviations: float = 0.0  # of |r - mean|
    squared_deviations: float = 0.0
    has_returns: float = 0.0  # 1 once the next two are known
    lowest_return: float = 0.0
    highest_return: float = 0.0


class RewardScale(_Scale):
    """A value is `centre` plus `unit` times the head's output.

    The unit is Σr² / Σ|r|, the size of reward in which a typical point is paid. Zeros do not count, so it is 1 for a
    game that pays 1, however seldom. Where all of an episode's return comes at once, a shift cannot matter: then the
    centre is the mean reward, and the unit is twice that ratio for the deviations, which is the gap between a reward's
    two values if it has only two.
    """

    def __init__(self, adapts: bool = False) -> None:
        super().__init__(np.zeros(len(dataclasses.fields(_RewardSums))), adapts)

    @property
    def is_one_turn(self) -> bool:
        """Whether, so far, each episode's whole return has come at its end, undiscounted."""
        return not self.sums[0]

    @property
    def unit(self) -> float:
        """The size of a typical reward. It is 1 until a reward has shown another."""
        sums = _RewardSums(*self.sums.tolist())
        if sums.has_turns:
            return sums.squares / sums.sizes if sums.sizes else 1.0
        return 2 * sums.squared_deviations / sums.deviations if sums.deviations else 1.0

    @property
    def returns(self) -> tuple[float, float] | None:
        """The lowest and the highest discounted return so far, where a head needs them."""
        sums = _RewardSums(*self.sums.tolist())
        return (sums.lowest_return, sums.highest_return) if sums.has_returns else None

    def tensors(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns four scalars: the unit, the centre, and the two ends of a range that holds the returns."""
        return tuple(tf.unstack(self._variable))

    def add(self, rewards: np.ndarray, terminals: np.ndarray, gamma: float, returns: list[float]) -> None:
        """Takes in the [N] rewards of some steps, whether each ended its episode, and any discounted returns."""
        sums = _RewardSums(*self.sums.tolist())
        rewards = rewards.astype(np.float64)
        sums.sizes += np.abs(rewards).sum()
        sums.squares += np.square(rewards).sum()
        if rewards[~terminals].any() or (gamma < 1 and not terminals.all()):
            sums.has_turns = 1.0
        if terminals.any():
            sums.endings += terminals.sum()
            sums.total += rewards[terminals].sum()
            deviations = rewards[terminals] - np.float32(sums.total / sums.endings)  # exactly 0 while all are equal
            sums.deviations += np.abs(deviations).sum()
            sums.squared_deviations += np.square(deviations).sum()
        if returns:
            known = [*returns, *(self.returns or ())]
            sums.has_returns = 1.0
            sums.lowest_return = min(known)
            sums.highest_return = max(known)
        self.set_sums(np.array(dataclasses.astuple(sums)))

    def _transform(self) -> np.ndarray:
        sums = _RewardSums(*self.sums.tolist())
        centre = sums.total / sums.endings if sums.endings and not sums.has_turns else 0.0
        lowest = min(sums.lowest_return, centre)
        highest = max(sums.highest_return, centre)
        headroom = _HEADROOM * (highest - lowest)
        if not headroom:
            headroom = self.unit
        return np.array([self.unit, centre, lowest - headroom, highest + headroom], np.float32)


class Scaling:
    """All of a policy's statistics. The online network, the target network and any copy share them."""

    def __init__(self) -> None:
        self.rewards = RewardScale()
        self.observations: dict[tuple[str, ...], ObservationScale] = {}  # by the array's path in replay's store

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the statistics that are in use, by their names among a policy's weights."""
        return {name: scale.sums for name, scale in self._by_name().items() if scale.is_applied}

    def load(self, weights: Mapping[str, np.ndarray]) -> list[str]:
        """Takes over a policy's statistics, and returns the names of those that fit.

        Weights that learned without a scale go on without it, because any scale would change what they compute.
        """
        taken = []
        for name, scale in self._by_name().items():
            if name not in weights:
                scale.adapts = False
            elif weights[name].shape == scale.sums.shape:
                scale.set_sums(weights[name])
                taken.append(name)
        return taken

    def _by_name(self) -> dict[str, _Scale]:
        arrays = {"/".join([OBSERVATION_SUMS, *path]): scale for path, scale in self.observations.items()}
        return {REWARD_SUMS: self.rewards, **arrays}
