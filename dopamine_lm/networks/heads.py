"""From an encoder's features to a value for each action."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.noise import NoisyDense, draw_noise


class Values(NamedTuple):
    """What a network says of B states with A actions, in float32."""

    q_values: tf.Tensor  # [B, A]
    logits: tf.Tensor | None = None  # [B, A, K], from a categorical head
    atoms: tf.Tensor | None = None  # [K], the returns that the logits are over


@configurable()
class Categorical:
    """C51 (Bellemare et al. 2017): a distribution over `num_atoms` returns from `vmin` (or -vmax) to `vmax`."""

    def __init__(self, num_atoms: PositiveCount = 51, vmin: float | None = None, vmax: float = 10.0) -> None:
        vmin = -vmax if vmin is None else vmin
        if num_atoms < 2 or vmin >= vmax:
            raise UserError(
                f"Categorical needs 2 or more atoms and vmin below vmax, not {num_atoms} from {vmin} to {vmax}."
            )
        self.atoms = np.linspace(vmin, vmax, num_atoms, dtype=np.float32)

    def values(self, logits: tf.Tensor) -> Values:
        atoms = tf.constant(self.atoms)
        return Values(tf.reduce_sum(tf.nn.softmax(logits) * atoms, axis=-1), logits, atoms)


@configurable("num_actions")
class QHead(keras.layers.Layer):
    """Dense layers that end in Q-values.

    Args:
        hidden_sizes: ReLU layers before the output. Each dueling stream has its own.
        dueling: a state value plus centred advantages (Wang et al. 2016).
        noisy: explore through noise on the weights.
        initial_noise: the noise's first scale, sigma zero in its paper.
        distribution: None for plain Q-values, or @Categorical.
    """

    def __init__(
        self,
        num_actions: int,
        hidden_sizes: Sequence[PositiveCount] = (),
        dueling: bool = False,
        noisy: bool = False,
        initial_noise: Positive = 0.5,
        distribution: Callable[[], Any] | Categorical | None = None,
    ) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.noisy = noisy
        self.distribution = instance(distribution, "QHead.distribution", "values") if distribution else None
        self.width = len(self.distribution.atoms) if self.distribution else 1

        def stream(name: str, outputs: int) -> list[keras.layers.Layer]:
            named_sizes = {f"{name}_{index}": size for index, size in enumerate((*hidden_sizes, outputs))}
            if noisy:
                return [NoisyDense(size, initial_noise, name) for name, size in named_sizes.items()]
            return [keras.layers.Dense(size, name=name) for name, size in named_sizes.items()]

        self.action_stream = stream("action", num_actions * self.width)
        self.state_stream = stream("state", self.width) if dueling else []

    def call(self, features: tf.Tensor, seed: tf.Tensor | None = None) -> Values:
        noises = self._noises(features.shape[-1], seed)
        outputs = tf.reshape(_through(self.action_stream, features, noises), [-1, self.num_actions, self.width])
        if self.state_stream:
            state_values = _through(self.state_stream, features, noises)
            outputs += state_values[:, None] - tf.reduce_mean(outputs, axis=1, keepdims=True)
        return self.distribution.values(outputs) if self.distribution else Values(outputs[..., 0])

    def _noises(self, feature_count: int, seed: tf.Tensor | None) -> Iterator[tf.Tensor] | None:
        if not self.noisy or seed is None:
            return None
        sizes = []
        for stream in (self.action_stream, self.state_stream):
            widths = [feature_count, *(layer.units for layer in stream)]
            sizes += [inputs + units for inputs, units in itertools.pairwise(widths)]
        return iter(draw_noise(sizes, seed))


def _through(stream: list[keras.layers.Layer], features: tf.Tensor, noises: Iterator[tf.Tensor] | None) -> tf.Tensor:
    for index, layer in enumerate(stream):
        features = tf.nn.relu(features) if index else features
        features = layer(features) if noises is None else layer(features, next(noises))
    return features
