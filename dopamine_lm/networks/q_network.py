"""A Q-network is an encoder and a head. This module also states what each of them must do."""

import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import expose_signatures
from dopamine_lm.errors import UserError
from dopamine_lm.networks.combiner import Combiner
from dopamine_lm.networks.distributions import Values
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, seeded


class Encoder(Protocol):
    """A Keras 3 layer that can be made without arguments.

    It may also have `backbone_variables`, a dict of `tf.Variable` by name that Keras 3 does not track
    (those of a Hugging Face model). They are trained, copied to the target network and saved.
    """

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        """Maps [batch, ...] to [batch, features]. Images are uint8; a stack is on the last axis."""


@runtime_checkable
class TextEncoder(Encoder, Protocol):
    """An encoder with a fixed first stage, which runs once for each distinct text, in front of replay."""

    def prepare(self, text: str) -> tuple[np.ndarray, bool]:
        """Returns a vector, and whether the text was cut to make it.

        Float vectors have one length. Integer vectors are token ids, and reach `call` padded with -1.
        """


class Head(Protocol):
    """A Keras 3 layer that is made from the number of actions."""

    def call(self, features: tf.Tensor) -> Any:
        """Maps [batch, features] to Q-values [batch, actions], or to a dict or named tuple that has `q_values`.

        It may also take `seed`, for stateless noise, and `training`.
        """


class QNetwork:
    """The constructor makes the layers, and `build` makes their weights.

    Args:
        preprocess: maps a batch of states, as replay holds them, to the encoder's input. With None the states are
            `TextStates`, and a Combiner stands between the encoder and the head.
        core: makes a recurrent layer that stands between them, and reads all the steps of a state.
    """

    def __init__(
        self,
        encoder: Callable[[], Any],
        head: Callable[..., Any],
        num_actions: int,
        preprocess: Callable[[Any], Any] | None,
        seed: int,
        core: Callable[[], Any] | None = None,
    ) -> None:
        self._num_actions, self._preprocess, self._seed = num_actions, preprocess, seed
        expose_signatures(keras.layers.Layer)  # Keras 3 fails on a layer under @gin.configurable otherwise
        with building():
            with seeded(derive_seed(seed, "encoder")):
                self.encoder = make_layer("DQNAgent.encoder", encoder)
            with seeded(derive_seed(seed, "head")):
                self.head = make_layer("DQNAgent.head", head, num_actions if preprocess else 1)
                self.combiner = None if preprocess else Combiner()
                self.core = core() if core else None
        parameters = inspect.signature(self.head.call).parameters
        self._head_takes_seed = list(parameters)[1:2] not in ([], ["training"])
        if self.combiner and not ({"pairs", "offered"} <= parameters.keys() or "kwargs" in parameters):
            raise UserError(
                f"With a TextMemory, {type(self.head).__name__}.call must take `pairs`, [batch, actions, features], "
                "and `offered`, [batch, actions], and return a Q-value for each pair."
            )

    def build(self, example_states: Any) -> None:
        with building(), seeded(derive_seed(self._seed, "weights")), warnings.catch_warnings():
            # Keras first tries a symbolic call, and warns if that fails. The real call here shows any real fault.
            warnings.filterwarnings("ignore", "`build\\(\\)` was called on layer|Layer .* looks like it has unbuilt")
            self(tf.nest.map_structure(tf.constant, example_states))

    def __call__(self, states: Any, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        """Evaluates a batch of states. Without a seed, no noise is added and no fraction is drawn."""
        actions, width = {}, self._num_actions
        if self._preprocess and self.core:
            steps = tf.nest.map_structure(
                lambda each: tf.reshape(each, [-1, 1, *each.shape[2:]]), states["observation"]
            )
            features = encoded(self.encoder, self._preprocess(steps), training)
            features = self.core(features, states["hidden"], states["previous_action"])
        elif self._preprocess:
            features = encoded(self.encoder, self._preprocess(states), training)
        else:
            assert self.combiner is not None
            tables = [encoded(self.encoder, table, training) for table in (states.texts, states.action_texts)]
            features, pairs = self.combiner(*tables, states, seed, training=training)
            actions = {"pairs": pairs, "offered": tf.broadcast_to(states.offer != PADDING, pairs.shape[:2])}
            width = pairs.shape[1]
        output = self.head(features, *[seed][: self._head_takes_seed], training=training, **actions)
        return output._replace(features=features) if type(output) is Values else self._values(output, features, width)

    def _values(self, output: Any, features: tf.Tensor, width: int) -> Any:
        """Gives the output of a user's head all the fields of `Values`, beside its own."""
        fields = {"q_values": output} if tf.is_tensor(output) else output
        if not isinstance(fields, dict):
            fields = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
        if not tf.is_tensor(fields.get("q_values")) or fields["q_values"].shape[1:] != [width]:
            shapes = tf.nest.map_structure(lambda each: getattr(each, "shape", each), output)
            raise UserError(
                f"The head {type(self.head).__name__} must return Q-values of the shape [batch, {width}], or a dict "
                f"that has them as 'q_values'. It returned {shapes}."
            )
        return types.SimpleNamespace(**{**Values._field_defaults, "features": features, **fields})

    @property
    def variables(self) -> dict[str, Any]:
        """All the variables that change in training, by names that are the same in every process."""
        encoder = {f"encoder/{index}": variable for index, variable in enumerate(self.encoder.variables)}
        backbone = {f"backbone/{name}": v for name, v in getattr(self.encoder, "backbone_variables", {}).items()}
        layers = {role: layer for role, layer in (("combiner", self.combiner), ("core", self.core)) if layer}
        layers |= self.head.parts if is_built_in(self.head) and hasattr(self.head, "parts") else {"head": self.head}
        # Keras numbers unnamed layers through the whole process, so a user's layers are known by their order.
        named = {
            _path(role, variable) if is_built_in(layer) and role != "core" else f"{role}/{index}": variable
            for role, layer in layers.items()
            for index, variable in enumerate(layer.variables)
        }
        return encoder | backbone | named

    @property
    def trainable_variables(self) -> list[Any]:
        return [variable for variable in self.variables.values() if variable.trainable]

    @property
    def computes_in_float16(self) -> bool:
        return any(each.compute_dtype == "float16" for each in self.encoders)

    @property
    def encoders(self) -> list[Any]:
        """The encoder, or a DictEncoder's own ones."""
        has_entries = is_built_in(self.encoder) and hasattr(self.encoder, "entries")
        return list(self.encoder.entries.values()) if has_entries else [self.encoder]

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(variable.numpy()) for name, variable in self.variables.items()}

    def load_matching(self, weights: Mapping[str, np.ndarray]) -> tuple[list[str], list[str]]:
        """Takes each weight whose name and shape fit. Returns the variables that got none, and the unused weights."""
        unmatched, unused = [], dict(weights)
        for name, variable in self.variables.items():
            if name in unused and unused[name].shape == tuple(variable.shape):
                variable.assign(unused.pop(name))
            else:
                unmatched.append(name)
        return unmatched, sorted(unused)

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        unmatched, unused = self.load_matching(weights)
        if misfits := list(dict.fromkeys(unmatched + unused)):
            raise UserError(
                f"The saved weights do not fit the configured network: {', '.join(misfits[:5])} "
                "are missing, left over or of another shape."
            )


