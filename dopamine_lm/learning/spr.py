"""Self-predictive representations (Schwarzer et al. 2021), in the form that BBF uses (Schwarzer et al. 2023).

B is the batch size, T the steps that are predicted, A the number of actions, and F that of features.
"""

from collections.abc import Callable
from typing import cast

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.learning.losses import LossOutput, QLearningLoss, call_loss, make_loss, window_length_of
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.encoders import flattened, renormalized
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.batches import Batch, Sample, Window
from dopamine_lm.replay.stores import States


@configurable()
class SPRLoss:
    """Adds to another loss the error of predicting the target network's next latents from the state and the actions.

    Args:
        loss: the loss that learns the values. Its errors alone are the priorities.
        steps: how far ahead it predicts.
    """

    has_variables = True  # whatever the other loss says
    compares_actions = True

    def __init__(
        self, loss: Callable[..., object] = QLearningLoss, weight: Positive = 5.0, steps: PositiveCount = 5
    ) -> None:
        self.loss = make_loss(loss, "SPRLoss.loss")
        self.window_length = steps
        self._weight = weight
        if window_length_of(self.loss):
            raise UserError(f"SPRLoss.loss cannot be {type(self.loss).__name__}, which reads a window of its own.")
        self.transition_model = _TransitionModel()
        self.head = _Predictor()

    def __getattr__(self, name: str) -> object:
        """Passes on the other loss's optional attributes, such as `needs_target`."""
        if name == "loss" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loss, name)

    def __call__(
        self, online: QNetwork, target: QNetwork | None, batch: Batch, seed: tf.Tensor, window: Window, step: tf.Tensor
    ) -> LossOutput:
        """Returns the sum of both losses, the other loss's errors [B], and its metrics with `spr_loss`."""
        watched = _Watched(online, batch.observations)
        loss, errors, metrics = call_loss(self.loss, cast(QNetwork, watched), target, Sample(batch), seed, step)
        features = watched.features
        if features is None:
            features = online(batch.observations, training=True).features
        if not online.has_one_shape or not tf.is_tensor(features):
            raise UserError("SPRLoss needs numbered actions, and no TextMemory or language model.")

        encoder = None if online.middle else online.encoder
        latent_shape = getattr(encoder, "map_shape", features.shape[1:])
        latents = tf.reshape(features, [-1, *latent_shape])
        one_hot_actions = tf.one_hot(window.actions, batch.action_mask.shape[1])  # [T, B, A]
        predicted = []
        for actions in tf.unstack(one_hot_actions):
            latents = self.transition_model(latents, actions)
            if getattr(encoder, "renormalize", False):
                latents = renormalized(latents)
            predicted.append(flattened(latents))
        projections = _projected(online, tf.concat(predicted, axis=0))
        predictions = self.head(projections)

        target = target or online
        future = tf.nest.map_structure(lambda each: tf.reshape(each[1:], [-1, *each.shape[2:]]), window.observations)
        goals = tf.stop_gradient(_projected(target, target(future).features))
        predictions = tf.reshape(predictions, [*window.valid.shape, -1])
        goals = tf.reshape(goals, [*window.valid.shape, -1])
        spr = prediction_errors(predictions, goals, window.valid)
        loss += self._weight * tf.reduce_mean(batch.weights * spr)
        return loss, errors, metrics | {"spr_loss": tf.reduce_mean(spr)}


def prediction_errors(predictions: tf.Tensor, goals: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """[T, B, F] to [B]: the mean over time of 2 - 2 cos(angle), where a step past the episode's end counts as 0."""
    differences = tf.math.l2_normalize(predictions, axis=-1) - tf.math.l2_normalize(goals, axis=-1)
    distances = tf.reduce_sum(tf.square(differences), axis=-1)
    return tf.reduce_mean(tf.where(valid, distances, 0.0), axis=0)


def _projected(network: QNetwork, features: tf.Tensor) -> tf.Tensor:
    """The projection is the head's first hidden layer, before its ReLU."""
    layers = getattr(network.head, "input_layers", ()) if getattr(network.head, "has_hidden_layer", False) else ()
    if not layers:
        return features
    return tf.concat([layer(features) for layer in layers], axis=-1)


class _Watched:
    """Stands for the online network and keeps the features that the other loss computed, which saves a pass."""

    def __init__(self, network: QNetwork, states: States) -> None:
        self._network = network
        self._states = states
        self.features: States = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._network, name)

    def __call__(self, states: States, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        """Evaluates B states as the network does, and keeps their [B, F] features if they are the watched ones."""
        values = self._network(states, seed, training)
        if states is self._states and self.features is None:
            self.features = values.features
        return values


class _TransitionModel(keras.layers.Layer):
    """Two ReLU layers from latents and an action to the next latents: 3x3 convolutions on a map, or else dense."""

    def build(self, latents_shape: tuple[int, ...]) -> None:
        """Makes two layers as wide as the latents."""
        width = latents_shape[-1]
        is_map = len(latents_shape) == 4
        self.stages = [
            keras.layers.Conv2D(width, 3, 1, "same", "channels_last") if is_map else keras.layers.Dense(width)
            for _ in range(2)
        ]

    def call(self, latents: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """Maps latents, [B, F] or [B, height, width, channels], and one-hot actions [B, A] to latents of that shape."""
        if latents.shape.rank == 4:
            actions = tf.tile(actions[:, None, None], [1, *latents.shape[1:3], 1])
        outputs = tf.concat([latents, actions], axis=-1)
        for stage in self.stages:
            outputs = tf.nn.relu(stage(outputs))
        return outputs


class _Predictor(keras.layers.Layer):
    """A linear layer from the online network's projections to its guess at the target network's."""

    def build(self, shape: tuple[int, ...]) -> None:
        """Makes a layer as wide as the projections."""
        self.dense = keras.layers.Dense(shape[-1])

    def call(self, projections: tf.Tensor) -> tf.Tensor:
        """Maps [T * B, F] to the same."""
        return self.dense(projections)
