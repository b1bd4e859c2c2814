"""Keras's optimizers under gin names. The arguments are spelled out so that a misspelt one is an error."""

import keras

from dopamine_lm.config.parts import configurable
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
) -> keras.optimizers.Optimizer:
    return _keras_optimizer(keras.optimizers.RMSprop, locals())


def _keras_optimizer(kind: type, arguments: dict[str, object]) -> keras.optimizers.Optimizer:
    try:
        return kind(**arguments)
    except ValueError as error:  # such as two kinds of clipping at once
        raise UserError(f"{kind.__name__}: {error}") from None
