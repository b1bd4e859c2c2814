"""The compiled update: the loss, its gradients, a check that they are finite, and the optimizer's step."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError, warn
from dopamine_lm.learning.augmentation import RandomShift, augmented
from dopamine_lm.learning.objective import Objective, Sample
from dopamine_lm.learning.optimizers import require_honoured
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.variables import held_by, is_built_in
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import seeded
from dopamine_lm.writing.lora.losses import require_turn_loss
from dopamine_lm.writing.lora.network import Lora

UpdateResult = tuple[np.ndarray, dict[str, np.ndarray]]  # for U updates: the errors [U, B], and metrics [U] by name
Gradients = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]  # with the errors, and the metrics as one vector

_UPDATES_PER_LOOP = 32  # bounds the memory that the sampled batches take
_LOOP_BELOW_PARAMETERS = 500_000
_FIRST_LOSS_SCALE = 2.0**12
_SMALL_UNIT = 0.1  # below it, a user's quadratic loss gets the gradients that it would have at this unit


class Learner:
    """Trains the online network and the loss's own variables. A hook may change `horizon` and `gamma`."""

    skips_overflows = False  # a server sets it, because one client's numbers must not stop the run

    def __init__(
        self,
        online: QNetwork,
        target: QNetwork | None,
        objective: Objective,
        optimizer: keras.optimizers.Optimizer,
        augmentation: RandomShift | None,
        *,
        horizon: int,
        gamma: float,
        example: Callable[["Learner"], Sample],
        seed: int,
        jit_compile: bool,
        batch_size: int,
        batches_per_update: int = 1,
    ) -> None:
        if isinstance(online.encoder, Lora):
            require_turn_loss(objective.loss)
        if hasattr(objective.loss, "require_head"):  # ours refuse, before any training, a head that they cannot train
            objective.loss.require_head(online.head)
        require_honoured(optimizer)
        self.online, self.target, self.objective, self.optimizer = online, target, objective, optimizer
        self.horizon, self.gamma, self.window_length = horizon, gamma, max(horizon, objective.window_length or 1)
        self.updates, self.batches_per_update = 0, batches_per_update
        self._augmentation, self.seed = augmentation, seed
        self.batch_size, self.jit_compile = batch_size, jit_compile
        with building():
            if not isinstance(optimizer.learning_rate, keras.Variable):
                raise UserError("Give the optimizer a number as its rate, and use DQNAgent.learning_rate_schedule.")
            self._base_rate = float(optimizer.learning_rate)
            self._loss_scaler = None
            if online.computes_in_float16:  # small gradients vanish in float16
                self._loss_scaler = keras.optimizers.LossScaleOptimizer(optimizer, _FIRST_LOSS_SCALE)
        self.trainable = online.trainable_variables
        self.updates_per_call = 0  # until training begins
        self._example = example
        self._metric_names: list[str] = []
        self._update_each = Compiled(self._update_in_a_loop, jit_compile)
        self._move_target = Compiled(self._move_target_by, jit_compile=False)
        self.sync_target()

    def begin_training(self, replay: Replay) -> None:
        """Lets the loss prepare, finds its variables and builds the optimizer. Only the first call counts."""
        if self.updates_per_call:
            return
        with building():
            if hasattr(self.objective.loss, "begin_training"):
                with seeded(self.seed):
                    self.objective.loss.begin_training(self, replay)
            self.trainable = self.trainable + self._loss_variables()
            (self._loss_scaler or self.optimizer).build(self.trainable)
        # A loop saves a small network the cost of a call. It makes convolutions ten times slower on a CPU.
        is_small = sum(math.prod(variable.shape) for variable in self.trainable) < _LOOP_BELOW_PARAMETERS
        is_dense = all(len(variable.shape) <= 2 for variable in self.trainable)
        # Each count of updates would be compiled for each shape.
        has_one_shape = self.online.combiner is None and not isinstance(self.online.encoder, Lora)
        loops = is_small and is_dense and has_one_shape and self.batches_per_update == 1
        self.updates_per_call = _UPDATES_PER_LOOP if loops else 1

    def read(self, replay: Replay, slots: np.ndarray, weights: np.ndarray) -> Sample:
        """Returns what the loss needs of these windows of replay."""
        batch = replay.transitions(slots, self.horizon, self.gamma)._replace(weights=weights)
        length = self.objective.window_length
        return Sample(batch, replay.windows(slots, length) if length else ())

    def sync_target(self, share: float = 1.0) -> None:
        """Moves the target network this share of the way to the online one."""
        if self.target:
            self._move_target(*([] if share == 1 else [np.array(share, np.float32)]))

    def start_updates(self, samples: Sample, step: int, rate_factor: float) -> Callable[[], UpdateResult]:
        """Begins U updates in the background, one after another. The returned function waits for them."""
        counters = np.array([self.seed, self.updates * self.batches_per_update, step], np.int64)
        wait = self._update_each.start(counters, np.array(self._base_rate * rate_factor, np.float32), samples)
        self.updates += len(samples.batch.actions) // self.batches_per_update
        return lambda: self._result(step, *wait())

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "target": self.target and self.target.weights(),
            "optimizer": [np.array(variable.numpy()) for variable in self.optimizer.variables],
            "loss_scale": float(self._loss_scaler.dynamic_scale) if self._loss_scaler else 1.0,
            "loss_scale_age": int(self._loss_scaler.step_counter) if self._loss_scaler else 0,
            "horizon": int(self.horizon),
            "gamma": float(self.gamma),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self.horizon = state["horizon"]
        self.gamma = state["gamma"]
        self.optimizer.set_weights(state["optimizer"])
        if self.target:
            self.target.load(state["target"])
        if self._loss_scaler:
            self._loss_scaler.dynamic_scale.assign(state["loss_scale"])
            self._loss_scaler.step_counter.assign(state["loss_scale_age"])

    def _loss_variables(self) -> list[Any]:
        loss = self.objective.loss
        if getattr(loss, "has_variables", not (is_built_in(loss) or inspect.isfunction(loss))):
            # A layer makes its weights at its first call. Tracing makes that call, and changes no variable.
            inputs = (self._example(self), np.zeros(2, np.int64), np.array(0, np.int64))
            with seeded(self.seed):
                Compiled(lambda *each: [self.objective(self.online, self.target, *each)[0]], False).trace(*inputs)
        known = set(map(id, self.trainable))  # a loss may keep a layer of the network
        return [each.variable for each in held_by(loss) if each.trains and id(each.variable) not in known]

    def _result(self, step: int, errors: np.ndarray, scalars: np.ndarray) -> UpdateResult:
        is_finite, *columns = scalars.T
        metrics = dict(zip(self._metric_names, columns, strict=True))
        if not is_finite.all() and self.skips_overflows:
            return _without_overflows(is_finite.astype(bool), errors, metrics)
        if not is_finite.all():
            loss, norm = (metrics[name][is_finite.argmin()] for name in ("loss", "gradient_norm"))
            raise UserError(
                f"Training stopped at step {step}: the loss is {loss} and the gradient norm {norm}. That update was "
                "not applied, and the checkpoints are intact. Likely causes: a learning rate that is too high, large "
                "rewards or observations that are not scaled (DQNAgent.scale_rewards, scale_observations), float16, or "
                "a custom loss or encoder."
            )
        return errors, metrics

    def _gradients(self, counters: tf.Tensor, sample: Sample) -> Gradients:
        seed, step = counters[:2], counters[2]
        sample = augmented(sample, self._augmentation, seed) if self._augmentation else sample
        sources = [v.value if isinstance(v, keras.Variable) else v for v in self.trainable]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            loss, errors, metrics = self.objective(self.online, self.target, sample, seed, step)
        gain = self._loss_scale() * self._gain_for_small_units()
        gradients = tape.gradient(loss, sources, gain, unconnected_gradients="zero")
        metrics = {name: tf.cast(value, tf.float32) for name, value in {**metrics, "loss": loss}.items()}
        self._metric_names = [*metrics, "gradient_norm"]
        return list(map(tf.convert_to_tensor, gradients)), errors, tf.stack(list(metrics.values()))

    def _gain_for_small_units(self) -> Any:
        """A user's loss is in the user's units. If those are small, its gradients would vanish beside Adam's ε."""
        loss = self.objective.loss
        rewards = self.online.scaling.rewards
        if is_built_in(getattr(loss, "loss", loss)) or not rewards.is_applied:  # SPRLoss adds to another loss
            return 1.0
        return tf.clip_by_value(rewards.tensors()[0] / _SMALL_UNIT, 1e-15, 1.0) ** -2  # float32 holds 1e30

    def _loss_scale(self) -> tf.Tensor:
        return tf.identity(self._loss_scaler.dynamic_scale) if self._loss_scaler else tf.constant(1.0)

    def _mean_gradients(self, counters: tf.Tensor, samples: Sample) -> Gradients:
        """Accumulates in a loop, so that one batch's activations are freed before the next one's are made."""
        count = self.batches_per_update

        def add(index: tf.Tensor, sums: list[tf.Tensor], errors: Any, scalars: Any) -> tuple[Any, ...]:
            own = self._gradients(counters[index], tf.nest.map_structure(lambda array: array[index], samples))
            sums = [total + gradient for total, gradient in zip(sums, own[0], strict=True)]
            return index + 1, sums, errors.write(index, own[1]), scalars.write(index, own[2])

        zeros = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        start = (0, zeros, tf.TensorArray(tf.float32, count), tf.TensorArray(tf.float32, count))
        _, sums, errors, scalars = tf.while_loop(lambda index, *_: index < count, add, start, parallel_iterations=1)
        return [total / count for total in sums], errors.stack(), tf.reduce_mean(scalars.stack(), axis=0)

    def _apply(self, gradients: list[tf.Tensor], errors: tf.Tensor, scalars: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scale, loss = self._loss_scale(), scalars[self._metric_names.index("loss")]
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients])) / scale
        if (
            self._loss_scaler
        ):  # an overflow is how the scale finds its limit: Keras skips that update, and the run goes on
            norm = tf.where(~self._loss_scaler.check_finite(gradients) & (scale > 1), 0.0, norm)
        is_finite = tf.math.is_finite(loss) & tf.reduce_all(tf.math.is_finite(errors)) & tf.math.is_finite(norm)
        tf.cond(is_finite, lambda: self._step(gradients), lambda: None)
        return errors, tf.concat([[tf.cast(is_finite, tf.float32)], scalars, [tf.cast(norm, tf.float32)]], axis=0)

    def _step(self, gradients: list[tf.Tensor]) -> None:
        (self._loss_scaler or self.optimizer).apply(gradients, self.trainable)

    def _update_in_a_loop(self, first_counters: tf.Tensor, rate: tf.Tensor, samples: Sample) -> list[tf.Tensor]:
        self.optimizer.learning_rate = tf.cast(rate, self.optimizer.learning_rate.dtype)
        count = samples.batch.actions.shape[0]
        if count == 1:
            sample = tf.nest.map_structure(lambda array: array[0], samples)
            return [output[None] for output in self._apply(*self._gradients(first_counters, sample))]
        counters = first_counters + np.array([[0, index, 0] for index in range(count)], np.int64)
        if self.batches_per_update > 1:
            errors, scalars = self._apply(*self._mean_gradients(counters, samples))
            return [errors, scalars[None]]
        outputs = tf.map_fn(
            lambda inputs: self._apply(*self._gradients(*inputs)),
            (counters, samples),
            fn_output_signature=(tf.float32, tf.float32),
            parallel_iterations=1,
        )
        return list(outputs)

    def _move_target_by(self, share: tf.Tensor | None = None) -> list[tf.Tensor]:
        assert self.target is not None
        for source, copy in zip(self.online.variables.values(), self.target.variables.values(), strict=True):
            is_copied = share is None or not tf.as_dtype(copy.dtype).is_floating
            copy.assign(source if is_copied else copy + tf.cast(share, copy.dtype) * (source - copy))
        return []


def _without_overflows(is_finite: np.ndarray, errors: np.ndarray, metrics: dict[str, np.ndarray]) -> UpdateResult:
    """Leaves out the updates that were not applied, and takes the priority from their batches, or those would recur."""
    warn(
        "Updates that overflow float32 are skipped. Likely causes: a client that sends far larger rewards or "
        "observations than the rest, or a learning rate that is too high."
    )
    kept_errors = np.where(is_finite[:, None], errors, 0)
    return kept_errors, {name: values[is_finite] for name, values in metrics.items() if is_finite.any()}
