"""Reads a decoder's config.json into the sizes, arithmetic and tensor names that `CausalModel` needs."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.quiet import quiet_transformers

_TANH_GELU = functools.partial(tf.nn.gelu, approximate=True)
ACTIVATIONS = {
    "silu": tf.nn.silu,
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}
LINEAR_LAYERS = ("q", "k", "v", "qkv", "o", "gate", "up", "down")

# Our name for each layer, and the one in the family's files. 'blocks' precedes a block's number.
_LLAMA = {
    "embeddings": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    "mlp_norm": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "final_norm": "norm",
}
_QWEN3 = {**_LLAMA, "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_GEMMA3 = {
    **_QWEN3,
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_BLOOM = {
    "embeddings": "word_embeddings",
    "embedding_norm": "word_embeddings_layernorm",
    "blocks": "h",
    "attention_norm": "input_layernorm",
    "qkv": "self_attention.query_key_value",
    "o": "self_attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "final_norm": "ln_f",
}
_GPT2 = {
    "embeddings": "wte",
    "positions": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "o": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "final_norm": "ln_f",
}
DECODERS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "gemma3_text": _GEMMA3,
    "bloom": _BLOOM,
    "gpt2": _GPT2,
}
_OUTSIDE_BLOCKS = ("embeddings", "positions", "embedding_norm", "final_norm")

# Entries of config.json that change PyTorch's arithmetic, with the only value that we compute.
_ASSUMED = {
    "quantization_config": None,
    "pruned_heads": None,
    "per_layer_config": None,
    "partial_rotary_factor": 1,
    "use_bidirectional_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Attention(NamedTuple):
    """What may differ between the blocks of one model."""

    window: int | None = None  # how many of the newest tokens a token sees, itself included
    frequencies: tuple[float, ...] = ()  # of the rotary positions


class Stored(NamedTuple):
    """A tensor in the model's files."""

    name: str  # without the leading 'model.' or 'transformer.'
    shape: tuple[int, ...]
    is_transposed: bool = False  # whether we use its transpose, as of GPT-2's kernels, which are [inputs, outputs]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that tells one decoder from another."""

    config: Any  # transformers' own, with its defaults filled in
    tensors: Mapping[str, Stored]  # by our name, such as '3/q', '3/q.bias' or 'final_norm'
    attention: tuple[Attention, ...]  # for each block
    heads: int
    head_width: int
    attention_scale: float
    activation: str
    epsilon: float
    interleaves: bool = False  # whether a fused qkv holds each head's three parts together
    alibi_slopes: tuple[float, ...] = ()
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    logit_cap: float | None = None

    @property
    def num_weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())


def read_architecture(name: str, entries: Mapping[str, Any]) -> Architecture:
    import transformers  # it takes seconds, which a run without text should not pay

    assumed: dict[str, Any] = dict(_ASSUMED)
    if entries["model_type"] == "mistral":
        assumed["layer_types"] = None
    if entries.get("pretraining_tp", 1) != 1:
        assumed["slow_but_exact"] = False
    for key, value in assumed.items():
        found = entries.get(key, value)
        if found != value and (found or value):
            raise UserError(f"{name} has {key} = {found!r} in its config.json, and we can compute only {value!r}.")
    try:
        with quiet_transformers():
            config_class = transformers.CONFIG_MAPPING[entries["model_type"]]
            return _architecture(name, config_class(**entries))
    except UserError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise UserError(f"The config.json of {name} is not valid: {error!r}") from None


def _architecture(name: str, config: Any) -> Architecture:
    family = config.model_type
    heads = config.num_attention_heads
    blocks = config.num_hidden_layers
    if not 0 < blocks <= 4096:
        raise ValueError(f"{blocks} blocks")
    own: dict[str, Any]
    if family in ("bloom", "gpt2"):
        head_width = config.hidden_size // heads
        own = {"attention": (Attention(),) * blocks, "epsilon": config.layer_norm_epsilon}
    else:
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        attention = tuple(_attention(name, config, block, head_width) for block in range(blocks))
        own = {"attention": attention, "epsilon": config.rms_norm_eps}
    own["attention_scale"] = head_width**-0.5
    if family == "bloom":
        own["activation"] = "gelu_new"
        own["interleaves"] = True
        own["alibi_slopes"] = _alibi_slopes(heads)
    elif family == "gemma3_text":
        own["activation"] = config.hidden_activation
        own["attention_scale"] = config.query_pre_attn_scalar**-0.5
        own["embedding_scale"] = config.hidden_size**0.5
        own["norm_offset"] = 1.0
        own["logit_cap"] = config.final_logit_softcapping
    else:
        own["activation"] = config.activation_function if family == "gpt2" else config.hidden_act
    if own["activation"] not in ACTIVATIONS:
        raise UserError(f"{name} has the activation {own['activation']!r}, and we have only {', '.join(ACTIVATIONS)}.")
    tensors = _tensors(config, head_width)
    for each in tensors.values():
        if not all(type(size) is int and size > 0 for size in each.shape):
            raise UserError(f"The config.json of {name} is not valid: it gives {each.name} no shape of whole numbers.")
    return Architecture(config, tensors, heads=heads, head_width=head_width, **own)


