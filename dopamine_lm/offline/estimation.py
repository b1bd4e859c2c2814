"""Estimates a policy's discounted return from the logs alone, in episodes that may last as long as theirs."""

import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import StopCheck
from dopamine_lm.core.memory import Overlays
from dopamine_lm.core.policy import best_allowed, require_finite
from dopamine_lm.offline.dataset import Dataset, Subset
from dopamine_lm.offline.fillers import Filler, room_for
from dopamine_lm.offline.fqe import Choices, Estimate, FittedQ, Problem
from dopamine_lm.replay.stores import States
from dopamine_lm.utils.compiled import Compiled

LEAST_SUPPORT = 0.85
_MOST_STEPS = 100_000  # of larger logs, a sample of episodes is fitted
_MOST_NUMBERS = 50_000_000  # in those steps' inputs
_WIDEST_OBSERVATION = 512  # a wider one is read through the policy's encoder
_LARGEST_INPUT = 10.0  # in standard deviations
_LAST_DISCOUNT = 0.002  # later steps are left out,
_MOST_LIFETIMES = 10  # and so are those after this many times the longest logged episode
_FEWEST_AT_A_LIMIT = 5  # episodes that end on the same last step, before that is no accident
_RESAMPLES = 10
_STANDARD_ERRORS = 2.262  # Student's t for 95%, with 9 degrees of freedom


class Lengths(NamedTuple):
    """Of some episodes."""

    steps: np.ndarray  # that are learned from
    rewards: np.ndarray  # one more, where the logs stop after an action
    terminated: np.ndarray

    def at(self, chosen: np.ndarray) -> "Lengths":
        return Lengths(*(column[chosen] for column in self))

    def longest(self) -> "Lengths":
        return self.at(self.rewards == self.rewards.max())


