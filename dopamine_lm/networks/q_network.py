"""An encoder and a head, and what we ask of an encoder."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import expose_signatures
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.combiner import Combiner
from dopamine_lm.networks.cross import CrossEncoder
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.encoders import MLP, SMALLEST_IMAGE, NatureCNN
from dopamine_lm.networks.transformer import TransformerEncoder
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


class QNetwork:
    def __init__(
        self, spec: EnvSpec, encoder: Callable[[], Any] | None, head: Callable[..., Any], seed: int, combines: bool
    ) -> None:
        """Makes the layers. `build` makes their weights. One that `combines` takes `TextStates` for states."""
        self._seed = seed
        expose_signatures(keras.layers.Layer)  # Keras 3 fails on a layer under @gin.configurable otherwise
        with building():
            with seeded(derive_seed(seed, "encoder")):
                self.encoder = _make("encoder", encoder or _default_encoder(spec))
            with seeded(derive_seed(seed, "head")):
                self.head = _make("head", head, 1 if combines else spec.num_actions)
                self.combiner = Combiner() if combines else None
        if isinstance(self.encoder, CrossEncoder) and not combines and spec.is_text:
            raise UserError("CrossEncoder needs text actions, or DQNAgent.memory = @TextMemory.")
        if isinstance(self.encoder, TextEncoder) != spec.is_text:
            given, remedy = ("text", "@TransformerEncoder") if spec.is_text else ("arrays", "@MLP or @NatureCNN")
            raise UserError(
                f"The observations are {given}, which {type(self.encoder).__name__} cannot read. "
                f"Set DQNAgent.encoder to {remedy}."
            )

    def build(self, example_states: Any) -> None:
        with building(), seeded(derive_seed(self._seed, "weights")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`build\\(\\)` was called on layer")
            self(tf.nest.map_structure(tf.constant, example_states))

    def __call__(self, states: Any, seed: tf.Tensor | None = None, training: bool = False) -> Values:
        """Evaluates states, [batch, stack, ...]. Without a seed, no noise is added and no fraction is drawn."""
        if self.combiner is None:
            return self.head(self._encoded(_stack_last(states), training), seed, training=training)
        tables = [self._encoded(table, training) for table in (states.texts, states.action_texts)]
        state, pairs = self.combiner(*tables, states, seed, training=training)
        offered = tf.broadcast_to(states.offer != PADDING, pairs.shape[:2])
        return self.head(state, seed, training=training, pairs=pairs, offered=offered)

    def _encoded(self, observations: tf.Tensor, training: bool) -> tf.Tensor:
        features = self.encoder(observations, training=training)
        if features.shape.rank != 2:
            raise UserError(f"{type(self.encoder).__name__} must return [batch, features], not {features.shape}.")
        return tf.cast(features, tf.float32)

    @property
    def variables(self) -> dict[str, Any]:
        """All that changes in training, by names that are the same in every process."""
        encoder = {f"encoder/{index}": variable for index, variable in enumerate(self.encoder.variables)}
        backbone = {f"backbone/{name}": v for name, v in getattr(self.encoder, "backbone_variables", {}).items()}
        combiner = {} if self.combiner is None else _by_name("combiner", self.combiner)
        heads = getattr(self.head, "parts", {"head": self.head})
        in_heads = {name: v for role, head in heads.items() for name, v in _by_name(role, head).items()}
        return encoder | backbone | combiner | in_heads

    @property
    def trainable_variables(self) -> list[Any]:
        return [variable for variable in self.variables.values() if variable.trainable]

    @property
    def computes_in_float16(self) -> bool:
        return bool(self.encoder.compute_dtype == "float16")

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(variable.numpy()) for name, variable in self.variables.items()}

    def load_matching(self, weights: Mapping[str, np.ndarray]) -> list[str]:
        """Takes each weight whose name and shape fit. Returns the variables that got none."""
        unmatched = []
        for name, variable in self.variables.items():
            if name in weights and weights[name].shape == tuple(variable.shape):
                variable.assign(weights[name])
            else:
                unmatched.append(name)
        return unmatched

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        misfits = [*self.load_matching(weights), *sorted(weights.keys() - self.variables.keys())]
        if misfits:
            raise UserError(
                f"The saved weights do not fit the configured network: {', '.join(misfits[:5])} "
                "are missing, left over or of another shape."
            )


def _by_name(role: str, layer: keras.layers.Layer) -> dict[str, Any]:
    named = {"/".join([role, *variable.path.split("/")[-2:]]): variable for variable in layer.variables}
    if len(named) < len(layer.variables):
        raise UserError(f"The layers and weights of {type(layer).__name__} need distinct names.")
    return named


def _default_encoder(spec: EnvSpec) -> Callable[[], Any]:
    blank = spec.blank_observation()
    if isinstance(blank, str):
        return TransformerEncoder
    return NatureCNN if blank.ndim in (2, 3) and min(blank.shape[:2]) >= SMALLEST_IMAGE else MLP


def _make(role: str, factory: Callable[..., Any], *arguments: Any) -> Any:
    if isinstance(factory, keras.layers.Layer):
        raise UserError(
            f"DQNAgent.{role} takes a class, because the target network needs a layer of its own. "
            f"Write @{type(factory).__name__} without parentheses."
        )
    layer = factory(*arguments)
    if not isinstance(layer, keras.layers.Layer):
        raise UserError(f"DQNAgent.{role} must make a Keras 3 layer, and made a {type(layer).__name__}.")
    return layer


def _stack_last(states: tf.Tensor) -> tf.Tensor:
    """[batch, stack, ...] to [batch, ..., stack]. A stack of one has no axis, and colours join the stack's."""
    if states.shape[1] == 1:
        return states[:, 0]
    rank = states.shape.rank
    stacked = tf.transpose(states, [0, *range(2, rank), 1])
    return tf.reshape(stacked, [-1, *stacked.shape[1:3], stacked.shape[3] * stacked.shape[4]]) if rank == 5 else stacked
