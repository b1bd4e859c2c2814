"""Parts as a researcher writes them, outside the package. Each has state that a checkpoint must hold."""

import gin
import keras
import numpy as np
import tensorflow as tf


@gin.configurable
class PredictiveLoss(keras.layers.Layer):
    """Q-learning, and a predictor of the second next reward from the encoder's features."""

    window_length = 2

    def __init__(self):
        super().__init__()
        self.predictor = keras.layers.Dense(1)
        self.calls = tf.Variable(0.0, trainable=False)

    def __call__(self, online, target, batch, seed, window, step):
        now = online(batch.observations, seed, training=True)
        targets = batch.rewards + batch.discounts * tf.reduce_max(target(batch.next_observations).q_values, axis=1)
        errors = tf.square(tf.gather(now.q_values, batch.actions, batch_dims=1) - tf.stop_gradient(targets))
        prediction = tf.reduce_mean(tf.square(self.predictor(now.features)[:, 0] - window.rewards[1]))
        metrics = {"prediction": prediction, "calls": self.calls.assign_add(1.0), "told_step": step}
        return tf.reduce_mean(errors) + prediction, errors, metrics


@gin.configurable
class EnsembleHead(keras.layers.Layer):
    def __init__(self, num_actions):
        super().__init__()
        self.members = [keras.layers.Dense(num_actions) for _ in range(3)]

    def call(self, features):
        members = tf.stack([member(features) for member in self.members], axis=-1)
        return {"q_values": tf.reduce_mean(members, axis=-1), "members": members}


@gin.configurable
class OneMemberAnEpisode:
    def __init__(self):
        self.member_of = {}

    def begin_episode(self, lane):
        self.member_of.pop(lane, None)

    def choose(self, options, rng):
        lanes = range(len(options.allowed))
        members = [self.member_of.setdefault(lane, int(rng.integers(3))) for lane in lanes]
        return np.where(options.allowed, options["members"][lanes, :, members], -np.inf).argmax(axis=1)

    def state(self):
        return self.member_of

    def restore(self, state):
        self.member_of = state


@gin.configurable
class ShortenHorizon:
    def __init__(self):
        self.calls = tf.Variable(0)

    def after_updates(self, learner, previous_step, step):
        if self.calls.assign_add(1) % 30 == 0:
            learner.horizon = max(1, learner.horizon - 1)
            learner.gamma = learner.gamma * 0.9
