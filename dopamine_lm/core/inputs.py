"""The way of an observation from the environment, through replay, to its encoder."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dopamine_lm.core.memory import Cache
from dopamine_lm.envs.observations import SMALLEST_SCREEN, Layout, are_measured, blank_observation, entries_of, is_image
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.networks.dict_encoder import DictEncoder
from dopamine_lm.networks.encoders import MLP, ArrayEncoder, NatureCNN, flattened, stack_last, with_motion
from dopamine_lm.networks.q_network import Layer, reads_text
from dopamine_lm.networks.scaling import ObservationScale
from dopamine_lm.networks.small_cnn import SmallCNN
from dopamine_lm.replay.stores import DictStore, Observation, States, Store, array_store


class Input(abc.ABC):
    """An observation, or one entry of a Dict observation."""

    needs_encoding = True  # if not, replay stores it as it comes

    @abc.abstractmethod
    def default_encoder(self) -> Callable[..., Layer]:
        """Returns the encoder that reads it where the user names none."""

    def for_encoder(self, encoder: Layer) -> "Input":
        """Returns the input that serves this encoder, fitted to it."""
        self.fit_to(encoder)
        return self

    @abc.abstractmethod
    def fit_to(self, encoder: Layer) -> None:
        """Tells it which encoder reads it, or refuses that one. It comes before all the methods below."""

    @abc.abstractmethod
    def encode(self, observation: Observation) -> Observation:
        """Does what needs doing once, in front of replay."""

    @abc.abstractmethod
    def new_store(self) -> Store:
        """Makes a store for what `encode` returns."""

    @abc.abstractmethod
    def preprocess(self, states: States) -> States:
        """Maps a store's [batch, stack, ...] to the encoder's input, in the graph."""

    def encode_tensors(self, observations: States) -> States:
        """Does what `encode` does, to a batch in an exported graph."""
        raise NotImplementedError

    def caches(self, entry: str | None = None) -> Sequence[Cache]:
        """Returns the caches that `encode` uses, given the name of this entry if it is one."""
        return ()

    def scales(self) -> dict[tuple[str, ...], ObservationScale]:
        """Returns the statistics that `preprocess` applies, by the path of their array within an observation."""
        return {}

    def blank_arrays(self) -> list[np.ndarray]:
        """Returns a blank of each array that it stores."""
        return []


class ArrayInput(Input):
    """An array or an image.

    An `ArrayEncoder` gets images with their channels last, a board scaled from its bounds to [0, 1], and floats
    standardized. Any other encoder gets the array as it came, unless `image_format` says that its channels are first.
    """

    def __init__(self, layout: Layout, image_format: str | None = None, standardizes: bool = False) -> None:
        self.is_image = is_image(layout)
        self._layout = layout
        self._image_format = image_format
        self._standardizes = standardizes
        self._blank = np.asarray(blank_observation(layout))
        self._scale: ObservationScale | None = None
        self._moves_channels = False
        self._bounds: list[int] | None = None
        self._categories: tuple[int, ...] = ()
        self._motion_gain = 0.0

    def default_encoder(self) -> Callable[..., Layer]:
        shape = self._blank.shape
        channels_first = self._has_channels_first()
        sides = shape[1:3] if channels_first else shape[:2]
        has_rows_and_columns = len(shape) in (2, 3) or (len(shape) == 4 and channels_first)
        if has_rows_and_columns and min(sides) >= SMALLEST_SCREEN:
            return NatureCNN
        return SmallCNN if self._layout.get("grid") else MLP

    def for_encoder(self, encoder: Layer) -> Input:
        """A pretrained model that reads images brings an input of its own."""
        is_pretrained = hasattr(encoder, "input_for") and not reads_text(encoder)
        chosen = encoder.input_for(self._layout, self._image_format) if is_pretrained else self
        chosen.fit_to(encoder)
        return chosen

    def fit_to(self, encoder: Layer) -> None:
        if reads_text(encoder):
            raise UserError(
                f"The observations are arrays, which {type(encoder).__name__} cannot read. "
                "Set DQNAgent.encoder to @MLP or @NatureCNN, or name a vision model."
            )
        reads_images = isinstance(encoder, ArrayEncoder) and encoder.reads_images
        self._moves_channels = self._has_channels_first() and (reads_images or self._image_format is not None)
        if reads_images and self._blank.ndim == 3 and not (self._image_format or _format_of(self._blank.shape)):
            warn(
                f"An image of the shape {self._blank.shape} could have its channels first or last, and is read with "
                "them last. Set DQNAgent.image_format to 'channels_first' or 'channels_last'."
            )
        if isinstance(encoder, SmallCNN) and encoder.categories:
            self._fit_to_symbols(encoder.categories)
        elif isinstance(encoder, ArrayEncoder):
            self._fit_to_numbers(encoder)
            self._motion_gain = encoder.motion_gain
        self.needs_encoding = self._moves_channels or bool(self._categories)

    def encode(self, observation: np.ndarray) -> np.ndarray:
        array = self._channels_last(observation)
        if self._categories and not ((array >= 0) & (array < self._categories)).all():
            largest = np.atleast_3d(array).max(axis=(0, 1)).tolist()
            raise UserError(f"SmallCNN.categories is {self._categories}, and the image's channels reach {largest}.")
        return array

    def encode_tensors(self, observations: tf.Tensor) -> tf.Tensor:
        if not self._moves_channels:
            return observations
        moved = tf.transpose(observations, [0, *range(2, observations.shape.rank), 1])
        return tf.reshape(moved, [-1, *self._channels_last(self._blank).shape])

    def new_store(self) -> Store:
        return array_store(self._channels_last(self._blank))

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        if self._bounds:
            low, high = self._bounds
            states = (tf.cast(states, tf.float32) - low) / max(high - low, 1)
        if self._scale:
            states = self._scale(states)
        if self._motion_gain:
            states = with_motion(states, self._motion_gain)
        return stack_last(states)

    def scales(self) -> dict[tuple[str, ...], ObservationScale]:
        return {(): self._scale} if self._scale else {}

    def blank_arrays(self) -> list[np.ndarray]:
        return [self._channels_last(self._blank)]

    def _fit_to_symbols(self, categories: Sequence[int]) -> None:
        self._categories = tuple(categories)
        channels = np.atleast_3d(self._channels_last(self._blank)).shape[-1]
        if len(categories) != channels:
            raise UserError(f"SmallCNN.categories has {len(categories)} numbers, and the image {channels} channels.")

    def _fit_to_numbers(self, encoder: ArrayEncoder) -> None:
        """A vector's numbers each have their own units, and an image's channels do. Pixels and boards have none."""
        if self._layout.get("bounds") != [0, 255]:
            self._bounds = self._layout.get("bounds")
        is_board = self._layout.get("grid") and self.default_encoder() is SmallCNN
        has_own_bounds = isinstance(encoder, MLP) and len(encoder.bounds)
        if self._blank.dtype == np.uint8 or is_board or has_own_bounds:
            return
        shape = self._channels_last(self._blank).shape
        has_units = np.ones(shape[2:], bool) if encoder.reads_images else are_measured(self._layout).reshape(shape)
        if has_units.any():
            self._scale = ObservationScale(has_units, self._standardizes)

    def _has_channels_first(self) -> bool:
        if self._blank.ndim == 4:  # a stack of colour images, as Gymnasium makes it
            return self.is_image and self._image_format != "channels_last"
        return self._blank.ndim == 3 and (self._image_format or _format_of(self._blank.shape)) == "channels_first"

    def _channels_last(self, array: np.ndarray) -> np.ndarray:
        if not self._moves_channels:
            return array
        return np.ascontiguousarray(np.moveaxis(array, 0, -1)).reshape(*array.shape[1:3], -1)


class DictInput(Input):
    """A Dict observation, read entry by entry. Those that the DictEncoder hides are not stored."""

    def __init__(self, entries: Mapping[str, Input]) -> None:
        self.entries = entries

    def default_encoder(self) -> Callable[..., Layer]:
        return self.encoder_with({})

    def encoder_with(
        self, encoders: Mapping[str, Callable[..., Layer]], joiner: Callable[..., Layer] = DictEncoder
    ) -> Callable[..., Layer]:
        """Returns a DictEncoder in which these entries have these encoders, and the others their default."""
        defaults = {name: entry.default_encoder() for name, entry in self.entries.items()}
        return functools.partial(joiner, {**defaults, **encoders})

    def fit_to(self, encoder: Layer) -> None:
        fitted = {}
        for name, layer in encoder.entries.items():
            with located(f"For the entry {name!r}, which DictEncoder.encoders can set"):
                fitted[name] = self.entries[name].for_encoder(layer)
        self.entries = fitted

    def encode(self, observation: Observation) -> Observation:
        return {name: entry.encode(observation[name]) for name, entry in self.entries.items()}

    def encode_tensors(self, observations: States) -> States:
        return {name: entry.encode_tensors(observations[name]) for name, entry in self.entries.items()}

    def new_store(self) -> Store:
        return DictStore({name: entry.new_store() for name, entry in self.entries.items()})

    def preprocess(self, states: States) -> States:
        return {name: entry.preprocess(states[name]) for name, entry in self.entries.items()}

    def caches(self, entry: str | None = None) -> Sequence[Cache]:
        return [cache for name, each in self.entries.items() for cache in each.caches(name)]

    def scales(self) -> dict[tuple[str, ...], ObservationScale]:
        return {(name,): scale for name, entry in self.entries.items() for scale in entry.scales().values()}

    def blank_arrays(self) -> list[np.ndarray]:
        return [blank for entry in self.entries.values() for blank in entry.blank_arrays()]


class JoinedInput(ArrayInput):
    """A Dict of arrays as one float vector, for a user's encoder that reads the whole observation."""

    def __init__(self, size: int) -> None:
        super().__init__({"kind": "array", "shape": [size], "dtype": "float32"})

    def fit_to(self, encoder: Layer) -> None:
        super().fit_to(encoder)
        self.needs_encoding = True

    def encode(self, observation: Observation) -> np.ndarray:
        return np.concatenate([array.ravel() for array in observation.values()], dtype=np.float32)

    def encode_tensors(self, observations: States) -> tf.Tensor:
        return tf.concat([tf.cast(flattened(array), tf.float32) for array in observations.values()], axis=1)


INPUTS: dict[str, Callable[[], Input]] = {}  # by a layout's kind, for those that are no arrays. A plugin adds text.


def input_for(layout: Layout, image_format: str | None, standardizes: bool) -> Input:
    """Returns the input for an observation or an entry of this layout."""
    if layout["kind"] == "entries":
        entries = entries_of(layout)
        return DictInput({name: input_for(entry, image_format, standardizes) for name, entry in entries.items()})
    if layout["kind"] in INPUTS:
        return INPUTS[layout["kind"]]()
    if layout["kind"] == "text":
        raise UserError("The observations hold text, and the package dopamine_lm.text is missing.")
    return ArrayInput(layout, image_format, standardizes)


def _format_of(shape: tuple[int, ...]) -> str | None:
    """The channels are the axis that differs from the other two, or else an outer axis that is far the shortest."""
    first, middle, last = shape
    if first == middle != last:
        return "channels_last"
    if first != middle == last:
        return "channels_first"
    if 2 * last <= min(first, middle):
        return "channels_last"
    return "channels_first" if 2 * first <= min(middle, last) else None
