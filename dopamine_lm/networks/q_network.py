"""A Q-network is an encoder and a head. This module also states what each of them must do."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import expose_signatures
from dopamine_lm.errors import UserError, warn
from dopamine_lm.networks import probing
from dopamine_lm.networks.distributions import Atoms, Values
from dopamine_lm.networks.scaling import Auto, Scaling
from dopamine_lm.networks.variables import Held, is_built_in
from dopamine_lm.text.network import Combiner
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, seeded

_AUTOMATIC_BETA = 10.0


class Encoder(Protocol):
    """A Keras 3 layer that can be made without arguments.

    A `tf.Variable` or a tf_keras layer in its attributes, such as a Hugging Face model, is trained, copied to the
    target network and saved like its own weights. To choose among those, give it `backbone_variables`, a dict by name.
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
        self._new = functools.partial(QNetwork, encoder, head, num_actions, preprocess, core=core)
        self.scaling = Scaling()
        self.is_copy = False
        self._value_fields: tuple[str, ...] = ("q_values", "quantiles", "twins", "state_values")
        self._untracked: list[Held] = []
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
        self._example = example_states
        states = tf.nest.map_structure(tf.constant, example_states)
        with building(), seeded(derive_seed(self._seed, "weights")), warnings.catch_warnings():
            # Keras first tries a symbolic call, and warns if that fails. The real call here shows any real fault.
            warnings.filterwarnings("ignore", "`build\\(\\)` was called on layer|Layer .* looks like it has unbuilt")
            self._outputs(states, None, False)
            if not is_built_in(self.head):
                self._value_fields = probing.value_outputs(lambda: self._outputs(states, None, False))
            if not all(map(is_built_in, [*self.encoders, self.head])):
                self._untracked = probing.untracked_variables(
                    [self.encoder, self.head],
                    self.variables.values(),
                    lambda: self._outputs(states, None, True),
                    warns=not any(hasattr(each, "backbone_variables") for each in self.encoders),
                )

    def twin(self, seed: int) -> "QNetwork":
        """Returns a network of the same layers and scaling, with weights of its own."""
        twin = self._new(seed)
        twin.scaling = self.scaling
        twin.build(self._example)
        if set(map(id, self.trainable_variables)) & set(map(id, twin.trainable_variables)):
            warn(
                f"Each {type(self.encoder).__name__} or {type(self.head).__name__} gets the same variables, so the "
                "target network does not lag in those. Make them in `__init__`, or freeze them."
            )
        return twin

    def copy(self) -> "QNetwork":
        """Returns a copy that never trains. A part that holds it saves it."""
        copy = self.twin(self._seed)
        copy.assign(self)
        copy.is_copy = True
        return copy

    def __deepcopy__(self, memo: Any) -> "QNetwork":
        return self.copy()

    def assign(self, source: "QNetwork") -> None:
        """Takes the weights of another copy of this network."""
        for variable, value in zip(self.variables.values(), source.variables.values(), strict=True):
            variable.assign(value)

    def __call__(self, states: Any, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        """Evaluates a batch of states. Without a seed, no noise is added and no fraction is drawn."""
        fields = self._outputs(states, seed, training)
        if self.scaling.rewards.is_applied:
            fields |= self._in_users_units(fields)
        if fields.keys() <= set(Values._fields):
            return Values(**fields)
        return cast(Values, types.SimpleNamespace(**{**Values._field_defaults, **fields}))

    def _outputs(self, states: Any, seed: tf.Tensor | None, training: bool) -> dict[str, Any]:
        """Returns the encoder's features and all that the head puts out, by name."""
        actions, width = {}, self._num_actions
        if self._preprocess and self.core:
            steps = tf.nest.map_structure(
                lambda each: tf.reshape(each, [-1, 1, *each.shape[2:]]), states["observation"]
            )
            features = encoded(self.encoder, self._preprocess(steps), training)
            features = self.core(features, states["hidden"], states["previous_action"])
        elif self._preprocess:
            extras = {}
            if getattr(self.encoder, "takes_unit", False) and self.scaling.rewards.is_applied:
                extras["unit"] = self.scaling.rewards.tensors()[0]
            features = encoded(self.encoder, self._preprocess(states), training, **extras)
        else:
            assert self.combiner is not None
            tables = [encoded(self.encoder, table, training) for table in (states.texts, states.action_texts)]
            features, pairs = self.combiner(*tables, states, seed, training=training)
            actions = {"pairs": pairs, "offered": tf.broadcast_to(states.offer != PADDING, pairs.shape[:2])}
            width = pairs.shape[1]
        output = self.head(features, *[seed][: self._head_takes_seed], training=training, **actions)
        if type(output) is Values:
            return output._asdict() | {"features": features}
        return {"features": features, **self._fields_of(output, width)}

    def _fields_of(self, output: Any, width: int) -> dict[str, Any]:
        """Checks the output of a user's head."""
        fields = {"q_values": output} if tf.is_tensor(output) else output
        if not isinstance(fields, dict):
            fields = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
        if not tf.is_tensor(fields.get("q_values")) or fields["q_values"].shape[1:] != [width]:
            shapes = tf.nest.map_structure(lambda each: getattr(each, "shape", each), output)
            raise UserError(
                f"The head {type(self.head).__name__} must return Q-values of the shape [batch, {width}], or a dict "
                f"that has them as 'q_values'. It returned {shapes}."
            )
        return fields

    def _in_users_units(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields that change as the head's values are scaled to the rewards."""
        unit, centre, lowest, highest = self.scaling.rewards.tensors()
        distribution = getattr(self.head, "distribution", None)
        if isinstance(distribution, Atoms):
            values = distribution.values(fields["logits"], lowest, highest)
            return {"unit": unit, "q_values": values.q_values, "atoms": values.atoms, "sigma": values.sigma}
        outputs = {name: fields[name] for name in self._value_fields if fields.get(name) is not None}
        return {"unit": unit, **tf.nest.map_structure(lambda each: centre + unit * each, outputs)}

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
        untracked = {f"untracked/{index}": each.variable for index, each in enumerate(self._untracked)}
        return encoder | backbone | named | untracked

    @property
    def trainable_variables(self) -> list[Any]:
        frozen = {id(each.variable) for each in self._untracked if not each.trains}
        return [variable for variable in self.variables.values() if variable.trainable and id(variable) not in frozen]

    @property
    def computes_in_float16(self) -> bool:
        return any(each.compute_dtype == "float16" for each in self.encoders)

    @property
    def encoders(self) -> list[Any]:
        """The encoder, or a DictEncoder's own ones."""
        has_entries = is_built_in(self.encoder) and hasattr(self.encoder, "entries")
        return list(self.encoder.entries.values()) if has_entries else [self.encoder]

    def tilt(self, beta: float | Auto | None) -> float:
        """Returns the factor on the head's own outputs, which are in reward units, that gives exp(beta * Q)."""
        if beta == "auto":
            return getattr(self.head, "automatic_beta", _AUTOMATIC_BETA)
        return (beta or 0.0) * self.scaling.rewards.unit

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the whole policy: the variables, and the statistics by which it scales."""
        return {name: np.array(variable.numpy()) for name, variable in self.variables.items()} | self.scaling.weights()

    def load_matching(self, weights: Mapping[str, np.ndarray]) -> tuple[list[str], list[str]]:
        """Takes each weight whose name and shape fit. Returns the variables that got none, and the unused weights."""
        unmatched, unused = [], dict(weights)
        for name, variable in self.variables.items():
            if name in unused and unused[name].shape == tuple(variable.shape):
                variable.assign(unused.pop(name))
            else:
                unmatched.append(name)
        for name in self.scaling.load(weights):
            del unused[name]
        return unmatched, sorted(unused)

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        unmatched, unused = self.load_matching(weights)
        if misfits := list(dict.fromkeys(unmatched + unused)):
            raise UserError(
                f"The saved weights do not fit the configured network: {', '.join(misfits[:5])} "
                "are missing, left over or of another shape."
            )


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
