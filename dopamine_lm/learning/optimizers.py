"""Keras's optimizers under gin names. The arguments are spelled out so that a misspelt one is an error."""

from typing import Any

import keras

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Decay, Fraction, NonNegative, Positive, PositiveCount
from dopamine_lm.errors import UserError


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

    def __init__(self, epsilon: float, weight_decay: float, **arguments: Any) -> None:
        super().__init__(epsilon=epsilon, **arguments)
        self._epsilon, self._kernel_decay = epsilon, weight_decay

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self._kernel_decay and len(variable.shape) > 1:
            self.assign_sub(variable, variable * self._kernel_decay * learning_rate)
        step = keras.ops.cast(self.iterations + 1, variable.dtype)
        self.epsilon = self._epsilon * keras.ops.sqrt(1 - keras.ops.power(self.beta_2, step))
        super().update_step(gradient, variable, learning_rate)
        self.epsilon = self._epsilon


@configurable()
def SGD(learning_rate: NonNegative = 1e-2, momentum: Fraction = 0.0) -> keras.optimizers.Optimizer:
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
    return _keras_optimizer(_RMSprop, locals())


class _RMSprop(keras.optimizers.RMSprop):
    """Keras starts the gradients' mean square at 0. TF1, and so Dopamine, starts it at 1."""

    def __init__(self, initial_mean_square: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._initial_mean_square = initial_mean_square

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        for variable in self.variables:
            if variable.name.endswith("_velocity"):
                variable.assign(keras.ops.full_like(variable, self._initial_mean_square))


def require_honoured(optimizer: keras.optimizers.Optimizer) -> None:
    """Refuses the options that take effect only in Keras's `fit`."""
    if getattr(optimizer, "use_ema", False) and not optimizer.ema_overwrite_frequency:
        raise UserError("The optimizer's use_ema does nothing without ema_overwrite_frequency. Set both, or neither.")
    if getattr(optimizer, "loss_scale_factor", None) or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise UserError("The optimizer must not scale the loss, because we do that ourselves under float16.")


def _keras_optimizer(kind: type, arguments: dict[str, object]) -> keras.optimizers.Optimizer:
    if not arguments["use_ema"]:
        report_ignored(kind.__name__.lstrip("_"), ["ema_momentum", "ema_overwrite_frequency"], "use_ema is False")
    try:
        return kind(**arguments)
    except ValueError as error:  # such as two kinds of clipping at once
        raise UserError(f"{kind.__name__.lstrip('_')}: {error}") from None
