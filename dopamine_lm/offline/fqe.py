"""Fitted Q evaluation (Le et al. 2019), on arrays. Its k-th regression is on r + gamma Q(s', policy(s')) of the one
before, and so gives the policy's return over k steps.

A small network learns features from those targets. Each regression is then solved exactly on its features, because the
noise of gradient steps would add up over hundreds of them.

Plain FQE is far too hopeful where a policy leaves the logs, and its error feeds on itself. So where the regression has
too few logged steps to go by, the logged action is valued in place of the policy's. That action leads back into the
logs, which the policy's may never do. The logged steps that did take such a rare action show how long it stays outside,
and that share of its time is valued like the worst logged episode.

N is the number of logged steps, and M that of states: the N in which those begin, and then each cut episode's last.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import seeded

_WIDTH = 64
_ROUNDS = 12  # of learning features, spread over the regressions
_FIRST_ROUNDS = 3  # before the first regression
_UPDATES = 200  # in a round
_BATCH_SIZE = 128
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 1.0  # makes the features forget the inputs that do not matter
_RIDGE = 0.01  # for features of length 1
# A leverage of 1/n says that a prediction rests on n logged steps. The logs support one that has 20, or that has as
# many as nine in ten of their own steps do, and at least 2.
_SUPPORTED_LEVERAGES = (1 / 20, 1 / 2)
_USUAL_SHARE = 0.9
# Five sums are valued alike: of the rewards, of all steps, and of three kinds of step in which the policy's action is
# rare. In an exit the logs took another, and in a probe the same. A stay is a probe after which it is rare again.
_SUMS = _REWARDS, _STEPS, _EXITS, _PROBES, _STAYS = range(5)


class Choices(NamedTuple):
    """An action in each of some states. Where actions are texts, the inputs describe them too, and each is number 0."""

    inputs: np.ndarray  # [M, any width]
    actions: np.ndarray  # [M]

    def at(self, rows: np.ndarray) -> "Choices":
        return Choices(self.inputs[rows], self.actions[rows])


@dataclasses.dataclass(frozen=True)
class Problem:
    """The logs, and what a policy would do in their states."""

    logged: Choices  # in a cut episode's last state, the policy's
    chosen: Choices
    rewards: np.ndarray  # [N]
    discounts: np.ndarray  # [N], 0 after an ending
    next_states: np.ndarray  # [N] indices
    steps: np.ndarray  # indices of those to regress on
    final_steps: np.ndarray | None  # if given, these alone stand for an episode's last step, and for no other
    starts: np.ndarray  # indices of the states whose value is wanted
    horizons: np.ndarray  # the probabilities that an episode may last 1, 2, ... steps at most
    worst_return: float  # of a logged episode, discounted


class Estimate(NamedTuple):
    value: float
    support: float  # the share of the policy's steps, discounted, in which the logs support its action


class FittedQ:
    """Holds the network and its compiled updates. Each estimate starts it afresh."""

    def __init__(self, input_width: int, num_actions: int, jit_compile: bool) -> None:
        self._num_actions = num_actions
        with building(), seeded(0):
            self._body = keras.Sequential([keras.Input([input_width]), *_block(bias_spread=0.5), *_block(0.0)])
            self._head = keras.layers.Dense(num_actions + 1, kernel_initializer="zeros")
            self._head.build((None, _WIDTH))
            self._weights = self._body.trainable_variables + self._head.trainable_variables
            self._optimizer = keras.optimizers.AdamW(_LEARNING_RATE, _WEIGHT_DECAY, beta_2=0.99)
            self._optimizer.exclude_from_weight_decay(var_names=["bias"])
            self._optimizer.build(self._weights)
        self._initial = [(each, np.array(each.numpy())) for each in (*self._weights, *self._optimizer.variables)]
        self._train = Compiled(self._updates, jit_compile)
        self._features = Compiled(lambda inputs: [self._body(inputs)], jit_compile=False)

    def estimate(self, problem: Problem, seed: int = 0, check: Callable[[], None] = lambda: None) -> Estimate:
        for variable, initial in self._initial:
            variable.assign(initial)
        rng = np.random.default_rng(seed)
        count = len(problem.horizons)
        period = max(1, count // _ROUNDS)
        gains = np.zeros((len(problem.rewards), len(_SUMS)), np.float32)
        gains[:, _REWARDS] = problem.rewards
        gains[:, _STEPS] = 1
        values = np.zeros((len(problem.chosen.actions), len(_SUMS)), np.float32)
        bounds = np.zeros(2, np.float32)  # of any return of so many steps
        at_starts = np.zeros(len(_SUMS))
        for index, probability in enumerate(problem.horizons):
            check()
            steps = problem.steps if index or problem.final_steps is None else problem.final_steps
            targets = gains[steps] + problem.discounts[steps, None] * values[problem.next_states[steps]]
            if index % period == 0 or index == 1:
                rate = _LEARNING_RATE * (1 - 0.8 * index / count)
                for _ in range(1 if index else _FIRST_ROUNDS):
                    self._learn(problem.logged.at(steps), targets[:, _REWARDS], rate, rng)
                backup = _Backup(problem, self._encoded(problem.logged), self._encoded(problem.chosen), steps)
            values = backup.values(targets)
            reachable = problem.rewards + problem.discounts * bounds[:, None]
            bounds = np.array([reachable[0].min(), reachable[1].max()])
            values[:, _REWARDS] = values[:, _REWARDS].clip(*bounds)
            values[:, _STEPS] = values[:, _STEPS].clip(1, index + 1)
            values[:, _EXITS:] = values[:, _EXITS:].clip(0, values[:, _STEPS, None])
            at_starts += probability * values[problem.starts].mean(axis=0, dtype=float)
        return _with_time_outside(at_starts, problem)

    def _learn(self, logged: Choices, targets: np.ndarray, rate: float, rng: np.random.Generator) -> None:
        standardized = (targets - targets.mean()) / (targets.std(dtype=float).astype(np.float32) or 1)
        rows = rng.integers(len(targets), size=(_UPDATES, _BATCH_SIZE))
        self._train(*logged.at(rows), standardized[rows], np.array(rate, np.float32))

    def _encoded(self, choices: Choices) -> Choices:
        return Choices(self._features(choices.inputs)[0], choices.actions)

    def _updates(self, inputs: tf.Tensor, actions: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor) -> list[tf.Tensor]:
        def update(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
            inputs, actions, targets = batch
            with tf.GradientTape() as tape:
                outputs = self._head(self._body(inputs))  # a value of the state, after an advantage of each action
                advantages = tf.reduce_sum(outputs[:, :-1] * tf.one_hot(actions, self._num_actions), axis=1)
                loss = tf.reduce_mean(tf.square(outputs[:, -1] + advantages - targets))
            self._optimizer.apply(tape.gradient(loss, self._weights), self._weights)
            return loss

        self._optimizer.learning_rate = rate
        return [tf.map_fn(update, (inputs, actions, targets), fn_output_signature=tf.float32, parallel_iterations=1)]


def _block(bias_spread: float) -> list[keras.layers.Layer]:
    dense = keras.layers.Dense(
        _WIDTH, kernel_initializer="lecun_normal", bias_initializer=keras.initializers.RandomNormal(0, bias_spread)
    )
    return [dense, keras.layers.LayerNormalization(center=False, scale=False), keras.layers.ReLU()]


def _with_time_outside(sums: np.ndarray, problem: Problem) -> Estimate:
    value, steps, exits, probes, stays = sums.tolist()
    staying = min(stays / probes, float(problem.discounts.max())) if probes else 0.0
    outside = exits * sum(staying**step for step in range(len(problem.horizons)))
    inside = steps - exits
    support = inside / (inside + outside)
    return Estimate(support * value + (1 - support) * min(value, problem.worst_return), support)


class _Backup:
    """On fixed features, maps the targets of some logged steps to the policy's values in all M states."""

    def __init__(self, problem: Problem, logged: Choices, chosen: Choices, steps: np.ndarray) -> None:
        self._regression = regression = Regression(logged.at(steps))
        usual = np.quantile(regression.leverages(regression.groups), _USUAL_SHARE)
        threshold = np.clip(usual, *_SUPPORTED_LEVERAGES)
        is_rare = regression.leverages(regression.grouped(chosen)) > threshold
        differs = (chosen.actions != logged.actions) | (chosen.inputs != logged.inputs).any(axis=1)
        is_exit = is_rare & differs
        inputs = np.where(is_exit[:, None], logged.inputs, chosen.inputs)
        actions = np.where(is_exit, logged.actions, chosen.actions)
        self._valued = regression.grouped(Choices(inputs, actions))

        going_on = steps[problem.discounts[steps] > 0]  # a final step cannot show how long the policy stays outside
        probes = going_on[(is_rare & ~differs)[going_on]]
        self._counts = np.zeros((len(is_rare), len(_SUMS)), np.float32)
        self._counts[:, _EXITS] = is_exit
        self._counts[probes, _PROBES] = 1
        self._counts[probes, _STAYS] = problem.discounts[probes] * is_rare[problem.next_states[probes]]

    def values(self, targets: np.ndarray) -> np.ndarray:
        """Maps [steps, 5] to [M, 5]."""
        return self._regression.predict(targets, self._valued) + self._counts


