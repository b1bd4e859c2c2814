"""Reads a Dict or Tuple observation with an encoder for each entry. B is the batch size, and F the features."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable, record
from dopamine_lm.config.values import PositiveCount
from dopamine_lm.errors import UserError, did_you_mean
from dopamine_lm.networks.q_network import Layer, encoded, make_layer, reads_text
from dopamine_lm.networks.units import layer_at, relu


@configurable("defaults")
class DictEncoder(keras.layers.Layer):
    """Concatenates the entries' features, and passes them through dense ReLU layers.

    Args:
        encoders: by an entry's name, the encoder that replaces its default, or None to hide the entry.
        film: the texts' features are not concatenated, but condition each encoder that takes a `condition`.
    """

    def __init__(
        self,
        defaults: Mapping[str, Callable[[], Layer]],
        encoders: Mapping[str | int, Callable[..., Layer] | None] | None = None,
        hidden_sizes: Sequence[PositiveCount] = (256,),
        film: bool = False,
    ) -> None:
        super().__init__()
        replacements = {str(name): encoder for name, encoder in (encoders or {}).items()}
        chosen = {**defaults, **replacements}
        unknown = list(chosen.keys() - defaults.keys())
        if unknown:
            name = unknown[0]
            known = did_you_mean(name, defaults) or f" They are: {', '.join(defaults)}."
            raise UserError(f"DictEncoder.encoders names {name!r}, which is no entry of the observations.{known}")
        if not any(chosen.values()):
            raise UserError("DictEncoder.encoders hides every entry of the observations.")
        record("DictEncoder", "encoders", chosen)
        self.entries = {name: make_layer("DictEncoder.encoders", each) for name, each in chosen.items() if each}
        self.hidden = [keras.layers.Dense(size) for size in hidden_sizes]
        self.texts = tuple(name for name, layer in self.entries.items() if reads_text(layer))
        self.conditioned = tuple(
            name
            for name, layer in self.entries.items()
            if film and "condition" in inspect.signature(layer.call).parameters
        )
        if film and not (self.texts and self.conditioned):
            raise UserError(
                "DictEncoder.film needs a text entry, and an encoder such as @SmallCNN for it to condition."
            )

    @property
    def entry_encoders(self) -> list[keras.layers.Layer]:
        """The encoders of the entries that are not hidden."""
        return list(self.entries.values())

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        """The variables that the entries' encoders have chosen from their pretrained models, by entry and name."""
        return {
            f"{entry}/{name}": variable
            for entry, layer in self.entries.items()
            for name, variable in getattr(layer, "backbone_variables", {}).items()
        }

    def call(self, observations: dict[str, tf.Tensor], training: bool = False) -> tf.Tensor:
        """Maps a dict of entries, each [B, ...], to [B, F]."""
        features = {name: encoded(self.entries[name], observations[name], training) for name in self.texts}
        if self.conditioned:
            condition = tf.concat(list(features.values()), axis=1)
            features = {}
        for name, layer in self.entries.items():
            if name not in self.texts:
                extras = {"condition": condition} if name in self.conditioned else {}
                features[name] = encoded(layer, observations[name], training, **extras)
        joined = tf.concat(list(features.values()), axis=1)
        for index, layer in enumerate(self.hidden):
            joined = relu(layer(joined), layer, readers=layer_at(self.hidden, index + 1))
        return joined

    @property
    def output_layer(self) -> keras.layers.Layer | None:
        """The linear layer whose units are the features, if there is one."""
        return self.hidden[-1] if self.hidden else None
