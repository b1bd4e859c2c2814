"""The losses of the DQN family. B is the batch, A the actions, K the atoms or quantiles.

A transition's `error` is its own loss, before importance weighting. Prioritized replay makes its priority of that.
A reward unit, `Values.unit`, is the size of a typical reward. It is 1 on CartPole, and wherever nothing is scaled.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Protocol, cast

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Fraction, Positive, PositiveCount, checked
from dopamine_lm.errors import UserError
from dopamine_lm.learning.loss_math import (
    gaussian_histogram,
    greedy_actions,
    huber,
    project,
    quantile_huber,
    select,
    soft_policy,
    soft_value,
)
from dopamine_lm.networks.distributions import Categorical, HLGauss, ImplicitQuantiles, Quantiles, Values
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.q_network import Layer, QNetwork
from dopamine_lm.networks.scaling import Auto, in_units
from dopamine_lm.networks.variables import holds_layers
from dopamine_lm.replay.batches import Batch, Sample

LossOutput = tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]  # the scalar loss, the errors [B], and scalars to log

_REQUIRED_PARAMETERS = 4  # of a loss: online, target, batch and seed


class Loss(Protocol):
    """A loss owns its forward passes. Its own layers and variables are trained and saved with the network's.

    These are optional: a parameter `step`, which gets the agent's step count as an int64 tensor; an attribute
    `window_length` with a parameter `window`, which gets that many steps as a `Window`; an attribute
    `needs_target = False`, which saves the target network and makes `target` None; `learns_values = False`, if
    the head's outputs are no returns and must not follow the rewards' scale; `begin_training`, as a hook has
    it; and `label_replay(learner, replay)`, which runs before each round of updates and returns a target for each
    slot of replay. A batch's rewards are then those targets, and its discounts 0.

    Two more serve language models: `bootstraps = False` spares them the next observations, and
    `draw(replay, batches, rng, tally)` chooses each update's slots, in place of `replay.sample`.
    """

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        """Returns the scalar to minimize, each transition's error [B] for priorities, and scalars to log.

        `online(batch.observations, seed, training=True).q_values` is [B, A]. `seed` is two int64, new at
        each update, for noisy layers and for `tf.random.stateless_*`.
        """


class HuberLoss(Protocol):
    """A loss that regresses by the Huber loss."""

    @property
    def huber_delta(self) -> float | Auto | None:
        """Where the loss turns from quadratic to linear. 'auto' is one reward unit, and None never."""


class UnitlessLoss:
    """The base of our losses. They measure their errors in reward units, so their gradients need no gain."""

    is_unitless = True
    compares_actions = True  # so it would learn nothing where a state has one action

    @property
    def has_variables(self) -> bool:
        """Whether it must be called once before the optimizer is built, as a subclass with layers must."""
        return holds_layers(self)


@configurable()
class QLearningLoss(UnitlessLoss):
    """Regresses on the greedy next action: by Huber loss, quantile Huber loss or cross-entropy, as the head needs.

    Args:
        double: the online network chooses that action (van Hasselt et al. 2016).
        huber_delta: where the loss turns from quadratic to linear. 'auto' is one reward unit, and None never.
        scale: multiplies each transition's loss. At 2, a quadratic loss is the squared error itself.
    """

    def __init__(
        self, double: bool = False, huber_delta: Positive | Auto | None = "auto", scale: Positive = 1.0
    ) -> None:
        self._double = double
        self._scale = scale
        self.huber_delta = huber_delta

    def require_head(self, head: Layer) -> None:
        """Refuses a head that these settings cannot train."""
        _require_huber_for_quantiles(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        """Returns the scalar loss, the errors [B] and the metrics, as `Loss` describes."""
        now = online(batch.observations, fold_in(seed, 0), training=True)
        errors = self.transition_losses(now, online, target, batch, seed)
        return _output(now, errors, batch)

    def transition_losses(
        self, now: Values, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor
    ) -> tf.Tensor:
        """Returns each transition's loss, [B]. `now` is the online network's output for the batch's states."""
        after = target(batch.next_observations, fold_in(seed, 1))
        chooser = online(batch.next_observations, fold_in(seed, 2)) if self._double else after
        next_actions = greedy_actions(chooser.q_values, batch.next_action_mask)
        is_c51 = now.logits is not None and now.sigma is None
        if is_c51:  # the target is a distribution, which is shifted and then projected back onto the atoms
            returns = batch.rewards[:, None] + batch.discounts[:, None] * now.atoms
            probabilities = tf.nn.softmax(select(after.logits, next_actions))
            targets = project(returns, probabilities, now.atoms)
            return self._scale * _cross_entropy(now, targets, batch)
        next_values = select(_returns(after), next_actions)  # [B, K]. For plain DQN, K is 1 and this is max Q.
        targets = batch.rewards[:, None] + batch.discounts[:, None] * next_values  # R + γⁿ Q_target(s', a*)
        return self._scale * regression(now, targets, batch, self.huber_delta)


