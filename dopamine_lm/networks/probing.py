"""Finds out what a user's layers do, by tracing them."""

import reprlib
from collections.abc import Callable, Collection, Sequence

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.errors import warn
from dopamine_lm.networks.variables import Held, Variable, as_tensorflows, held_by

Forward = Callable[[], dict[str, tf.Tensor]]  # runs the network on an example, and returns its outputs by name


def value_outputs(forward: Forward) -> tuple[str, ...]:
    """Returns the names of a head's outputs that are values, such as the members of an ensemble.

    Raising all of such an output by 1 raises every Q-value by 1. If the Q-values are made from any other output, such
    as logits over the user's own atoms, the head works in the user's units already, and none is to be scaled.
    """

    def rises() -> dict[str, tf.Tensor]:
        outputs = forward()
        mean_q = tf.reduce_mean(outputs.pop("q_values"))
        del outputs["features"]
        found = {}
        for name, output in outputs.items():
            if tf.is_tensor(output) and output.dtype.is_floating:
                (gradient,) = tf.gradients(mean_q, output)
                if gradient is not None:
                    found[name] = tf.reduce_sum(gradient)
        return found

    by_name = _traced(rises)()
    all_are_values = np.allclose(list(by_name.values()), 1, rtol=1e-3)
    return ("q_values", *by_name) if all_are_values else ()


def untracked_variables(
    layers: Sequence[keras.layers.Layer], tracked: Collection[Variable], forward: Forward, warns: bool
) -> list[Held]:
    """Returns the variables in these layers that Keras 3 does not know: TensorFlow's own, and tf_keras's.

    One that the network never reads, as in a model that only `prepare` calls, does not train.

    Args:
        warns: whether to name the variables that the network reads, and that no layer holds.
    """
    known = {id(as_tensorflows(variable)) for variable in tracked}
    untracked = [each for each in held_by(layers) if id(as_tensorflows(each.variable)) not in known]
    if not (untracked or warns):
        return []
    graph = _traced(lambda: forward()["q_values"])
    read = {id(variable): variable for variable in graph.variables}
    known |= {id(as_tensorflows(each.variable)) for each in untracked}
    strays = [variable.name for key, variable in read.items() if key not in known and variable.trainable]
    if strays and warns:
        warn(
            f"The network reads variables that none of its layers holds ({reprlib.repr(strays)}), and those are "
            "neither trained nor saved. Make their model in your layer's `__init__`, and keep it as an attribute."
        )
    return [Held(variable, trains and id(as_tensorflows(variable)) in read) for variable, trains in untracked]


def _traced(function: Callable[[], object]) -> tf.types.experimental.ConcreteFunction:
    def in_a_scope() -> object:
        with tf.name_scope("probe"):  # outside a scope, a layer class named _Block is an invalid name
            return function()

    return tf.function(in_a_scope, autograph=False).get_concrete_function()