class ReturnEstimator:
    """Fits all episodes, also those that `best_fraction` drops, because a choice by return would flatter any policy."""

    def __init__(self, agent: DQNAgent, dataset: Dataset, filler: Filler, held_out: Subset) -> None:
        self._agent = agent
        self._network = Compiled(self._outputs, agent.jit_compile)
        returns, lengths = _survey(dataset, agent.gamma)
        self.logged_return = statistics.fmean(returns)
        self._worst_return = min(returns)
        self._limit = time_limit(lengths)
        # Where the longest episodes lose their last step to a cut, those that kept it all end there: an unfair sample.
        self._fair_steps = int(lengths.longest().steps.min())
        self._horizons = horizons(lengths, agent.gamma)
        example = agent.task.example_states()
        width = self._read(example)[1].shape[-1]
        self._fitted_q = FittedQ(width, max(1, agent.task.num_actions), agent.jit_compile)

        is_fitted = _sample(lengths.steps, held_out.chosen, min(_MOST_STEPS, _MOST_NUMBERS // width))
        fitted = dataset.subset(is_fitted)
        with room_for(filler, fitted) as observations:
            recorder = agent.spare_recorder(observations, clip_rewards=False)
        with Overlays(agent.task.caches, reads_through=False).entered():
            filler.fill(recorder, fitted, trains=False)
        self._replay = recorder.replay
        self._lengths = lengths.at(is_fitted)
        self._is_held_out = held_out.chosen[is_fitted]
        self._firsts = np.cumsum(self._lengths.steps) - self._lengths.steps  # each episode's first step

    def estimate(self, check: StopCheck) -> Estimate:
        return self._fitted_q.estimate(self._problem(check), check=check)

    def interval(self, estimate: float, seed: int) -> list[float]:
        """Returns a 95% interval, from the spread of estimates on episodes that are drawn with replacement."""
        problem = self._problem(lambda: None)
        rng = np.random.default_rng(seed)
        groups = [np.flatnonzero(self._is_held_out), np.flatnonzero(~self._is_held_out)]
        values = []
        for index in range(_RESAMPLES):
            episodes = np.concatenate([rng.choice(group, len(group)) for group in groups])
            resampled = dataclasses.replace(problem, **self._steps_of(episodes))
            values.append(self._fitted_q.estimate(resampled, seed=1 + index).value)
        margin = _STANDARD_ERRORS * statistics.stdev(values)
        return [estimate - margin, estimate + margin]

    def _problem(self, check: StopCheck) -> Problem:
        count = len(self._replay)
        lasts = self._firsts + self._lengths.steps - 1
        before_cuts = lasts[~self._lengths.terminated]
        rng = np.random.default_rng(0)
        logged, chosen = self._choices(np.arange(count), False, rng, check)
        if len(before_cuts):
            _, at_cuts = self._choices(before_cuts, True, rng, check)
            logged = _joined([logged, at_cuts])
            chosen = _joined([chosen, at_cuts])
        next_states = np.arange(1, count + 1)
        next_states[lasts] = 0  # after an ending, any state will do
        next_states[before_cuts] = count + np.arange(len(before_cuts))
        rows = self._replay.steps(self._replay.live_rows("steps"))
        has_action = rows.previous != self._replay.capacity
        discounts = np.where(rows.terminals[has_action], 0, self._agent.gamma).astype(np.float32)
        return Problem(
            logged=_standardized(logged, like=logged.inputs),
            chosen=_standardized(chosen, like=logged.inputs),
            rewards=rows.rewards[has_action],
            discounts=discounts,
            next_states=next_states,
            horizons=self._horizons,
            worst_return=self._worst_return,
            **self._steps_of(np.arange(len(lasts))),
        )

    def _steps_of(self, episodes: np.ndarray) -> dict:
        """Returns the fields of a Problem that say which episodes count, and how often."""
        firsts = self._firsts[episodes]
        lengths = self._lengths.steps[episodes]
        places = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)  # within the episode
        steps = np.repeat(firsts, lengths) + places
        starts = firsts[self._is_held_out[episodes]]
        is_final = places + 1 == self._limit
        if is_final.all() or not is_final.any():
            return {"steps": steps[places < self._fair_steps], "final_steps": None, "starts": starts}
        return {"steps": steps[~is_final], "final_steps": steps[is_final], "starts": starts}

    def _choices(
        self, slots: np.ndarray, is_after: bool, rng: np.random.Generator, check: StopCheck
    ) -> tuple[Choices, Choices]:
        """Returns the logged choices before these steps, and the policy's before or after them."""
        agent = self._agent
        logged = []
        chosen = []
        for start in range(0, len(slots), agent.batch_size):
            check()
            # The last batch keeps its shape.
            batch = self._replay.transitions(np.resize(slots[start : start + agent.batch_size], agent.batch_size), 1, 1)
            states = batch.next_observations if is_after else batch.observations
            allowed = batch.next_action_mask if is_after else batch.action_mask
            q_values, inputs = self._read(states)
            require_finite(q_values[allowed])
            scores = q_values - agent.policy.penalties(states) + agent.temperature * rng.gumbel(size=q_values.shape)
            chosen.append(_described(inputs, best_allowed(scores, allowed)))
            logged.append(chosen[-1] if is_after else _described(inputs, batch.actions))
        real = np.arange(len(slots))
        return _joined(logged).at(real), _joined(chosen).at(real)

    def _read(self, states: States) -> tuple[np.ndarray, np.ndarray]:
        """Returns Q-values [B, A], and what the estimate reads: [B, F] of each state, or [B, A, F] with each text."""
        q_values, features = self._network(states)
        # The policy's features have been fitted to the noise in these very logs, so the observation is better.
        is_vector = isinstance(states, np.ndarray) and states.dtype == np.float32
        if is_vector and states[0].size <= _WIDEST_OBSERVATION:
            return q_values, states.reshape(len(states), -1)
        return q_values, features

    def _outputs(self, states: States) -> list[tf.Tensor]:
        network = self._agent.task.network
        return [network(states).q_values, network.head_features(states)]


def distrust(support: float) -> str | None:
    """Says why an estimate cannot be trusted, if so."""
    if support >= LEAST_SUPPORT:
        return None
    return (
        f"The logs support only {support:.0%} of what the policy does, so its estimated return cannot be trusted: "
        "keep it nearer to them with a higher cql_weight or a lower ImplicitHead.beta, or log more of its actions."
    )


def time_limit(lengths: Lengths) -> int | None:
    """Returns the step at which all episodes that are still going are marked as ended, if there is one.

    Logs often mark a time limit so. An estimate that does not see the time would take it for a risk at every step.
    """
    longest = lengths.longest()
    is_limit = longest.terminated.all() and len(longest.steps) >= _FEWEST_AT_A_LIMIT
    return int(longest.steps[0]) if is_limit else None


def horizons(lengths: Lengths, gamma: float) -> np.ndarray:
    """Returns the probabilities that the logs would cut an episode after 1, 2, ... steps (Kaplan and Meier 1958)."""
    count = time_limit(lengths) or _MOST_LIFETIMES * int(lengths.rewards.max())
    if gamma < 1:
        count = min(count, math.ceil(math.log(_LAST_DISCOUNT, gamma)) if gamma else 1)
    cuts = np.bincount(lengths.rewards[~lengths.terminated], minlength=count + 1)[1:]
    endings = np.bincount(lengths.rewards, minlength=count + 1)[1:]
    going_on = len(lengths.rewards) - np.cumsum(endings)
    hazards = cuts[:count] / np.maximum(cuts[:count] + going_on[:count], 1)
    hazards[-1] = 1
    uncut = np.cumprod([1, *(1 - hazards[:-1])])
    return np.trim_zeros(uncut * hazards, "b")


def _survey(dataset: Dataset, gamma: float) -> tuple[list[float], Lengths]:
    """Returns the discounted returns of all the episodes, and their lengths."""
    returns = []
    lengths = []
    for episode in dataset.episodes(dataset.subset(np.ones(len(dataset.returns), bool))):
        rewards = episode.logged_rewards
        returns.append(sum(gamma**step * reward for step, reward in enumerate(rewards)))
        lengths.append((len(episode.actions), len(rewards), episode.terminated))
    steps, rewarded, terminated = np.array(lengths).T
    return returns, Lengths(steps, rewarded, terminated.astype(bool))


def _sample(lengths: np.ndarray, is_held_out: np.ndarray, most_steps: int) -> np.ndarray:
    """Chooses the same share of the held-out episodes and of the others, so that they have about so many steps."""
    share = most_steps / lengths.sum()
    rng = np.random.default_rng(0)
    chosen = np.zeros(len(lengths), bool)
    for group in (np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out)):
        chosen[rng.permutation(group)[: math.ceil(share * len(group))]] = True
    return chosen


def _described(inputs: np.ndarray, actions: np.ndarray) -> Choices:
    if inputs.ndim == 2:
        return Choices(inputs, actions.astype(np.int32))
    return Choices(inputs[np.arange(len(actions)), actions], np.zeros(len(actions), np.int32))


def _joined(parts: list[Choices]) -> Choices:
    return Choices(*map(np.concatenate, zip(*parts, strict=True)))


def _standardized(choices: Choices, like: np.ndarray) -> Choices:
    spread = like.std(axis=0, dtype=float)
    inputs = (choices.inputs - like.mean(axis=0, dtype=float)) / np.where(spread > 0, spread, 1)
    return Choices(inputs.clip(-_LARGEST_INPUT, _LARGEST_INPUT).astype(np.float32), choices.actions)