Groups = dict[int, tuple[np.ndarray, np.ndarray]]  # by action: its rows, and their features


class Regression:
    """A ridge regression for each action, which is drawn towards one that all actions share."""

    def __init__(self, logged: Choices) -> None:
        self._mean = logged.inputs.mean(axis=0)
        self._length = np.sqrt(logged.inputs.var(axis=0).sum()) + np.float32(1e-3)
        self.groups = self.grouped(logged)
        self._ridge = np.diag([*[_RIDGE] * len(self._mean), 1e-6])  # a constant passes unchanged
        self._grams = {action: features.T.astype(float) @ features for action, (_, features) in self.groups.items()}
        self._inverses = {action: np.linalg.inv(gram + self._ridge) for action, gram in self._grams.items()}
        self._shared_inverse = np.linalg.inv(sum(self._grams.values()) + self._ridge)

    def grouped(self, choices: Choices) -> Groups:
        features = np.pad((choices.inputs - self._mean) / self._length, [(0, 0), (0, 1)], constant_values=1)
        order = np.argsort(choices.actions, kind="stable")
        actions, firsts = np.unique(choices.actions[order], return_index=True)
        by_action = zip(actions.tolist(), np.split(order, firsts[1:]), strict=True)
        return {action: (rows, features[rows]) for action, rows in by_action}

    def predict(self, targets: np.ndarray, at: Groups) -> np.ndarray:
        """Fits each column of the logged steps' targets, and returns what that predicts for other choices."""
        mean = targets.mean(axis=0, dtype=float).astype(np.float32)
        moments = {action: features.T @ (targets[rows] - mean) for action, (rows, features) in self.groups.items()}
        shared = self._shared_inverse @ sum(moments.values())
        predictions = np.empty((_count(at), targets.shape[1]), np.float32)
        for action, (rows, features) in at.items():
            weights = shared
            if action in moments:
                weights = shared + self._inverses[action] @ (moments[action] - self._grams[action] @ shared)
            predictions[rows] = features @ weights.astype(np.float32) + mean
        return predictions

    def leverages(self, at: Groups) -> np.ndarray:
        """Returns the variance of each prediction, in units of a target's."""
        leverages = np.full(_count(at), np.inf)
        for action in at.keys() & self._inverses.keys():
            rows, features = at[action]
            leverages[rows] = np.sum(features @ self._inverses[action] * features, axis=1)
        return leverages


def _count(groups: Groups) -> int:
    return sum(len(rows) for rows, _ in groups.values())
