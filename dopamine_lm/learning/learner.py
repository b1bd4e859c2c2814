"""The compiled update: the loss, its gradients, a check that they are finite, and the optimizer's step.

U is the number of updates in one call, and B the batch size.
"""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError, warn
from dopamine_lm.learning.augmentation import Augmentation, augmented
from dopamine_lm.learning.losses import Loss, call_loss, window_length_of
from dopamine_lm.learning.optimizers import require_honoured
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.variables import Variable, as_tensorflows, held_by
from dopamine_lm.replay.batches import Sample
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import index_states
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import seeded

_UPDATES_PER_LOOP = 32  # bounds the memory that the sampled batches take
_LOOP_BELOW_PARAMETERS = 500_000
_FIRST_LOSS_SCALE = 2.0**12
_SMALL_UNIT = 0.1  # below it, a user's quadratic loss gets the gradients that it would have at this unit


class UpdateResult(NamedTuple):
    """What U updates found."""

    errors: np.ndarray  # [U, B], for priorities
    metrics: dict[str, np.ndarray]  # each [U]


class _Gradients(NamedTuple):
    """What the loss gave on one update's transitions, before the optimizer's step."""

    gradients: list[tf.Tensor]
    errors: tf.Tensor  # [B]
    scalars: tf.Tensor  # the metrics, as one vector


class Hook(Protocol):
    """Runs between updates, and may change the networks, the optimizer, or the learner's n and gamma.

    Its variables are saved in checkpoints, and so is its `state()` if it also has `restore(state)`. It may have
    `begin_training(learner, replay)`, which runs once the agent is built and before a checkpoint is loaded.
    """

    def after_updates(self, learner: "Learner", previous_step: int, step: int) -> None:
        """Runs once the updates that were due between these two agent steps are complete."""


