"""Keras's optimizers under gin names, and schedules for their rates.

The arguments are spelled out so that a misspelt one is an error.
"""

import math
from typing import Protocol

import keras
import tensorflow as tf

from dopamine_lm.config import state
from dopamine_lm.config.parts import configurable, record, resumed_value
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Count, Decay, Fraction, NonNegative, Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.networks.variables import Variable


@configurable()
def Adam(
    learning_rate: NonNegative = 1e-3,
    beta_1: Decay = 0.9,
    beta_2: Decay = 0.999,
    epsilon: Positive = 1e-7,
    amsgrad: bool = False,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: bool = False,
    ema_momentum: Fraction = 0.99,
    ema_overwrite_frequency: PositiveCount | None = None,
    gradient_accumulation_steps: PositiveCount | None = None,
) -> keras.optimizers.Optimizer:
    """Returns Keras's Adam (Kingma and Ba 2015). The arguments are Keras's own."""
    return _keras_optimizer(keras.optimizers.Adam, locals())


@configurable()
def AdamW(
    learning_rate: NonNegative = 1e-3,
    beta_1: Decay = 0.9,
    beta_2: Decay = 0.999,
    epsilon: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    global_clipnorm: Positive | None = None,
) -> keras.optimizers.Optimizer:
    """Loshchilov and Hutter 2019, as PyTorch and Optax compute it. Biases and norms do not decay."""
    return _AdamW(**locals())


class _AdamW(keras.optimizers.Adam):
    """Keras adds ε before Adam's bias correction, which makes it 30 times larger at first. This adds it after."""

    def __init__(self, epsilon: float, weight_decay: float, **arguments: object) -> None:
        super().__init__(epsilon=epsilon, **arguments)
        self._epsilon = epsilon
        self._kernel_decay = weight_decay

    def update_step(self, gradient: tf.Tensor, variable: Variable, learning_rate: tf.Tensor) -> None:
        """Decays a kernel, and takes Adam's step. The gradient has the variable's shape."""
        if self._kernel_decay and len(variable.shape) > 1:
            self.assign_sub(variable, variable * self._kernel_decay * learning_rate)
        step = keras.ops.cast(self.iterations + 1, variable.dtype)
        self.epsilon = self._epsilon * keras.ops.sqrt(1 - keras.ops.power(self.beta_2, step))
        super().update_step(gradient, variable, learning_rate)
        self.epsilon = self._epsilon


@configurable()
def SGD(learning_rate: NonNegative = 1e-2, momentum: Fraction = 0.0) -> keras.optimizers.Optimizer:
    """Returns Keras's stochastic gradient descent."""
    return keras.optimizers.SGD(learning_rate, float(momentum))


@configurable()
def RMSprop(
    learning_rate: NonNegative = 1e-3,
    rho: Decay = 0.9,
    momentum: Fraction = 0.0,
    epsilon: Positive = 1e-7,
    centered: bool = False,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: bool = False,
    ema_momentum: Fraction = 0.99,
    ema_overwrite_frequency: PositiveCount | None = None,
    gradient_accumulation_steps: PositiveCount | None = None,
    initial_mean_square: NonNegative = 0.0,
) -> keras.optimizers.Optimizer:
    """Returns Keras's RMSprop. The arguments are Keras's, but for `initial_mean_square`, which is 1 in Dopamine."""
    return _keras_optimizer(_RMSprop, locals())


class _RMSprop(keras.optimizers.RMSprop):
    """Keras starts the gradients' mean square at 0. TF1, and so Dopamine, starts it at 1."""

    def __init__(self, initial_mean_square: float, **arguments: object) -> None:
        super().__init__(**arguments)
        self._initial_mean_square = initial_mean_square

    def build(self, variables: list[Variable]) -> None:
        """Makes the optimizer's variables, and fills the mean squares."""
        super().build(variables)
        for variable in self.variables:
            if variable.name.endswith("_velocity"):
                variable.assign(keras.ops.full_like(variable, self._initial_mean_square))


def require_honoured(optimizer: keras.optimizers.Optimizer) -> None:
    """Refuses the options that take effect only in Keras's `fit`."""
    if not isinstance(optimizer.learning_rate, keras.Variable):
        raise UserError("Give the optimizer a number as its rate, and use DQNAgent.learning_rate_schedule.")
    if getattr(optimizer, "use_ema", False) and not optimizer.ema_overwrite_frequency:
        raise UserError("The optimizer's use_ema does nothing without ema_overwrite_frequency. Set both, or neither.")
    if getattr(optimizer, "loss_scale_factor", None) or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise UserError("The optimizer must not scale the loss, because we do that ourselves under float16.")


def _keras_optimizer(kind: type, arguments: dict[str, object]) -> keras.optimizers.Optimizer:
    name = kind.__name__.lstrip("_")
    if not arguments["use_ema"]:
        report_ignored(name, ["ema_momentum", "ema_overwrite_frequency"], "use_ema is False")
    try:
        return kind(**arguments)
    except ValueError as error:  # such as two kinds of clipping at once
        raise UserError(f"{name}: {error}") from None


class RateSchedule(Protocol):
    """Changes the learning rate over a run."""

    def factor(self, step: int) -> float:
        """Returns the factor on the optimizer's rate, at this count of agent steps."""


@configurable()
class LinearDecay:
    """Falls from 1 to `final_factor` over `period` agent steps, and stays there."""

    def __init__(self, period: PositiveCount = 100_000, final_factor: Fraction = 0.05) -> None:
        self._period = period
        self._final_factor = final_factor

    def factor(self, step: int) -> float:
        """Returns the factor on the optimizer's rate, at this count of agent steps."""
        return 1.0 - (1.0 - self._final_factor) * min(1.0, step / self._period)


@configurable()
class CosineDecay:
    """Rises from 0 to 1 by step `warm_up`, then falls along half a cosine to `final_factor` at step `period`.

    Args:
        warm_up: 'auto' is a quarter of the period in a run that starts from another, and otherwise 0. At the full
            rate, a fresh optimizer's first steps on a nearly empty replay would undo what that run learned.
    """

    def __init__(
        self, period: PositiveCount = 100_000, final_factor: Fraction = 0.05, warm_up: Count | Auto = 0
    ) -> None:
        if warm_up == "auto":
            as_it_began = resumed_value("CosineDecay", "warm_up") or 0
            warm_up = period // 4 if state.started_from else as_it_began
            record("CosineDecay", "warm_up", warm_up)
        if warm_up >= period:
            raise UserError(f"CosineDecay.warm_up, {warm_up}, must be below its period, {period}.")
        self._period = period
        self._final_factor = final_factor
        self._warm_up = warm_up

    def factor(self, step: int) -> float:
        """Returns the factor on the optimizer's rate, at this count of agent steps."""
        if step < self._warm_up:
            return step / self._warm_up
        progress = min(1.0, (step - self._warm_up) / (self._period - self._warm_up))
        return self._final_factor + (1.0 - self._final_factor) * (1.0 + math.cos(math.pi * progress)) / 2
