"""Loads a model of a family that transformers implements in TensorFlow, for text or for images."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import safetensors
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use, refuse_for_new_runs, require_honoured
from dopamine_lm.lm.model_files import GENERATION_CONFIG, ModelFiles, require_room
from dopamine_lm.lm.quiet import quiet_transformers
from dopamine_lm.lm.weight_files import WeightFiles
from dopamine_lm.utils.scope import building

_UNUSED = "pooler"  # a layer of the BERT families, which many checkpoints lack


class TransformersModel:
    """A model of transformers' own, with its sizes. Its weights load on first use."""

    def __init__(self, files: ModelFiles, dtype_policy: str) -> None:
        import transformers  # it takes seconds, which a run without a pretrained model should not pay

        family = files.family
        self.files = files
        self.name = files.name
        self._dtype_policy = dtype_policy
        with quiet_transformers():
            self._model_class = getattr(transformers, family.model_classes[files.use])
            self.config = _config_for(self._model_class, files)
        self.has_encoder = files.use is Use.GENERATE and "num_decoder_layers" in self.config.to_dict()
        # When an encoder-decoder generates, the layers are the decoder's. A convolutional model lists its stages.
        layers = getattr(self.config, "num_decoder_layers" if self.has_encoder else family.layers_key)
        width = getattr(self.config, family.width_key)
        self.num_layers: int = len(layers) if isinstance(layers, list) else layers
        self.width: int = width[-1] if isinstance(width, list) else width
        shapes = WeightFiles(files).shapes
        used = [shape for name, shape in shapes.items() if self.has_encoder or not name.startswith("decoder.")]
        self.num_weights = sum(map(math.prod, used))
        require_room(files.name, self.num_weights, bytes_per_weight=4)

    def top_variables(self, layers: int | None) -> dict[str, tf.Variable]:
        """Returns the variables of the last `layers` blocks, or with None all the model's variables."""
        family = self.files.family
        chosen = {}
        for variable in self.model.weights:
            name = variable.name.split("/", 1)[1].removesuffix(":0")  # the model's own name has a counter
            if _UNUSED in name or (self.has_encoder and layers is not None and not name.startswith("decoder/")):
                continue
            block = re.search(rf"{re.escape(family.block_prefix)}(\d+)/", name)
            after_last_block = family.final_norm is not None and f"/{family.final_norm}/" in f"/{name}" and not block
            if layers is None or after_last_block or (block and int(block[1]) >= self.num_layers - layers):
                chosen[name] = variable
        return chosen

    @functools.cached_property
    def model(self) -> Any:
        name = self.files.name
        with building(), _computing_in(self._dtype_policy), quiet_transformers():
            try:
                model, report = self._model_class.from_pretrained(
                    self.files.folder,
                    config=self.config,
                    use_safetensors=True,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that it reports them, for us to refuse
                    tf_to_pt_weight_rename=self._aliases if self.files.family.renamed else None,
                )
            except (OSError, ValueError, safetensors.SafetensorError, tf.errors.InvalidArgumentError) as error:
                raise UserError(f"The weights of {name} cannot be loaded: {error}") from None
        # transformers would only warn, and use random ones.
        if report["mismatched_keys"]:
            key, found, wanted = next(iter(report["mismatched_keys"]))
            is_kernel = any(each.shape == wanted and each.name.endswith("kernel:0") for each in model.weights)
            wanted = tuple(wanted)
            if is_kernel and "/" not in key and "embed" not in key:
                wanted = wanted[::-1]  # PyTorch stores a dense layer's kernel transposed
            raise UserError(
                f"The weights of {name} cannot be loaded: the tensor {key} has the shape {tuple(found)}, "
                f"and its config.json needs {wanted}."
            )
        uses_all = self.files.use is Use.CLASSIFY
        lacking = sorted(key for key in report["missing_keys"] if uses_all or _UNUSED not in key)
        if lacking:
            raise UserError(
                f"The checkpoint of {name} lacks {len(lacking)} tensors that we use: {', '.join(lacking[:3])}"
            )
        return model

    def _aliases(self, name: str) -> tuple[str, ...]:
        return name, *(name.replace(ours, theirs) for ours, theirs in self.files.family.renamed.items())


def _config_for(model_class: Any, files: ModelFiles) -> Any:
    """Reads config.json so that our version of transformers computes what the current version would."""
    entries = dict(files.config.get("vision_config", files.config))  # CLIP has two sides
    is_t5 = files.config["model_type"] == "t5"
    if files.use is Use.GENERATE and is_t5:
        entries["is_decoder"] = False  # PyTorch overrides it for the encoder, and TensorFlow does not
        entries.setdefault("scale_decoder_outputs", entries.get("tie_word_embeddings") is not False)
        entries["tie_word_embeddings"] = not files.has_own_output_layer()
        in_generation_config = files.settings(GENERATION_CONFIG).get("decoder_start_token_id")
        starts = (entries.get("decoder_start_token_id"), in_generation_config, entries.get("pad_token_id"), 0)
        entries["decoder_start_token_id"] = next(token for token in starts if token is not None)
    elif files.use is Use.GENERATE and files.has_own_output_layer():
        refuse_for_new_runs(
            files.revision,
            f"{files.name} has an lm_head of its own (tie_word_embeddings), which we cannot read for GPT-2.",
        )
    try:
        config = model_class.config_class.from_dict(entries)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"The config.json of {files.name} is not valid: {error}") from None
    require_honoured(files.name, files.revision, config)
    return config


@contextlib.contextmanager
def _computing_in(dtype_policy: str) -> Iterator[None]:
    from tf_keras import mixed_precision

    outer = mixed_precision.global_policy()
    mixed_precision.set_global_policy(dtype_policy)
    try:
        yield
    finally:
        mixed_precision.set_global_policy(outer)


def forward(layer: Any, **inputs: Any) -> Any:
    """Calls a layer of transformers. tf_keras would first spend seconds rewriting its source with AutoGraph."""
    return tf.autograph.experimental.do_not_convert(layer.__call__)(**inputs, return_dict=True)
