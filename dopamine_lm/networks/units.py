"""The ReLU that our layers call, which lets a watcher see each hidden unit and the weights on both sides of it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import tensorflow as tf

from dopamine_lm.context import set_to
from dopamine_lm.networks.q_network import Layer


class Units(NamedTuple):
    """One layer's N hidden units."""

    incoming: Sequence[Layer]  # the linear layer and its norm, whose variables have N on their last axis
    readers: Sequence[Layer]  # the linear layers that read them, or none if the caller does not know those
    activity: list[tf.Tensor]  # the mean activations, [N], of each call


_watched: ContextVar[dict[int, Units] | None] = ContextVar("_watched", default=None)


def relu(outputs: tf.Tensor, layer: Layer, norms: Sequence[Layer] = (), readers: Sequence[Layer] = ()) -> tf.Tensor:
    """Normalizes the outputs of a linear `layer`, [..., N], and applies a ReLU."""
    for norm in norms:
        outputs = norm(outputs)
    activations = tf.nn.relu(outputs)
    watched = _watched.get()
    if watched is not None:
        units = watched.setdefault(id(layer), Units([layer, *norms], readers, []))
        other_axes = list(range(activations.shape.rank - 1))
        units.activity.append(tf.reduce_mean(tf.cast(activations, tf.float32), axis=other_axes))
    return activations


def layer_at(layers: Sequence[Layer], index: int) -> list[Layer]:
    """Returns the layer at this index as a list for `relu`, which is empty if there is none."""
    return [layers[index]] if index < len(layers) else []


@contextlib.contextmanager
def watching() -> Iterator[dict[int, Units]]:
    """Yields a dict that the block's forward passes fill, in the order of the layers."""
    watched: dict[int, Units] = {}
    with set_to(_watched, watched):
        yield watched
