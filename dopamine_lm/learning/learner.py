"""The compiled update: the loss, its gradients, a check that they are finite, and the optimizer."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.learning.augmentation import RandomShift
from dopamine_lm.learning.losses import Loss
from dopamine_lm.learning.optimizers import require_honoured
from dopamine_lm.networks.noise import fold_in
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.buffer import Batch
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.scope import building

UpdateResult = tuple[np.ndarray, dict[str, np.ndarray]]  # the errors [U, B], and metrics [U] by name
Gradients = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]  # with the errors, and the metrics as one vector

_UPDATES_PER_LOOP = 32  # bounds the memory that the sampled batches take
_LOOP_BELOW_PARAMETERS = 500_000
_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWTH = 2.0 ** (1 / 2000)  # doubles over 2,000 updates that do not overflow


class NotFinite(ArithmeticError):
    """An update was withheld from the weights, because its loss or gradient was NaN or infinite."""


class Learner:
    def __init__(
        self,
        online: QNetwork,
        target: QNetwork,
        loss: Loss,
        optimizer: keras.optimizers.Optimizer,
        augmentation: RandomShift | None,
        seed: int,
        jit_compile: bool,
        batches_per_update: int = 1,
    ) -> None:
        if hasattr(loss, "require_head"):  # ours refuse, before any training, a head that they cannot train
            loss.require_head(online.head)
        require_honoured(optimizer)
        self.online, self.target, self.loss = online, target, loss
        self.updates, self.batches_per_update = 0, batches_per_update
        self._optimizer, self._augmentation, self._seed = optimizer, augmentation, seed
        self._trainable = online.trainable_variables
        # A loop saves a small network the cost of a call. It makes convolutions ten times slower on a CPU.
        is_small = sum(math.prod(variable.shape) for variable in self._trainable) < _LOOP_BELOW_PARAMETERS
        is_dense = all(len(variable.shape) <= 2 for variable in self._trainable)
        has_one_shape = online.combiner is None  # each count of updates would be compiled for each shape
        self.updates_per_call = (
            _UPDATES_PER_LOOP if is_small and is_dense and has_one_shape and batches_per_update == 1 else 1
        )
        self._scales_loss = online.computes_in_float16  # small gradients vanish in float16
        with building():
            if not isinstance(optimizer.learning_rate, keras.Variable):
                raise UserError("Give the optimizer a number as its rate, and use DQNAgent.learning_rate_schedule.")
            self._base_rate = float(optimizer.learning_rate)
            optimizer.build(self._trainable)
            self._loss_scale = tf.Variable(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        self._metric_names: list[str] = []
        self._update_each = Compiled(self._update_in_a_loop, jit_compile)
        self._move_target = Compiled(self._move_target_by, jit_compile=False)
        self.sync_target()

    def sync_target(self, share: float = 1.0) -> None:
        """Moves the target network this share of the way to the online one."""
        self._move_target(*([] if share == 1 else [np.array(share, np.float32)]))

    def start_updates(self, batches: Batch, rate_factor: float) -> Callable[[], UpdateResult]:
        """Begins to learn from U batches in turn, in the background. The result waits for the outcome."""
        seed = np.array([self._seed, self.updates * self.batches_per_update], np.int64)
        wait = self._update_each.start(seed, np.array(self._base_rate * rate_factor, np.float32), batches)
        self.updates += len(batches.actions) // self.batches_per_update
        return lambda: self._result(*wait())

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "target": self.target.weights(),
            "optimizer": [np.array(variable.numpy()) for variable in self._optimizer.variables],
            "loss_scale": float(self._loss_scale),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self.target.load(state["target"])
        self._optimizer.set_weights(state["optimizer"])
        self._loss_scale.assign(state["loss_scale"])

    def _result(self, errors: np.ndarray, scalars: np.ndarray) -> UpdateResult:
        is_finite, *columns = scalars.T
        metrics = dict(zip(self._metric_names, columns, strict=True))
        if not is_finite.all():
            loss, norm = (metrics[name][is_finite.argmin()] for name in ("loss", "gradient_norm"))
            raise NotFinite(f"the loss is {loss} and the gradient norm {norm}")
        return errors, metrics

    def _gradients(self, seed: tf.Tensor, batch: Batch) -> Gradients:
        if self._augmentation:
            batch = batch._replace(
                observations=self._augmentation.augment(batch.observations, fold_in(seed, 254)),
                next_observations=self._augmentation.augment(batch.next_observations, fold_in(seed, 255)),
            )
        sources = [v.value if isinstance(v, keras.Variable) else v for v in self._trainable]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            loss, errors, metrics = _checked(self.loss(self.online, self.target, batch, seed), batch)
        scale = tf.identity(self._loss_scale) if self._scales_loss else 1.0
        gradients = tape.gradient(loss, sources, tf.convert_to_tensor(scale), unconnected_gradients="zero")
        metrics = {name: tf.cast(value, tf.float32) for name, value in {**metrics, "loss": loss}.items()}
        self._metric_names = [*metrics, "gradient_norm"]
        return [tf.convert_to_tensor(each) / scale for each in gradients], errors, tf.stack(list(metrics.values()))

    def _mean_gradients(self, seeds: tf.Tensor, batches: Batch) -> Gradients:
        """In a loop, so that one batch's activations are freed before the next's are made."""
        count = self.batches_per_update

        def add(index: tf.Tensor, sums: list[tf.Tensor], errors: Any, scalars: Any) -> tuple[Any, ...]:
            own = self._gradients(seeds[index], tf.nest.map_structure(lambda array: array[index], batches))
            sums = [total + gradient for total, gradient in zip(sums, own[0], strict=True)]
            return index + 1, sums, errors.write(index, own[1]), scalars.write(index, own[2])

        zeros = [tf.zeros(variable.shape, variable.dtype) for variable in self._trainable]
        start = (0, zeros, tf.TensorArray(tf.float32, count), tf.TensorArray(tf.float32, count))
        _, sums, errors, scalars = tf.while_loop(lambda index, *_: index < count, add, start, parallel_iterations=1)
        return [total / count for total in sums], errors.stack(), tf.reduce_mean(scalars.stack(), axis=0)

    def _apply(self, gradients: list[tf.Tensor], errors: tf.Tensor, scalars: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients]))
        loss_is_finite = tf.math.is_finite(scalars[self._metric_names.index("loss")]) & tf.reduce_all(
            tf.math.is_finite(errors)
        )
        is_finite = loss_is_finite & tf.math.is_finite(norm)
        tf.cond(is_finite, lambda: self._optimizer.apply(gradients, self._trainable), lambda: None)
        if self._scales_loss:
            scale = tf.identity(self._loss_scale)
            # An overflow is how the scale finds its limit: that update is skipped, and the run goes on.
            self._loss_scale.assign(tf.where(is_finite, scale * _LOSS_SCALE_GROWTH, scale / 2))
            overflowed = ~is_finite & loss_is_finite & (scale > 1)
            is_finite, norm = is_finite | overflowed, tf.where(overflowed, 0.0, norm)
        return errors, tf.concat([[tf.cast(is_finite, tf.float32)], scalars, [tf.cast(norm, tf.float32)]], axis=0)

    def _update_in_a_loop(self, first_seed: tf.Tensor, rate: tf.Tensor, batches: Batch) -> list[tf.Tensor]:
        self._optimizer.learning_rate = tf.cast(rate, self._optimizer.learning_rate.dtype)
        count = batches.actions.shape[0]
        if count == 1:
            batch = tf.nest.map_structure(lambda array: array[0], batches)
            return [output[None] for output in self._apply(*self._gradients(first_seed, batch))]
        seeds = first_seed + np.array([[0, index] for index in range(count)], np.int64)
        if self.batches_per_update > 1:
            errors, scalars = self._apply(*self._mean_gradients(seeds, batches))
            return [errors, scalars[None]]
        outputs = tf.map_fn(
            lambda inputs: self._apply(*self._gradients(*inputs)),
            (seeds, batches),
            fn_output_signature=(tf.float32, tf.float32),
            parallel_iterations=1,
        )
        return list(outputs)

    def _move_target_by(self, share: tf.Tensor | None = None) -> list[tf.Tensor]:
        for source, copy in zip(self.online.variables.values(), self.target.variables.values(), strict=True):
            is_copied = share is None or not tf.as_dtype(copy.dtype).is_floating
            copy.assign(source if is_copied else copy + tf.cast(share, copy.dtype) * (source - copy))
        return []


def _checked(output: Any, batch: Batch) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
    match output:
        case (loss, errors, dict() as metrics) if (
            getattr(loss, "shape", None) == ()
            and getattr(errors, "shape", None) == batch.actions.shape
            and all(tf.convert_to_tensor(metric).shape == () for metric in metrics.values())
        ):
            return tf.cast(loss, tf.float32), tf.cast(errors, tf.float32), metrics
    raise UserError(
        f"DQNAgent.loss must return a scalar loss, an error for each transition and a dict of scalars, not {output}."
    )
