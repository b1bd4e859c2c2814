"""Self-predictive representations (Schwarzer et al. 2021), in the form that BBF uses (Schwarzer et al. 2023)."""

from collections.abc import Callable
from typing import Any, cast

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.learning.losses import LossOutput, QLearningLoss, call_loss, make_loss, window_length_of
from dopamine_lm.networks.encoders import flattened, renormalized
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.batches import Batch, Sample, Window


@configurable()
class SPRLoss:
    """Adds to another loss the error of predicting the target network's next latents from the state and the actions.

    Args:
        loss: the loss that learns the values. Its errors alone are the priorities.
        steps: how far ahead it predicts.
    """

    has_variables = True
    compares_actions = True

    def __init__(
        self, loss: Callable[..., Any] = QLearningLoss, weight: Positive = 5.0, steps: PositiveCount = 5
    ) -> None:
        self.loss = make_loss(loss, "SPRLoss.loss")
        self.window_length = steps
        self._weight = weight
        if window_length_of(self.loss):
            raise UserError(f"SPRLoss.loss cannot be {type(self.loss).__name__}, which reads a window of its own.")
        self.transition_model, self.head = _TransitionModel(), _Predictor()

    def __getattr__(self, name: str) -> Any:
        """Passes on the other loss's optional attributes, such as `needs_target`."""
        if name == "loss" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loss, name)

    def __call__(
        self, online: QNetwork, target: QNetwork | None, batch: Batch, seed: tf.Tensor, window: Window, step: tf.Tensor
    ) -> LossOutput:
        watched = _Watched(online, batch.observations)
        loss, errors, metrics = call_loss(self.loss, cast(QNetwork, watched), target, Sample(batch), seed, step)
        features = online(batch.observations, training=True).features if watched.features is None else watched.features
        if not online.has_one_shape or not tf.is_tensor(features):
            raise UserError("SPRLoss needs numbered actions, and no TextMemory or language model.")

        encoder = None if online.middle else online.encoder
        latents = tf.reshape(features, [-1, *getattr(encoder, "map_shape", features.shape[1:])])
        predicted = []
        for actions in tf.unstack(tf.one_hot(window.actions, batch.action_mask.shape[1])):
            latents = self.transition_model(latents, actions)
            latents = renormalized(latents) if getattr(encoder, "renormalize", False) else latents
            predicted.append(flattened(latents))
        predictions = self.head(_projected(online, tf.concat(predicted, axis=0)))

        target = target or online
        future = tf.nest.map_structure(lambda each: tf.reshape(each[1:], [-1, *each.shape[2:]]), window.observations)
        goals = tf.stop_gradient(_projected(target, target(future).features))
        predictions, goals = (tf.reshape(each, [*window.valid.shape, -1]) for each in (predictions, goals))
        spr = prediction_errors(predictions, goals, window.valid)
        loss += self._weight * tf.reduce_mean(batch.weights * spr)
        return loss, errors, metrics | {"spr_loss": tf.reduce_mean(spr)}


def prediction_errors(predictions: tf.Tensor, goals: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """[T, B, F] to [B]: the mean over time of 2 - 2 cos(angle), where a step past the episode's end counts as 0."""
    distances = tf.square(tf.math.l2_normalize(predictions, axis=-1) - tf.math.l2_normalize(goals, axis=-1))
    return tf.reduce_mean(tf.where(valid, tf.reduce_sum(distances, axis=-1), 0.0), axis=0)


def _projected(network: QNetwork, features: tf.Tensor) -> tf.Tensor:
    """The projection is the head's first hidden layer, before its ReLU."""
    layers = getattr(network.head, "input_layers", ()) if getattr(network.head, "has_hidden_layer", False) else ()
    return tf.concat([layer(features) for layer in layers], axis=-1) if layers else features


class _Watched:
    """Stands for the online network and keeps the features that the other loss computed, which saves a pass."""

    def __init__(self, network: QNetwork, states: Any) -> None:
        self._network, self._states, self.features = network, states, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, states: Any, *args: Any, **kwargs: Any) -> Any:
        values = self._network(states, *args, **kwargs)
        if states is self._states and self.features is None:
            self.features = values.features
        return values


class _TransitionModel(keras.layers.Layer):
    """Two ReLU layers from latents and an action to the next latents: 3x3 convolutions on a map, or else dense."""

    def build(self, latents_shape: tuple[int, ...]) -> None:
        width, is_map = latents_shape[-1], len(latents_shape) == 4
        self.stages = [
            keras.layers.Conv2D(width, 3, 1, "same", "channels_last") if is_map else keras.layers.Dense(width)
            for _ in range(2)
        ]

    def call(self, latents: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        if latents.shape.rank == 4:
            actions = tf.tile(actions[:, None, None], [1, *latents.shape[1:3], 1])
        return tf.nn.relu(self.stages[1](tf.nn.relu(self.stages[0](tf.concat([latents, actions], axis=-1)))))


class _Predictor(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.dense = keras.layers.Dense(shape[-1])

    def call(self, projections: tf.Tensor) -> tf.Tensor:
        return self.dense(projections)
