"""The way of one array or text from the environment, through replay, to its encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.envs.observations import SMALLEST_SCREEN, Layout, are_measured, blank_observation, is_image
from dopamine_lm.errors import UserError, warn
from dopamine_lm.networks.encoders import MLP, NatureCNN, stack_last
from dopamine_lm.networks.q_network import TextEncoder, is_built_in
from dopamine_lm.networks.scaling import ObservationScale
from dopamine_lm.networks.small_cnn import SmallCNN
from dopamine_lm.replay.stores import Store, array_store
from dopamine_lm.text.cache import EncodedText, TextCache
from dopamine_lm.text.cross import CrossEncoder
from dopamine_lm.text.stores import TextStore
from dopamine_lm.text.transformer import TransformerEncoder


class TextEntry:
    """A text is encoded once, before replay. Of a stack, only the newest text is read."""

    default_encoder = TransformerEncoder

    def fit_to(self, encoder: Any) -> None:
        if isinstance(encoder, CrossEncoder):
            raise UserError("CrossEncoder needs text actions, or DQNAgent.memory = @TextMemory.")
        self.cache = text_cache(encoder)

    def encode(self, text: str) -> EncodedText:
        return self.cache[text]

    def new_store(self) -> Store:
        return TextStore(self.cache)

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        return states[:, -1]


class ArrayEntry:
    """Our own encoders get images with their channels last, and a board scaled from its bounds to [0, 1], and
    floats standardized.

    A user's encoder gets an array as the environment gave it, unless `image_format` says that its channels are first.
    """

    def __init__(self, layout: Layout, image_format: str | None, scales: bool = False) -> None:
        self.scale: ObservationScale | None = None
        self._scales = scales
        self.is_image = is_image(layout)
        self._layout, self._image_format = layout, image_format
        self._blank = np.asarray(blank_observation(layout))
        self._channels_first, self._bounds = False, None
        self._categories: tuple[int, ...] = ()

    @property
    def default_encoder(self) -> Callable[[], Any]:
        shape = self._blank.shape
        sides = shape[1:3] if self._has_channels_first() else shape[:2]
        if len(shape) in (2, 3, *[4] * self._has_channels_first()) and min(sides) >= SMALLEST_SCREEN:
            return NatureCNN
        return SmallCNN if self._layout.get("grid") else MLP

    def fit_to(self, encoder: Any) -> None:
        if isinstance(encoder, TextEncoder):
            raise UserError(
                f"The observations are arrays, which {type(encoder).__name__} cannot read. "
                "Set DQNAgent.encoder to @MLP or @NatureCNN."
            )
        is_convolutional = is_built_in(encoder) and not isinstance(encoder, MLP)
        self._channels_first = self._has_channels_first() and (is_convolutional or self._image_format is not None)
        if is_convolutional and self._blank.ndim == 3 and not (self._image_format or _format_of(self._blank.shape)):
            warn(
                f"An image of the shape {self._blank.shape} could have its channels first or last, and is read with "
                "them last. Set DQNAgent.image_format to 'channels_first' or 'channels_last'."
            )
        self._categories = encoder.categories if isinstance(encoder, SmallCNN) else ()
        channels = np.atleast_3d(self._channels_last(self._blank)).shape[-1]
        if self._categories and len(self._categories) != channels:
            raise UserError(
                f"SmallCNN.categories has {len(self._categories)} numbers, and the image {channels} channels."
            )
        if is_built_in(encoder) and not self._categories and self._layout.get("bounds") != [0, 255]:
            self._bounds = self._layout.get("bounds")
        if (has_units := self._numbers_with_units(encoder)).any():
            self.scale = ObservationScale(has_units, self._scales)

    def encode(self, array: np.ndarray) -> np.ndarray:
        array = self._channels_last(array)
        if self._categories and not ((array >= 0) & (array < self._categories)).all():
            largest = np.atleast_3d(array).max(axis=(0, 1)).tolist()
            raise UserError(f"SmallCNN.categories is {self._categories}, and the image's channels reach {largest}.")
        return array

    def encode_tensors(self, array: tf.Tensor) -> tf.Tensor:
        if not self._channels_first:
            return array
        return tf.reshape(tf.experimental.numpy.moveaxis(array, 0, -1), [*array.shape[1:3], -1])

    def new_store(self) -> Store:
        return array_store(self._channels_last(self._blank))

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        if self._bounds:
            low, high = self._bounds
            states = (tf.cast(states, tf.float32) - low) / max(high - low, 1)
        return stack_last(self.scale(states) if self.scale else states)

    def _numbers_with_units(self, encoder: Any) -> np.ndarray:
        """An MLP's are each on their own, and an image's are its channels. Pixels and symbols have none."""
        is_board = self._layout.get("grid") and self.default_encoder is SmallCNN
        if not is_built_in(encoder) or self._blank.dtype == np.uint8 or is_board or self._categories:
            return np.array(False)
        shape = self._channels_last(self._blank).shape
        if not isinstance(encoder, MLP):
            return np.ones(shape[2:], bool)
        return np.array(False) if len(encoder.bounds) else are_measured(self._layout).reshape(shape)

    def _has_channels_first(self) -> bool:
        if self._blank.ndim == 4:  # a stack of colour images, as Gymnasium makes it
            return self.is_image and self._image_format != "channels_last"
        return self._blank.ndim == 3 and (self._image_format or _format_of(self._blank.shape)) == "channels_first"

    def _channels_last(self, array: np.ndarray) -> np.ndarray:
        if not self._channels_first:
            return array
        return np.ascontiguousarray(np.moveaxis(array, 0, -1)).reshape(*array.shape[1:3], -1)


def entry_for(layout: Layout, image_format: str | None, scales: bool) -> TextEntry | ArrayEntry:
    return TextEntry() if layout["kind"] == "text" else ArrayEntry(layout, image_format, scales)


def text_cache(encoder: Any) -> TextCache:
    if not isinstance(encoder, TextEncoder):
        raise UserError(
            f"The observations are text, which {type(encoder).__name__} cannot read. "
            "Set DQNAgent.encoder to @TransformerEncoder."
        )
    return TextCache(encoder.prepare, getattr(encoder, "prepare_all", None) if is_built_in(encoder) else None)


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
