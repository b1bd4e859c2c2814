"""Prepares images as a model's preprocessor_config.json says, in the graph.

B is the batch size, and H, W and C are an image's height, width and channels.
"""

import functools
import re
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from dopamine_lm.errors import UserError
from dopamine_lm.lm.model_files import PREPROCESSOR_CONFIG, ModelFiles
from dopamine_lm.lm.quiet import quiet_transformers

_WARPED_FROM = 384  # ConvNeXt's processor crops only below this size


class Preprocessor:
    """Resizes, crops and normalizes. transformers' own processor reads the file, and fills in what it leaves out."""

    def __init__(self, files: ModelFiles) -> None:
        import transformers

        entries = files.settings(PREPROCESSOR_CONFIG)
        if not entries:
            raise UserError(
                f"{files.name} has no {PREPROCESSOR_CONFIG}, so we cannot know what images it expects. "
                "Save its image processor into the folder with save_pretrained."
            )
        named = (
            entries.get("image_processor_type") or entries.get("feature_extractor_type") or files.family.image_processor
        )
        kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
        if kind not in ("ViT", "ConvNext", "CLIP", "Bit", "DeiT"):
            raise UserError(f"{files.name} has the image processor {named!r}, whose steps we do not know.")
        with quiet_transformers():
            self._settings: Any = getattr(transformers, f"{kind}ImageProcessor").from_dict(entries)

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        """Maps pixels from 0 to 255, [B, H, W, C] with 1 or 3 channels, to a model's `pixel_values`, [B, 3, H', W']."""
        settings = self._settings
        height, width = images.shape[1:3]
        resized = self._resized(height, width)
        cropped = self._cropped(resized)
        rows = _resampling(height, resized[0], cropped[0], settings.resample)
        columns = _resampling(width, resized[1], cropped[1], settings.resample)
        # Pillow resizes one axis at a time, and rounds to bytes after each.
        pixels = _as_bytes(tf.einsum("bhwc,xw->bchx", tf.cast(images, tf.float32), columns))
        pixels = _as_bytes(tf.einsum("bchx,yh->bcyx", pixels, rows))
        pixels = tf.repeat(pixels, 3 // images.shape[3], axis=1)
        if settings.do_rescale:
            pixels *= settings.rescale_factor
        if settings.do_normalize:
            pixels -= np.reshape(settings.image_mean, [-1, 1, 1])
            pixels /= np.reshape(settings.image_std, [-1, 1, 1])
        return pixels

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        size = self._settings.size
        if not self._settings.do_resize:
            return height, width
        if "shortest_edge" not in size:
            return size["height"], size["width"]
        edge = size["shortest_edge"]
        if hasattr(self._settings, "crop_pct"):
            if edge >= _WARPED_FROM:
                return edge, edge
            edge = int(edge / self._settings.crop_pct)
        shortest = min(height, width)
        return int(edge * height / shortest), int(edge * width / shortest)

    def _cropped(self, resized: tuple[int, int]) -> tuple[int, int]:
        settings = self._settings
        if hasattr(settings, "crop_pct") and settings.do_resize:
            return settings.size["shortest_edge"], settings.size["shortest_edge"]
        if getattr(settings, "do_center_crop", False):
            return settings.crop_size["height"], settings.crop_size["width"]
        return resized


@functools.cache
def _resampling(size: int, resized: int, cropped: int, method: int) -> np.ndarray:
    """Returns [cropped, size]: what each pixel of a line adds to each of the result. Resizing is linear."""
    identity = Image.fromarray(np.eye(size, dtype=np.float32))
    resizing = np.asarray(identity.resize((size, resized), method))
    offset = (resized - cropped) // 2
    cropping = np.eye(cropped, resized, offset, np.float32)
    return cropping @ resizing


def _as_bytes(pixels: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.floor(pixels + 0.5), 0, 255)
