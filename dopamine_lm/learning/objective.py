"""Calls a loss with the arguments that it asks for, and checks what it returns."""

import inspect
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from dopamine_lm.config.values import PositiveCount, checked
from dopamine_lm.errors import UserError
from dopamine_lm.learning.losses import Loss, LossOutput
from dopamine_lm.replay.batches import Batch, Window


class Sample(NamedTuple):
    """What is drawn from replay for a loss."""

    batch: Batch
    window: Window | tuple[()] = ()


class Objective:
    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.needs_target = bool(getattr(loss, "needs_target", True))
        self.learns_values = bool(getattr(loss, "learns_values", True))
        self.window_length = checked(
            "A loss's window_length", PositiveCount | None, getattr(loss, "window_length", None)
        )
        # Keras's own __call__ takes only tensors by position.
        is_plain_layer = isinstance(loss, keras.layers.Layer) and type(loss).__call__ is keras.layers.Layer.__call__
        self._function: Any = loss.call if is_plain_layer else loss  # type: ignore[attr-defined]
        parameters = list(inspect.signature(self._function).parameters)
        self._takes_step = "step" in parameters[4:]
        if bool(self.window_length) != ("window" in parameters[4:]) and "kwargs" not in parameters:
            raise UserError(f"{type(loss).__name__} needs both a `window_length` and a parameter `window`, or neither.")

    def __call__(self, online: Any, target: Any, sample: Sample, seed: tf.Tensor, step: tf.Tensor) -> LossOutput:
        extras = ({"step": step} if self._takes_step else {}) | ({"window": sample.window} if sample.window else {})
        output = self._function(online, target if self.needs_target else None, sample.batch, seed, **extras)
        match output:
            case (loss, errors, dict() as metrics) if (
                getattr(loss, "shape", None) == ()
                and getattr(errors, "shape", None) == sample.batch.actions.shape
                and all(tf.convert_to_tensor(metric).shape == () for metric in metrics.values())
            ):
                return tf.cast(loss, tf.float32), tf.cast(errors, tf.float32), metrics
        raise UserError(
            f"DQNAgent.loss must return a scalar loss, each transition's error and a dict of scalars, not {output}."
        )
