"""Finds every variable that a user's part holds, whether Keras 3, tf_keras or TensorFlow made it."""

import inspect
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias, cast

import keras
import tensorflow as tf

_DEEPEST = 4  # of nested plain objects and lists, within one layer
# The attributes in which Keras and TensorFlow keep their own records of a layer.
_OF_KERAS = ("_self_", "_tracker", "_inbound_nodes", "_outbound_nodes", "_nodes")


Variable: TypeAlias = "keras.Variable | tf.Variable"


class Held(NamedTuple):
    """A variable that a part holds."""

    variable: Variable
    trains: bool  # a frozen tf_keras layer leaves its variables' own `trainable` true


def held_by(part: object) -> list[Held]:
    """Returns the variables in a part's attributes, layers and lists, in the order of their assignment."""
    found: dict[int, Held] = {}
    for variable, may_train in _Search().through(part, _DEEPEST, may_train=True):
        trains = may_train and variable.trainable and tf.as_dtype(variable.dtype).is_floating
        found.setdefault(id(as_tensorflows(variable)), Held(variable, trains))
    return list(found.values())


def variables_of(part: object) -> list[Variable]:
    """Like `held_by`, without saying which of them train."""
    return [each.variable for each in held_by(part)]


def holds_layers(part: object, depth: int = _DEEPEST) -> bool:
    """Whether a part is or holds a layer, which may have no variables until its first call."""
    if isinstance(part, keras.layers.Layer | tf.Module):
        return True
    if not depth or getattr(type(part), "hides_variables", False):
        return False
    return any(holds_layers(child, depth - 1) for child in _children(part))


def as_tensorflows(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable inside a Keras 3 one, and any other as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


class _Network(Protocol):
    """What the search reads of a frozen copy of a Q-network."""

    variables: Mapping[str, Variable]


class _Search:
    """One walk through a part's attributes, which enters each layer once."""

    def __init__(self) -> None:
        self._entered: set[int] = set()  # layers may refer to each other

    def through(self, value: object, depth: int, may_train: bool) -> Iterator[tuple[Variable, bool]]:
        """Yields each variable within `depth` plain objects of `value`, and whether its holders let it train."""
        if isinstance(value, tf.Variable | keras.Variable):
            yield value, may_train
        elif isinstance(value, keras.layers.Layer):
            yield from self._through_layer(value, may_train and value.trainable)
        elif isinstance(value, tf.Module):  # as every tf_keras layer and Hugging Face model is
            training = set(map(id, value.trainable_variables))
            yield from ((each, may_train and id(each) in training) for each in value.variables)
        elif getattr(type(value), "hides_variables", False):  # such as the learner, which the run saves
            if getattr(value, "is_copy", False):
                yield from ((each, False) for each in cast(_Network, value).variables.values())
        elif depth:
            for child in _children(value):
                yield from self.through(child, depth - 1, may_train)

    def _through_layer(self, layer: keras.layers.Layer, may_train: bool) -> Iterator[tuple[Variable, bool]]:
        if id(layer) in self._entered:
            return
        self._entered.add(id(layer))
        yield from ((each, True) for each in layer.variables)  # Keras freezes its own
        chosen = getattr(layer, "backbone_variables", None)
        if chosen is not None:
            yield from ((each, may_train) for each in chosen.values())
        children = [each for name, each in vars(layer).items() if not name.startswith(_OF_KERAS)]
        if chosen is not None:  # it knows its own variables, but may hold a user's layer
            children += [each for child in children if isinstance(child, Mapping | list) for each in _children(child)]
            children = [each for each in children if isinstance(each, keras.layers.Layer)]
        for child in children:
            yield from self.through(child, _DEEPEST, may_train)


def _children(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return [] if is_code else list(getattr(value, "__dict__", {}).values())