@configurable()
@dataclasses.dataclass(eq=False)
class MunchausenLoss(UnitlessLoss):
    """Soft Q-learning that adds the taken action's log-probability to the reward (Vieillard et al. 2020).

    Args:
        temperature: of the target network's softmax policy, the paper's tau. 'auto' is 0.03 reward units.
        bonus_scale: alpha. At 0 this is soft Q-learning.
        bonus_limit: the bonus is cut at minus this before it is scaled. 'auto' is one reward unit.
    """

    temperature: Positive | Auto = "auto"
    bonus_scale: Fraction = 0.9
    bonus_limit: Positive | Auto = "auto"
    huber_delta: Positive | Auto | None = "auto"

    def require_head(self, head: Layer) -> None:
        """Refuses a categorical head, and quantiles without a `huber_delta`."""
        distribution = _distribution(self, head)
        if isinstance(distribution, Categorical):
            raise UserError(
                f"MunchausenLoss regresses on values or quantiles, and cannot train {_binding(distribution)}. "
                "Set that to None, @HLGauss, @Quantiles or @ImplicitQuantiles."
            )
        _require_huber_for_quantiles(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        """Returns the scalar loss, the errors [B] and the metrics, as `Loss` describes."""
        now = online(batch.observations, fold_in(seed, 0), training=True)
        before = target(batch.observations, fold_in(seed, 1))
        after = target(batch.next_observations, fold_in(seed, 1))
        temperature = in_units(self.temperature, 0.03, now.unit)
        bonus_limit = in_units(self.bonus_limit, 1.0, now.unit)
        _, log_policy = soft_policy(before.q_values, batch.action_mask, temperature)
        bonus = tf.maximum(select(log_policy, batch.actions), -bonus_limit)
        rewards = batch.rewards + self.bonus_scale * bonus
        next_policy, next_log_policy = soft_policy(after.q_values, batch.next_action_mask, temperature)
        next_values = tf.reduce_sum(next_policy[..., None] * (_returns(after) - next_log_policy[..., None]), axis=1)
        targets = rewards[:, None] + batch.discounts[:, None] * next_values
        errors = regression(now, targets, batch, self.huber_delta)
        return _output(now, errors, batch)


@configurable()
class SoftQLoss(UnitlessLoss):
    """Regresses on the value of the best policy that pays 1 / beta for each nat of KL to a prior (Fox et al. 2016).

    The prior is the language model's in generation, and elsewhere uniform over the allowed actions. A `beta` of
    'auto' is 10 for each reward unit.
    """

    def __init__(self, beta: Positive | Auto = "auto", huber_delta: Positive | None = None) -> None:
        self._beta = beta
        self.huber_delta = huber_delta

    def require_head(self, head: Layer) -> None:
        """Refuses a head that learns more than the mean return."""
        require_mean_values(self, head)

    def __call__(self, online: QNetwork, target: QNetwork, batch: Batch, seed: tf.Tensor) -> LossOutput:
        """Returns the scalar loss, the errors [B] and the metrics, as `Loss` describes."""
        now = online(batch.observations, fold_in(seed, 0), training=True)
        after = target(batch.next_observations, fold_in(seed, 1))
        log_prior = tf.zeros_like(after.q_values) if after.log_prior is None else after.log_prior
        beta = in_units(self._beta, 10.0, 1 / now.unit)
        next_values = soft_value(after.q_values, log_prior, batch.next_action_mask, beta)
        targets = (batch.rewards + batch.discounts * next_values)[:, None]
        errors = regression(now, targets, batch, self.huber_delta)
        return _output(now, errors, batch)


def make_loss(loss: Callable[..., object], setting: str) -> Loss:
    """Returns the loss that a setting names: a function as it is, and a class's instance."""
    made = loss if inspect.isfunction(loss) else instance(loss, setting, "__call__")
    parameters = list(inspect.signature(_function_of(made)).parameters)
    has_length = bool(window_length_of(made))
    takes_window = "window" in parameters[_REQUIRED_PARAMETERS:]
    if has_length != takes_window and "kwargs" not in parameters:
        raise UserError(f"{type(made).__name__} needs both a `window_length` and a parameter `window`, or neither.")
    return made


def window_length_of(loss: Loss) -> int | None:
    """Returns how many steps after each state the loss reads, if it reads a window."""
    return checked("A loss's window_length", PositiveCount | None, getattr(loss, "window_length", None))


def call_loss(
    loss: Loss, online: QNetwork, target: QNetwork | None, sample: Sample, seed: tf.Tensor, step: tf.Tensor
) -> LossOutput:
    """Calls a loss with the arguments that it asks for, and checks what it returns."""
    function = _function_of(loss)
    parameters = list(inspect.signature(function).parameters)
    optional = {}
    if "step" in parameters[_REQUIRED_PARAMETERS:]:
        optional["step"] = step
    if sample.window:
        optional["window"] = sample.window
    if not getattr(loss, "needs_target", True):
        target = None
    output = function(online, target, sample.batch, seed, **optional)
    match output:
        case (total, errors, dict() as metrics) if (
            getattr(total, "shape", None) == ()
            and getattr(errors, "shape", None) == sample.batch.actions.shape
            and all(tf.convert_to_tensor(metric).shape == () for metric in metrics.values())
        ):
            return tf.cast(total, tf.float32), tf.cast(errors, tf.float32), metrics
    raise UserError(
        f"DQNAgent.loss must return a scalar loss, each transition's error and a dict of scalars, not {output}."
    )


def _function_of(loss: Loss) -> Callable[..., object]:
    """Keras's own `__call__` takes only tensors by position, so a plain layer is called by its `call`."""
    is_plain_layer = isinstance(loss, keras.layers.Layer) and type(loss).__call__ is keras.layers.Layer.__call__
    return cast(keras.layers.Layer, loss).call if is_plain_layer else loss


def require_plain_values(loss: object, head: Layer) -> None:
    """Refuses a head that has a distribution, for a loss that works on Q-values alone."""
    distribution = _distribution(loss, head)
    if distribution is not None:
        raise UserError(
            f"{type(loss).__name__} works on plain values, and cannot train {_binding(distribution)}. Set that to None."
        )


def require_mean_values(loss: HuberLoss, head: Layer) -> None:
    """Refuses any head but plain values and HL-Gauss, which also has one number as its target."""
    if isinstance(_distribution(loss, head), HLGauss):
        _require_huber_for_quantiles(loss, head)
    else:
        require_plain_values(loss, head)


def weighted(errors: tf.Tensor, taken: tf.Tensor, batch: Batch) -> LossOutput:
    """Makes a loss's output from its errors [B], by their importance weights. It logs the mean of `taken`, [B, ...]."""
    return tf.reduce_mean(batch.weights * errors), errors, {"mean_q": tf.reduce_mean(taken)}


def _distribution(loss: object, head: Layer) -> object:
    """Returns the head's distribution or None, and refuses a head that needs a loss of its own."""
    own_loss = getattr(head, "trained_by", None)
    if own_loss:
        names = f"{type(loss).__name__} cannot train an {type(head).__name__}"
        raise UserError(f"{names}. Set DQNAgent.loss = @{own_loss}.")
    return getattr(head, "distribution", None)


def _binding(distribution: object) -> str:
    return f"QHead.distribution = @{type(distribution).__name__}"


def _require_huber_for_quantiles(loss: HuberLoss, head: Layer) -> None:
    distribution = _distribution(loss, head)
    if isinstance(distribution, Categorical | HLGauss):
        report_ignored(type(loss).__name__, ["huber_delta"], f"@{type(distribution).__name__} learns by cross-entropy")
    if loss.huber_delta is None and isinstance(distribution, Quantiles | ImplicitQuantiles):
        raise UserError(
            f"With {type(loss).__name__}.huber_delta = None, {_binding(distribution)} would learn expectiles and not "
            "quantiles. Set it to a number, such as 1."
        )


def _returns(values: Values) -> tf.Tensor:
    """Returns [B, A, K] equally likely returns: the quantiles, or the mean alone."""
    return values.q_values[..., None] if values.quantiles is None else values.quantiles


def regression(now: Values, targets: tf.Tensor, batch: Batch, delta: float | Auto | None) -> tf.Tensor:
    """Returns the errors [B] of the taken actions' values against equally likely targets [B, K], in reward units."""
    taken = select(_returns(now), batch.actions)
    targets = tf.stop_gradient(targets)
    if now.sigma is not None:
        histograms = gaussian_histogram(targets[:, 0], now.atoms, now.sigma)
        return _cross_entropy(now, histograms, batch)
    knee = None if delta is None else in_units(delta, 1.0, now.unit) / now.unit
    if now.quantiles is None:
        return huber((targets - taken) / now.unit, knee)[:, 0]
    assert knee is not None
    return quantile_huber(taken / now.unit, now.fractions, targets / now.unit, knee)


def _cross_entropy(now: Values, probabilities: tf.Tensor, batch: Batch) -> tf.Tensor:
    log_probabilities = tf.nn.log_softmax(select(now.logits, batch.actions))
    return -tf.reduce_sum(tf.stop_gradient(probabilities) * log_probabilities, axis=-1)


def _output(now: Values, errors: tf.Tensor, batch: Batch) -> LossOutput:
    return weighted(errors, select(_returns(now), batch.actions), batch)
