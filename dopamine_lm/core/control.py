"""Tasks with numbered actions, whose state is a stack of observations: arrays, images, texts, or a dict of those."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.config import parts
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.inputs import ArrayEntry, TextEntry, entry_for
from dopamine_lm.core.memory import FrameStack
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.observations import entries_of, shape_of
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, located
from dopamine_lm.networks.dict_encoder import DictEncoder
from dopamine_lm.networks.encoders import MLP, NatureCNN
from dopamine_lm.networks.impala import ImpalaCNN
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.small_cnn import SmallCNN
from dopamine_lm.replay.stores import DictStore, Store

Entries = Mapping[str, TextEntry | ArrayEntry]


def control_task(spec: EnvSpec, settings: TaskSettings, seed: int, core: Callable[[], Any] | None = None) -> Task:
    reader, encoder = _reader_and_encoder(spec, settings)
    if settings.encoder is None:
        parts.record("DQNAgent", "encoder", encoder)
    new_network = functools.partial(QNetwork, encoder, settings.head, spec.num_actions, reader.preprocess, core=core)
    network = new_network(seed)
    reader.fit_to(network.encoder)

    leaves = getattr(reader, "entries", {None: reader})
    texts = {name: leaf.cache for name, leaf in leaves.items() if isinstance(leaf, TextEntry)}
    for name, leaf in leaves.items():
        if isinstance(leaf, ArrayEntry) and leaf.scale:
            path = ("observation",) if core else ()  # a recurrent state holds more
            network.scaling.observations[path if name is None else (*path, name)] = leaf.scale
    blanks = [leaf.new_store().blank for leaf in leaves.values() if isinstance(leaf, ArrayEntry)]
    if not any(blank.ndim == 3 for blank in blanks):
        report_ignored("DQNAgent", ["image_format"], "the observations hold no image with channels")
    blank_stack, all_allowed = (reader.new_store().blank,) * settings.stack_size, np.ones(spec.num_actions, bool)
    has_pixels = any(blank.dtype == np.uint8 for blank in blanks)
    return Task(
        spec,
        spec.num_actions,
        settings.stack_size,
        network,
        new_network,
        reader.new_store,
        functools.partial(FrameStack, blank_stack, all_allowed, reader.encode),
        supports=frozenset(["longest_random_repeat", *["augmentation"] * has_pixels]),
        caches=list(texts.values()),
        texts_of=[functools.partial(_text_at, name) for name in texts],
        encode_tensors=None if texts else reader.encode_tensors,
    )


def _text_at(entry: str | None, step: Any) -> list[str]:
    return [step.observation if entry is None else step.observation[entry]]


class _EachEntry:
    """Reads a dict observation entry by entry. Those that the DictEncoder hides are not stored."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries

    def fit_to(self, encoder: DictEncoder) -> None:
        self.entries = {name: self.entries[name] for name in encoder.entries}
        for name, entry in self.entries.items():
            with located(f"For the entry {name!r}, which DictEncoder.encoders can set"):
                entry.fit_to(encoder.entries[name])

    def encode(self, observation: dict[str, Any]) -> dict[str, Any]:
        return {name: entry.encode(observation[name]) for name, entry in self.entries.items()}

    def encode_tensors(self, observation: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        entries: Mapping[str, Any] = self.entries
        return {name: entry.encode_tensors(observation[name]) for name, entry in entries.items()}

    def new_store(self) -> Store:
        return DictStore({name: entry.new_store() for name, entry in self.entries.items()})

    def preprocess(self, states: dict[str, Any]) -> dict[str, Any]:
        return {name: entry.preprocess(states[name]) for name, entry in self.entries.items()}


class _OneVector:
    """Joins a dict of arrays into one float vector, for a user's encoder that reads the whole observation."""

    def __init__(self, size: int) -> None:
        vector = ArrayEntry({"kind": "array", "shape": [size], "dtype": "float32"}, None)
        self.fit_to, self.new_store, self.preprocess = vector.fit_to, vector.new_store, vector.preprocess

    def encode(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([array.ravel() for array in observation.values()], dtype=np.float32)

    def encode_tensors(self, observation: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.cast(tf.reshape(array, [-1]), tf.float32) for array in observation.values()], axis=0)


def _reader_and_encoder(spec: EnvSpec, settings: TaskSettings) -> tuple[Any, Callable[[], Any]]:
    encoder, kind = settings.encoder, getattr(settings.encoder, "func", settings.encoder)
    reading = (settings.image_format, settings.scale_observations)
    if spec.layout["kind"] != "entries":
        if _is_one_of(kind, DictEncoder):
            raise UserError("DictEncoder needs a Dict or Tuple with an image or a text. Set DQNAgent.encoder = None.")
        entry = entry_for(spec.layout, *reading)
        return entry, encoder or entry.default_encoder

    entries = {name: entry_for(each, *reading) for name, each in entries_of(spec.layout).items()}
    defaults: dict[str, Any] = {name: entry.default_encoder for name, entry in entries.items()}
    if encoder is None or _is_one_of(kind, DictEncoder):
        return _EachEntry(entries), functools.partial(encoder or DictEncoder, defaults)
    if names := _entries_for(kind, entries):
        return _EachEntry(entries), functools.partial(DictEncoder, defaults | dict.fromkeys(names, encoder))
    if names is None and not any(isinstance(entry, TextEntry) for entry in entries.values()):
        return _OneVector(shape_of(spec.layout)[0]), encoder
    raise UserError(
        f"DQNAgent.encoder cannot read observations with the entries {', '.join(entries)}. Set it to None, and give "
        f"an entry its own encoder with DictEncoder.encoders = {{{next(iter(entries))!r}: @Name}}."
    )


def _entries_for(kind: Any, entries: Entries) -> list[str] | None:
    """Returns the entries that an encoder of this class reads, or None for a user's encoder of arrays."""
    arrays = {name: entry for name, entry in entries.items() if isinstance(entry, ArrayEntry)}
    images = [name for name, entry in arrays.items() if entry.is_image]
    if hasattr(kind, "prepare"):
        return [name for name in entries if name not in arrays]
    if _is_one_of(kind, MLP):
        return [name for name in arrays if name not in images] or images
    return images if _is_one_of(kind, NatureCNN, ImpalaCNN, SmallCNN) else None


def _is_one_of(kind: Any, *classes: type) -> bool:
    return inspect.isclass(kind) and issubclass(kind, classes)
