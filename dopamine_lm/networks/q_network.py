"""A Q-network is an encoder and a head. This module also states what each of them must do.

B is the batch size, A the number of actions and F that of features.
"""

import copy
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Protocol, Self, TypeAlias, cast, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import expose_signatures
from dopamine_lm.errors import UserError, warn
from dopamine_lm.networks import probing
from dopamine_lm.networks.distributions import Atoms, Values
from dopamine_lm.networks.scaling import Scaling
from dopamine_lm.networks.variables import Held, Variable
from dopamine_lm.replay.stores import States
from dopamine_lm.utils.scope import building
from dopamine_lm.utils.seeding import derive_seed, seeded

Layer: TypeAlias = keras.layers.Layer
Weights = Mapping[str, np.ndarray]
Outputs = dict[str, tf.Tensor]  # by name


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

    def call(self, features: tf.Tensor) -> tf.Tensor | Outputs | tuple[tf.Tensor, ...]:
        """Maps [batch, features] to Q-values [batch, actions], or to a dict or named tuple that has `q_values`.

        It may also take `seed`, for stateless noise, and `training`.
        """


class QNetwork:
    """Maps states to the values of their actions. The constructor makes the layers, and `build` makes their weights.

    A task with other states than arrays overrides `_head_inputs`, and `_middle_layers` if it needs more layers.

    Args:
        encoder: makes the encoder.
        head: makes the head from `num_actions`.
        preprocess: maps a batch of states, as replay gives them, to the encoder's input.
    """

    has_one_shape = True  # whether every batch has the same shapes, and [B, F] features that an action leads on from
    hides_variables = True  # from `held_by`: the run saves them
    # What makes arrays of replay's states, outside any graph. None, if replay gives arrays.
    frozen_stage: Callable[[States], States] | None = None

    encoder: Layer
    head: Layer
    _value_fields: tuple[str, ...]  # the head's outputs that are values, in reward units
    _untracked: list[Held]  # the variables of a user's layers that Keras does not know

    def __init__(
        self,
        encoder: Callable[[], Layer],
        head: Callable[[int], Layer],
        num_actions: int,
        seed: int,
        preprocess: Callable[[States], States] = lambda states: states,
    ) -> None:
        self.scaling = Scaling()
        self._new_encoder = encoder
        self._new_head = head
        self._num_actions = num_actions
        self._preprocess = preprocess
        self._make_layers(seed)

    def build(self, example_states: States) -> None:
        """Makes the weights, by a call on a batch of states."""
        self.example_states = example_states
        states = tf.nest.map_structure(tf.constant, example_states)
        with building(), seeded(derive_seed(self._seed, "weights")), warnings.catch_warnings():
            # Keras first tries a symbolic call, and warns if that fails. The real call here shows any real fault.
            warnings.filterwarnings("ignore", "`build\\(\\)` was called on layer|Layer .* looks like it has unbuilt")
            outputs = self._outputs(states, None, False)
            if not outputs.keys() >= set(Values._fields):
                self._value_fields = probing.value_outputs(lambda: self._outputs(states, None, False))
            self._untracked = probing.untracked_variables(
                [self.encoder, self.head],
                self.variables.values(),
                lambda: self._outputs(states, None, True),
                warns=self._may_read_strays(),
            )

    def __call__(self, states: States, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        """Evaluates B states, in the user's units. Without a seed, no noise is added and no fraction is drawn."""
        outputs = self._outputs(states, seed, training)
        if self.scaling.rewards.is_applied:
            outputs |= self._in_users_units(outputs)
        if outputs.keys() <= set(Values._fields):
            return Values(**outputs)
        fields = Values._field_defaults | outputs  # a user's head has outputs of its own
        return cast(Values, types.SimpleNamespace(**fields))

    def head_features(self, states: States) -> tf.Tensor:
        """Returns what the head reads: [B, F], or [B, A, F] where each action has features of its own."""
        features, others = self._head_inputs(states, None, False)
        return others.get("pairs", features)

    def twin(self, seed: int) -> Self:
        """Returns a network of the same layers and scaling, with weights of its own."""
        twin = copy.copy(self)
        twin._make_layers(seed)
        twin.build(self.example_states)
        if set(map(id, self.trainable_variables)) & set(map(id, twin.trainable_variables)):
            warn(
                f"Each {type(self.encoder).__name__} or {type(self.head).__name__} gets the same variables, so the "
                "target network does not lag in those. Make them in `__init__`, or freeze them."
            )
        return twin

    def copy(self) -> Self:
        """Returns a copy that never trains. A part that holds it saves it."""
        frozen = self.twin(self._seed)
        frozen.assign(self)
        frozen.is_copy = True
        return frozen

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def assign(self, source: "QNetwork") -> None:
        """Takes the weights of another copy of this network."""
        for variable, value in zip(self.variables.values(), source.variables.values(), strict=True):
            variable.assign(value)

    @property
    def variables(self) -> dict[str, Variable]:
        """All the variables that change in training, by names that are the same in every process."""
        variables = _by_name("encoder", self.encoder)
        for name, variable in getattr(self.encoder, "backbone_variables", {}).items():
            variables[f"backbone/{name}"] = variable
        heads = getattr(self.head, "heads_by_role", {"head": self.head})
        for role, layer in (self.middle | heads).items():
            variables |= _by_name(role, layer)
        for index, held in enumerate(self._untracked):
            variables[f"untracked/{index}"] = held.variable
        return variables

    @property
    def trainable_variables(self) -> list[Variable]:
        """Those that the optimizer changes."""
        frozen = {id(held.variable) for held in self._untracked if not held.trains}
        return [variable for variable in self.variables.values() if variable.trainable and id(variable) not in frozen]

    @property
    def encoders(self) -> list[Layer]:
        """The encoder, or a DictEncoder's own ones."""
        return getattr(self.encoder, "entry_encoders", [self.encoder])

    @property
    def computes_in_float16(self) -> bool:
        """Whether an encoder does, so that the loss must be scaled."""
        return any(encoder.compute_dtype == "float16" for encoder in self.encoders)

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the whole policy: the variables, and the statistics by which it scales."""
        arrays = {name: np.array(variable.numpy()) for name, variable in self.variables.items()}
        return arrays | self.scaling.weights()

    def load(self, weights: Weights) -> None:
        """Takes what `weights` returned, all of which must fit."""
        unmatched, unused = self.load_matching(weights)
        misfits = list(dict.fromkeys(unmatched + unused))
        if misfits:
            raise UserError(
                f"The saved weights do not fit the configured network: {', '.join(misfits[:5])} "
                "are missing, left over or of another shape."
            )

    def load_matching(self, weights: Weights) -> tuple[list[str], list[str]]:
        """Takes each weight whose name and shape fit. Returns the variables that got none, and the unused weights."""
        unmatched = []
        unused = dict(weights)
        for name, variable in self.variables.items():
            if name in unused and unused[name].shape == tuple(variable.shape):
                variable.assign(unused.pop(name))
            else:
                unmatched.append(name)
        for name in self.scaling.load(weights):
            del unused[name]
        return unmatched, sorted(unused)

    def _middle_layers(self) -> dict[str, Layer]:
        """Makes the layers that stand between the encoder and the head, by the role that names their weights."""
        return {}

    def _head_inputs(self, states: States, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:
        """Returns the [B, F] features, and whatever else the head takes by keyword."""
        return encoded(self.encoder, self._preprocess(states), training), {}

    def _width(self, head_inputs: Outputs) -> int:
        """Returns A."""
        return self._num_actions

    def _make_layers(self, seed: int) -> None:
        self.is_copy = False
        self._seed = seed
        self._value_fields = ("q_values", "quantiles", "twins", "state_values")
        self._untracked = []
        expose_signatures(Layer)  # Keras 3 fails on a layer under @gin.configurable otherwise
        with building():
            with seeded(derive_seed(seed, "encoder")):
                self.encoder = make_layer("DQNAgent.encoder", self._new_encoder)
            with seeded(derive_seed(seed, "head")):
                self.head = make_layer("DQNAgent.head", self._new_head, self._num_actions)
                self.middle = self._middle_layers()
        parameters = list(inspect.signature(self.head.call).parameters)
        self._head_takes_seed = len(parameters) > 1 and parameters[1] != "training"

    def _may_read_strays(self) -> bool:
        """Whether a layer could read variables that nothing holds. Finding out takes a trace."""
        if any(hasattr(encoder, "backbone_variables") for encoder in self.encoders):
            return False  # it has chosen among its variables
        return not all(getattr(layer, "reads_only_its_own", False) for layer in (*self.encoders, self.head))

    def _outputs(self, states: States, seed: tf.Tensor | None, training: bool) -> Outputs:
        """Returns the encoder's features and all that the head puts out."""
        features, others = self._head_inputs(states, seed, training)
        if self._head_takes_seed:
            output = self.head(features, seed, training=training, **others)
        else:
            output = self.head(features, training=training, **others)
        if type(output) is Values:
            return output._asdict() | {"features": features}
        named = self._checked(output, self._width(others))
        return {"features": features, **named}

    def _checked(self, output: object, width: int) -> Outputs:
        """Names and checks the output of a user's head."""
        outputs: Outputs
        if tf.is_tensor(output):
            outputs = {"q_values": output}
        elif isinstance(output, dict):
            outputs = output
        elif hasattr(output, "_asdict"):
            outputs = output._asdict()
        else:
            outputs = getattr(output, "__dict__", {})
        if not tf.is_tensor(outputs.get("q_values")) or outputs["q_values"].shape[1:] != [width]:
            raise UserError(
                f"The head {type(self.head).__name__} must return Q-values of the shape [batch, {width}], or a dict "
                f"that has them as 'q_values'. It returned {_shapes(output)}."
            )
        return outputs

    def _in_users_units(self, outputs: Outputs) -> Outputs:
        """Returns the outputs that change as the head's values are scaled to the rewards."""
        unit, centre, lowest, highest = self.scaling.rewards.tensors()
        distribution = getattr(self.head, "distribution", None)
        if isinstance(distribution, Atoms):
            values = distribution.values(outputs["logits"], lowest, highest)
            return {"unit": unit, "q_values": values.q_values, "atoms": values.atoms, "sigma": values.sigma}
        in_reward_units = {name: outputs[name] for name in self._value_fields if outputs.get(name) is not None}
        scaled = tf.nest.map_structure(lambda each: centre + unit * each, in_reward_units)
        return {"unit": unit, **scaled}


def make_layer(setting: str, factory: Callable[..., Layer], *arguments: int) -> Layer:
    """Calls what a setting names, and checks that it makes a layer."""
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


def reads_text(encoder: object) -> bool:
    """Whether it is a `TextEncoder`. One that wraps a pretrained model may read images instead."""
    return hasattr(encoder, "prepare") and not getattr(encoder, "reads_images", False)


def encoded(encoder: Layer, observations: States, training: bool, **others: tf.Tensor) -> tf.Tensor:
    """Calls an encoder, and returns its [B, F] features as float32."""
    features = encoder(observations, training=training, **others)
    if not tf.is_tensor(features) or features.shape.rank != 2:
        raise UserError(f"{type(encoder).__name__} must return [batch, features], not {_shapes(features)}.")
    return tf.cast(features, tf.float32)


def _by_name(role: str, layer: Layer) -> dict[str, Variable]:
    """Keras numbers unnamed layers through the whole process. So only `named_layers` go by name, the rest by order."""
    named = {id(variable) for each in getattr(layer, "named_layers", ()) for variable in each.variables}
    variables = {}
    for index, variable in enumerate(layer.variables):
        name = "/".join(variable.path.split("/")[-2:]) if id(variable) in named else index
        variables[f"{role}/{name}"] = variable
    return variables


def _shapes(output: object) -> object:
    return tf.nest.map_structure(lambda each: getattr(each, "shape", each), output)
