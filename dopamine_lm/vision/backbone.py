"""A pretrained model that reads images: pixels in, its own pooled features out."""

import tensorflow as tf

from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.transformers_model import TransformersModel, forward
from dopamine_lm.vision.preprocessing import Preprocessor


class ImageBackbone(TransformersModel):
    """A vision model of transformers' own, with its preprocessing. Its weights load on first use."""

    def __init__(self, files: ModelFiles, dtype_policy: str) -> None:
        super().__init__(files, dtype_policy)
        self._preprocess = Preprocessor(files)

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """Maps pixels from 0 to 255, [batch, height, width, 1 or 3], to float32 [batch, width]."""
        # Dropout stays off, and batch norm keeps the statistics of pretraining.
        outputs = forward(self.model, pixel_values=self._preprocess(images), training=False)
        pooled = outputs.last_hidden_state[:, 0] if self.files.family.has_class_token else outputs.pooler_output
        return tf.cast(tf.reshape(pooled, [-1, self.width]), tf.float32)