def is_built_in(layer: Any) -> bool:
    return type(layer).__module__.startswith("dopamine_lm.")


def make_layer(setting: str, factory: Callable[..., Any], *arguments: Any) -> Any:
    if isinstance(factory, keras.layers.Layer):
        raise UserError(
            f"{setting} takes a class, because the target network needs a layer of its own. "
            f"Write @{type(factory).__name__} without parentheses."
        )
    try:
        layer = factory(*arguments)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        given = "the number of actions" if arguments else "no arguments"
        raise UserError(f"{setting} is called with {given}: {str(error).splitlines()[0]}.") from None
    if not isinstance(layer, keras.layers.Layer):
        raise UserError(f"{setting} must make a Keras 3 layer, and made a {type(layer).__name__}.")
    return layer


def encoded(encoder: Any, observations: Any, training: bool, **extras: Any) -> Any:
    features = encoder(observations, training=training, **extras)
    if isinstance(features, tuple) and is_built_in(encoder):  # a language model's head reads more than a vector
        return features
    if not tf.is_tensor(features) or features.shape.rank != 2:
        shapes = tf.nest.map_structure(lambda each: getattr(each, "shape", each), features)
        raise UserError(f"{type(encoder).__name__} must return [batch, features], not {shapes}.")
    return tf.cast(features, tf.float32)


def _path(role: str, variable: Any) -> str:
    return "/".join([role, *variable.path.split("/")[-2:]])
