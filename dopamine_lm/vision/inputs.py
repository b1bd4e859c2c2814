"""The way of an image to a pretrained model, which reads each frame of a stack apart."""

import numpy as np
import tensorflow as tf

from dopamine_lm.core.inputs import ArrayInput
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import Layer
from dopamine_lm.replay.stores import ArrayStore, Store
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.vision.backbone import ImageBackbone


class FrameInput(ArrayInput):
    """For a model that learns. Replay keeps the pixels, and the encoder gets [batch, stack, *frame]."""

    def fit_to(self, encoder: Layer) -> None:
        self._moves_channels = self._has_channels_first()
        frame = np.atleast_3d(self._channels_last(self._blank))
        has_pixels = self._blank.dtype == np.uint8 and self._layout.get("bounds", [0, 255]) == [0, 255]
        if not has_pixels or self._blank.ndim not in (2, 3) or frame.shape[-1] not in (1, 3):
            raise UserError(
                f"{encoder.description} reads grey or RGB images, of uint8 from 0 to 255. The observations are "
                f"{self._blank.dtype} of the shape {self._blank.shape}. To stack frames, use DQNAgent.stack_size."
            )
        self._frame_shape = frame.shape

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        return tf.reshape(states, [-1, states.shape[1], *self._frame_shape])


class FrozenFrameInput(FrameInput):
    """For a frozen model, which runs once for each frame. Replay keeps its features, and the encoder gets those."""

    def fit_to(self, encoder: Layer) -> None:
        super().fit_to(encoder)
        self._backbone: ImageBackbone = encoder.backbone
        # A frame is encoded alone, so its features do not depend on the other lanes.
        self._features = Compiled(lambda frame: [self.encode_tensors(frame[None])[0]], jit_compile=False)

    def encode(self, observation: np.ndarray) -> np.ndarray:
        (features,) = self._features(observation)
        if not np.isfinite(features).all():
            raise UserError(
                f"{self._backbone.name} gave NaN or infinity for an image. "
                "Set TransformerEncoder.dtype_policy to 'mixed_bfloat16' or 'float32'."
            )
        return features

    def encode_tensors(self, observations: tf.Tensor) -> tf.Tensor:
        frames = super().encode_tensors(observations)
        return self._backbone.features(tf.reshape(frames, [-1, *self._frame_shape]))

    def new_store(self) -> Store:
        return ArrayStore(np.zeros(self._backbone.width, np.float32))

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        return states

    def blank_arrays(self) -> list[np.ndarray]:
        return [self.new_store().blank]
