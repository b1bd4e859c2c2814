"""Pools a text's hidden states as the model's sentence-transformers modules say, or by their mean.

B is the batch size, L the length in tokens, and W the width. Padding is on the right.
"""

import functools
from collections.abc import Callable
from typing import Any

import safetensors.numpy
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.model_files import MODULES, ModelFiles
from dopamine_lm.networks.pooling import masked_mean, segment_max
from dopamine_lm.utils.padding import PADDING

Step = Callable[[tf.Tensor], tf.Tensor]


def _first(states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return states[:, 0]


def _largest(states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    count = tf.shape(states)[0]
    return segment_max(states, tf.where(mask, tf.range(count)[:, None], PADDING), count, floor=-1e9)


def _sum_over_root(states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return masked_mean(states, mask) * tf.sqrt(tf.math.count_nonzero(mask, 1, keepdims=True, dtype=tf.float32))


def _later_weigh_more(states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    counted = tf.cast(mask, tf.float32)[..., None]
    weights = counted * tf.cumsum(counted, axis=1)
    return tf.reduce_sum(states * weights, axis=1) / tf.reduce_sum(weights, axis=1)


def _last(states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.gather(states, tf.math.count_nonzero(mask, 1) - 1, batch_dims=1)


# By the name in a Pooling module's config.json.
_MODES = {
    "cls": _first,
    "max": _largest,
    "mean": masked_mean,
    "mean_sqrt_len_tokens": _sum_over_root,
    "weightedmean": _later_weigh_more,
    "lasttoken": _last,
}
# Most models on the Hub have a flag for each mode instead, and join the chosen ones in this order.
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = {"Identity": tf.identity, "Tanh": tf.tanh, "ReLU": tf.nn.relu}
_ADVICE = "For the plain mean of the hidden states, set TransformerEncoder.pooling = 'mean'."


class Pooling:
    """Maps hidden states [B, L, W] and a mask [B, L] to [B, features]. Its dense layers never train."""

    def __init__(self, files: ModelFiles, is_own: bool) -> None:
        self._files = files
        self._modes = [masked_mean]
        self._steps: list[Step] = []
        modules = files.listed(MODULES) if is_own else []
        if is_own and not modules:
            raise UserError(f"{files.name} has no {MODULES}, and so no pooling of its own. {_ADVICE}")
        for module in modules:
            kind = str(module.get("type")).rpartition(".")[2]
            folder = str(module.get("path"))
            if kind == "Pooling":
                self._modes = self._read_modes(folder)
            elif kind == "Dense":
                self._steps.append(self._read_dense(folder))
            elif kind == "Normalize":
                self._steps.append(functools.partial(tf.math.l2_normalize, axis=1))
            elif kind != "Transformer":
                raise UserError(f"{files.name} pools with the module {kind}, which we lack. {_ADVICE}")

    def __call__(self, states: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        features = tf.concat([mode(states, mask) for mode in self._modes], axis=1)
        for step in self._steps:
            features = step(features)
        return features

    def _read_modes(self, folder: str) -> list[Any]:
        entries = self._files.settings(f"{folder}/config.json")
        flagged = [name for name, flag in zip(_MODES, _FLAGS, strict=True) if entries.get(f"pooling_mode_{flag}")]
        named = entries.get("pooling_mode", flagged)
        names = list(map(str, named if isinstance(named, list) else [named]))
        if not names or not _MODES.keys() >= set(names):
            raise UserError(f"{self._files.name} names no pooling that we know in {folder}/config.json. {_ADVICE}")
        return [_MODES[name] for name in names]

    def _read_dense(self, folder: str) -> Step:
        named = self._files.settings(f"{folder}/config.json").get("activation_function", "")
        activation = _ACTIVATIONS.get(named.rpartition(".")[2])
        path = self._files.folder / folder / "model.safetensors"
        if activation is None or not path.exists():
            raise UserError(
                f"{self._files.name} has a dense layer in {folder}, which needs a model.safetensors and one of the "
                f"activations {', '.join(_ACTIVATIONS)}. {_ADVICE}"
            )
        weights = safetensors.numpy.load_file(path)
        kernel = weights["linear.weight"].T.astype("float32")
        bias = weights.get("linear.bias", 0.0)
        return lambda features: activation(features @ kernel + bias)