class Learner:
    """Trains the online network and the loss's own variables, on batches that it reads from replay.

    Args:
        target: the lagging copy of `online`, or None if the loss needs none.
        horizon: n, of the n-step returns. A hook may lower it, and may change `gamma`.
        batches_per_update: how many batches an update averages its gradients over.
    """

    hides_variables = True  # from `held_by`: the run saves them
    skips_overflows = False  # a server sets it, because one client's numbers must not stop the run

    def __init__(
        self,
        online: QNetwork,
        target: QNetwork | None,
        loss: Loss,
        optimizer: keras.optimizers.Optimizer,
        *,
        augmentation: Augmentation | None,
        horizon: int,
        gamma: float,
        batch_size: int,
        batches_per_update: int,
        seed: int,
        jit_compile: bool,
    ) -> None:
        if hasattr(loss, "require_head"):  # ours refuse, before any training, a head that they cannot train
            loss.require_head(online.head)
        require_honoured(optimizer)
        self.online = online
        self.target = target
        self.loss = loss
        self.optimizer = optimizer
        self.horizon = horizon
        self.gamma = gamma
        self.batch_size = batch_size
        self.batches_per_update = batches_per_update
        self.seed = seed
        self.jit_compile = jit_compile
        self.learns_values = bool(getattr(loss, "learns_values", True))  # if not, the head's outputs are logits
        self.trainable = online.trainable_variables
        self.updates = 0
        self.has_begun = False  # whether `begin_training` has run
        self.updates_per_call = 0  # the most that one call should make. `begin_training` sets it.
        self._loss_window = window_length_of(loss)
        self.window_length = max(horizon, self._loss_window or 1)  # the steps that replay must keep together
        self._augmentation = augmentation
        self._metric_names: list[str] = []
        self._update = Compiled(self._update_in_a_loop, jit_compile)
        self._move_target = Compiled(self._move_target_by, jit_compile=False)
        with building():
            self._base_rate = float(optimizer.learning_rate)
            self._loss_scaler = None
            if online.computes_in_float16:  # small gradients vanish in float16
                self._loss_scaler = keras.optimizers.LossScaleOptimizer(optimizer, _FIRST_LOSS_SCALE)
        self.sync_target()

    def begin_training(self, replay: Replay, example: Callable[[], Sample]) -> None:
        """Lets the loss prepare, finds its variables by a call on the `example`, and builds the optimizer."""
        with building():
            if hasattr(self.loss, "begin_training"):
                with seeded(self.seed):
                    self.loss.begin_training(self, replay)
            self.trainable = self.trainable + self._loss_variables(example)
            (self._loss_scaler or self.optimizer).build(self.trainable)
        # A loop saves a small network the cost of a call. It makes convolutions ten times slower on a CPU.
        is_small = sum(math.prod(variable.shape) for variable in self.trainable) < _LOOP_BELOW_PARAMETERS
        is_dense = all(len(variable.shape) <= 2 for variable in self.trainable)
        # Each count of updates would be compiled for each shape.
        loops = is_small and is_dense and self.online.has_one_shape and self.batches_per_update == 1
        self.updates_per_call = _UPDATES_PER_LOOP if loops else 1
        self.has_begun = True

    def read(self, replay: Replay, slots: np.ndarray, weights: np.ndarray) -> Sample:
        """Returns the n-step transitions in these slots of replay, with their importance weights. Both are [U, B]."""
        batch = replay.transitions(slots, self.horizon, self.gamma)._replace(weights=weights)
        window = replay.windows(slots, self._loss_window) if self._loss_window else ()
        return self._through_frozen_stage(Sample(batch, window))

    def start_updates(self, samples: Sample, step: int, rate_factor: float) -> Callable[[], UpdateResult]:
        """Begins the updates on these U batches in the background, in order. The returned function waits for them."""
        counters = np.array([self.seed, self.updates * self.batches_per_update, step], np.int64)
        rate = np.array(self._base_rate * rate_factor, np.float32)
        wait = self._update.start(counters, rate, samples)
        self.updates += len(samples.batch.actions) // self.batches_per_update
        return lambda: self._result(step, *wait())

    def sync_target(self, share: float = 1.0) -> None:
        """Moves the target network this share of the way to the online one."""
        if self.target is None:
            return
        if share == 1:
            self._move_target()
        else:
            self._move_target(np.array(share, np.float32))

    def state(self) -> State:
        """Returns all that a checkpoint needs beside the online network and the loss."""
        scaler = self._loss_scaler
        return {
            "updates": self.updates,
            "target": self.target.weights() if self.target else None,
            "optimizer": [np.array(variable.numpy()) for variable in self.optimizer.variables],
            "loss_scale": float(scaler.dynamic_scale) if scaler else 1.0,
            "loss_scale_age": int(scaler.step_counter) if scaler else 0,
            "horizon": int(self.horizon),
            "gamma": float(self.gamma),
        }

    def restore(self, state: State) -> None:
        """Takes what `state` returned."""
        self.updates = state["updates"]
        self.horizon = state["horizon"]
        self.gamma = state["gamma"]
        self.optimizer.set_weights(state["optimizer"])
        if self.target:
            self.target.load(state["target"])
        if self._loss_scaler:
            self._loss_scaler.dynamic_scale.assign(state["loss_scale"])
            self._loss_scaler.step_counter.assign(state["loss_scale_age"])

    def _through_frozen_stage(self, sample: Sample) -> Sample:
        encode = self.online.frozen_stage
        if encode is None:
            return sample
        batch, window = sample
        if getattr(self.loss, "bootstraps", True):
            both = encode(np.stack([batch.observations, batch.next_observations]))  # together, to be padded alike
            batch = batch._replace(observations=index_states(both, 0), next_observations=index_states(both, 1))
        else:
            batch = batch._replace(observations=encode(batch.observations), next_observations=())
        if window:
            window = window._replace(observations=encode(window.observations))
        return Sample(batch, window)

    def _loss_variables(self, example: Callable[[], Sample]) -> list[Variable]:
        def total(sample: Sample, seed: tf.Tensor, step: tf.Tensor) -> list[tf.Tensor]:
            return [call_loss(self.loss, self.online, self.target, sample, seed, step)[0]]

        if getattr(self.loss, "has_variables", not inspect.isfunction(self.loss)):
            # A layer makes its weights at its first call. Tracing makes that call, and changes no variable.
            sample = example()
            with seeded(self.seed):
                Compiled(total, jit_compile=False).trace(sample, np.zeros(2, np.int64), np.array(0, np.int64))
        known = set(map(id, self.trainable))  # a loss may keep a layer of the network
        return [held.variable for held in held_by(self.loss) if held.trains and id(held.variable) not in known]

    def _result(self, step: int, errors: np.ndarray, scalars: np.ndarray) -> UpdateResult:
        is_finite, *columns = scalars.T
        metrics = dict(zip(self._metric_names, columns, strict=True))
        if is_finite.all():
            return UpdateResult(errors, metrics)
        if self.skips_overflows:
            return _without_overflows(is_finite.astype(bool), errors, metrics)
        loss = metrics["loss"][is_finite.argmin()]
        norm = metrics["gradient_norm"][is_finite.argmin()]
        raise UserError(
            f"Training stopped at step {step}: the loss is {loss} and the gradient norm {norm}. That update was "
            "not applied, and the checkpoints are intact. Likely causes: a learning rate that is too high, large "
            "rewards or observations that are not scaled (DQNAgent.scale_rewards, scale_observations), float16, or "
            "a custom loss or encoder."
        )

    # The methods below are traced into graphs. `counters` are the seed, a batch's number and the agent's step.

    def _update_in_a_loop(self, first_counters: tf.Tensor, rate: tf.Tensor, samples: Sample) -> list[tf.Tensor]:
        self.optimizer.learning_rate = tf.cast(rate, self.optimizer.learning_rate.dtype)
        count = samples.batch.actions.shape[0]
        if count == 1:
            errors, scalars = self._apply(self._gradients(first_counters, _pick(samples, 0)))
            return [errors[None], scalars[None]]
        counters = first_counters + np.array([[0, index, 0] for index in range(count)], np.int64)
        if self.batches_per_update > 1:
            errors, scalars = self._apply(self._mean_gradients(counters, samples))
            return [errors, scalars[None]]
        outputs = tf.map_fn(
            lambda inputs: self._apply(self._gradients(*inputs)),
            (counters, samples),
            fn_output_signature=(tf.float32, tf.float32),
            parallel_iterations=1,
        )
        return list(outputs)

    def _gradients(self, counters: tf.Tensor, sample: Sample) -> _Gradients:
        seed = counters[:2]
        step = counters[2]
        if self._augmentation:
            sample = augmented(sample, self._augmentation, seed)
        sources = [as_tensorflows(variable) for variable in self.trainable]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            loss, errors, metrics = call_loss(self.loss, self.online, self.target, sample, seed, step)
        gain = self._loss_scale() * self._gain_for_small_units()  # 1 for our losses in float32
        gradients = tape.gradient(loss, sources, output_gradients=gain, unconnected_gradients="zero")
        metrics = {**metrics, "loss": loss}
        self._metric_names = [*metrics, "gradient_norm"]
        scalars = tf.stack([tf.cast(value, tf.float32) for value in metrics.values()])
        return _Gradients([tf.convert_to_tensor(gradient) for gradient in gradients], errors, scalars)

    def _mean_gradients(self, counters: tf.Tensor, samples: Sample) -> _Gradients:
        """Accumulates in a loop, so that one batch's activations are freed before the next one's are made."""
        count = self.batches_per_update

        def add(index: tf.Tensor, sums: list[tf.Tensor], errors: tf.TensorArray, scalars: tf.TensorArray) -> tuple:
            own = self._gradients(counters[index], _pick(samples, index))
            sums = [total + gradient for total, gradient in zip(sums, own.gradients, strict=True)]
            return index + 1, sums, errors.write(index, own.errors), scalars.write(index, own.scalars)

        zeros = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        start = (0, zeros, tf.TensorArray(tf.float32, count), tf.TensorArray(tf.float32, count))
        _, sums, errors, scalars = tf.while_loop(lambda index, *_: index < count, add, start, parallel_iterations=1)
        means = [total / count for total in sums]
        return _Gradients(means, errors.stack(), tf.reduce_mean(scalars.stack(), axis=0))

    def _apply(self, found: _Gradients) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes the optimizer's step if all is finite. Returns the errors, and that flag followed by the metrics."""
        gradients, errors, scalars = found
        scale = self._loss_scale()
        loss = scalars[self._metric_names.index("loss")]
        squares = [tf.reduce_sum(tf.square(gradient)) for gradient in gradients]
        norm = tf.sqrt(tf.add_n(squares)) / scale
        if self._loss_scaler:
            # An overflow is how the scale finds its limit: Keras skips that update, and the run goes on.
            is_skipped = ~self._loss_scaler.check_finite(gradients) & (scale > 1)
            norm = tf.where(is_skipped, 0.0, norm)
        is_finite = tf.math.is_finite(loss) & tf.reduce_all(tf.math.is_finite(errors)) & tf.math.is_finite(norm)
        tf.cond(is_finite, lambda: self._step(gradients), lambda: None)
        flag = tf.cast(is_finite, tf.float32)
        return errors, tf.concat([[flag], scalars, [tf.cast(norm, tf.float32)]], axis=0)

    def _step(self, gradients: list[tf.Tensor]) -> None:
        (self._loss_scaler or self.optimizer).apply(gradients, self.trainable)

    def _gain_for_small_units(self) -> tf.Tensor | float:
        """A user's loss is in the user's units. If those are small, Adam's `epsilon` would drown its gradients."""
        rewards = self.online.scaling.rewards
        if getattr(self.loss, "is_unitless", False) or not rewards.is_applied:
            return 1.0
        unit = rewards.tensors()[0]
        return tf.clip_by_value(unit / _SMALL_UNIT, 1e-15, 1.0) ** -2  # float32 holds 1e30

    def _loss_scale(self) -> tf.Tensor:
        return tf.identity(self._loss_scaler.dynamic_scale) if self._loss_scaler else tf.constant(1.0)

    def _move_target_by(self, share: tf.Tensor | None = None) -> list[tf.Tensor]:
        assert self.target is not None
        for online, lagging in zip(self.online.variables.values(), self.target.variables.values(), strict=True):
            if share is None or not tf.as_dtype(lagging.dtype).is_floating:
                lagging.assign(online)
            else:
                lagging.assign(lagging + tf.cast(share, lagging.dtype) * (online - lagging))
        return []


def _pick(samples: Sample, index: int | tf.Tensor) -> Sample:
    return tf.nest.map_structure(lambda array: array[index], samples)


def _without_overflows(is_finite: np.ndarray, errors: np.ndarray, metrics: dict[str, np.ndarray]) -> UpdateResult:
    """Leaves out the updates that were not applied, and takes the priority from their batches, or those would recur."""
    warn(
        "Updates that overflow float32 are skipped. Likely causes: a client that sends far larger rewards or "
        "observations than the rest, or a learning rate that is too high."
    )
    kept_errors = np.where(is_finite[:, None], errors, 0)
    kept_metrics = {name: values[is_finite] for name, values in metrics.items()} if is_finite.any() else {}
    return UpdateResult(kept_errors, kept_metrics)