def _attention(name: str, config: Any, block: int, head_width: int) -> Attention:
    if config.model_type in ("llama", "mistral"):
        kind = "sliding_attention" if config.model_type == "mistral" else "full_attention"
    else:
        kind = config.layer_types[block]
    # transformers 4 wrote rope_theta and rope_scaling. 5 writes rope_parameters, for Gemma by the kind of block.
    is_local = config.model_type == "gemma3_text" and kind == "sliding_attention"
    rope = {"rope_theta": config.rope_local_base_freq if is_local else config.rope_theta}
    newer = getattr(config, "rope_parameters", None) or {}
    parameters = newer.get(kind, newer)
    scaling = None if is_local else getattr(config, "rope_scaling", None)
    rope |= parameters | (scaling or {})
    window = config.sliding_window if kind == "sliding_attention" else None
    return Attention(window, _rope(name, rope, head_width))


def _rope(name: str, rope: Mapping[str, Any], head_width: int) -> tuple[float, ...]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(f"{name} has the rotary positions {rope}, and we compute whole default, linear or llama3 ones.")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "linear":
        frequencies /= rope["factor"]
    if kind == "llama3":  # slow rotations are slowed by the factor, fast ones are kept, and those between are blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """Press et al. 2022. Heads beyond a power of two take every other slope of the next power."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return tuple(2 ** (-4 * step / power) for step in steps)


def _tensors(config: Any, head_width: int) -> dict[str, Stored]:
    names = DECODERS[config.model_type]
    shapes = _shapes(config, head_width)
    biased = _biased_layers(config)
    tensors = {}
    if not config.tie_word_embeddings:
        tensors["output"] = Stored("lm_head.weight", shapes["embeddings"])
    in_blocks = [(f"{block}/", f"{names['blocks']}.{block}.") for block in range(config.num_hidden_layers)]
    for layer in sorted(names.keys() - {"blocks"}):
        shape = shapes.get(layer, (config.hidden_size,))
        is_linear = layer in LINEAR_LAYERS
        is_transposed = is_linear and config.model_type == "gpt2"
        stored_shape = shape[::-1] if is_linear and not is_transposed else shape
        prefixes = [("", "")] if layer in _OUTSIDE_BLOCKS else in_blocks
        for ours, theirs in prefixes:
            tensors[ours + layer] = Stored(f"{theirs}{names[layer]}.weight", stored_shape, is_transposed)
            if layer in biased:
                tensors[f"{ours}{layer}.bias"] = Stored(f"{theirs}{names[layer]}.bias", shape[-1:])
    return tensors


def _shapes(config: Any, head_width: int) -> dict[str, tuple[int, ...]]:
    """Returns the layers' shapes as we use them. A norm over the model's whole width is left out."""
    width = config.hidden_size
    if config.model_type in ("bloom", "gpt2"):
        queries = width
        keys = width
        hidden = getattr(config, "n_inner", None) or 4 * width
    else:
        queries = config.num_attention_heads * head_width
        keys = config.num_key_value_heads * head_width
        hidden = config.intermediate_size
    return {
        "embeddings": (config.vocab_size, width),
        "positions": (getattr(config, "n_positions", 0), width),
        "q": (width, queries),
        "k": (width, keys),
        "v": (width, keys),
        "qkv": (width, 3 * width),
        "o": (queries, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
        "q_norm": (head_width,),
        "k_norm": (head_width,),
    }


def _biased_layers(config: Any) -> set[str]:
    family = config.model_type
    if family in ("bloom", "gpt2"):
        return set(DECODERS[family]) - {"embeddings", "positions"}
    if family == "qwen2":
        return {"q", "k", "v"}
    biased = set()
    if family != "mistral" and config.attention_bias:
        biased |= {"q", "k", "v", "o"}
    if family == "llama" and config.mlp_bias:
        biased |= {"gate", "up", "down"}
    return biased
