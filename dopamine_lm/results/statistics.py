"""Means and interquartile means with bootstrap intervals, after Agarwal et al. 2021 (arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000

Statistic = Callable[[np.ndarray], np.ndarray]  # from [runs, steps] to [steps]


class Estimate(NamedTuple):
    """A statistic with its 95% confidence interval, each of shape [steps]. The bounds are NaN if a task has one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=0)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    cut = len(scores) // 4
    ranked = np.sort(scores, axis=0)
    middle = ranked[cut : len(scores) - cut]
    return middle.mean(axis=0)


def estimate(statistic: Statistic, tasks: Sequence[np.ndarray]) -> Estimate:
    """Stratified bootstrap: takes [runs, steps] scores per task, and resamples runs within tasks, never the tasks."""
    value = statistic(np.concatenate(tasks))
    if min(map(len, tasks)) < 2:
        return Estimate(value, low=np.full(len(value), np.nan), high=np.full(len(value), np.nan))
    rng = np.random.default_rng(0)
    draws = [rng.integers(len(runs), size=(_RESAMPLES, len(runs))) for runs in tasks]
    resampled = []
    for number in range(_RESAMPLES):
        scores = [runs[drawn[number]] for runs, drawn in zip(tasks, draws, strict=True)]
        resampled.append(statistic(np.concatenate(scores)))
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    return Estimate(value, low, high)
