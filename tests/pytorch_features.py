"""Saves vision models and sentence-transformers models with PyTorch, and the features that each gives there.

python tests/pytorch_features.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytorch_reference
import tiny_models
from PIL import Image

TEXTS = ["open the red door", "go north the blue door go south", "go"]
# A family, the entries of its config, and those of its image processor.
TINY_VISION = [
    *((family, {}, {}) for family in tiny_models.VISION_SIZES),
    ("clip", {}, {}),
    ("vit", {"qkv_bias": False}, {}),
    ("vit", {"layer_norm_eps": 0.5}, {"image_mean": [0.1, 0.2, 0.3], "resample": 1}),
    ("vit", {"hidden_act": "relu"}, {"do_normalize": False, "rescale_factor": 0.01}),
    ("resnet", {"layer_type": "basic", "downsample_in_first_stage": True, "depths": [2, 1]}, {"crop_pct": 0.5}),
    ("resnet", {"hidden_act": "silu"}, {"do_resize": False}),
    ("resnet", {"downsample_in_bottleneck": True}, {}),
    ("convnext", {"layer_scale_init_value": 0.0, "layer_norm_eps": 0.5}, {"size": {"shortest_edge": 384}}),
    ("clip_vision_model", {"hidden_act": "gelu", "layer_norm_eps": 0.5}, {"size": {"shortest_edge": 41}}),
]
VISION = [*TINY_VISION, ("microsoft/resnet-50", {}, {}), ("google/vit-base-patch16-224", {}, {})]
# A Hub name, or the pooling of a tiny model and whether a dense layer and a norm follow it.
POOLED = [
    *((mode, False) for mode in ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")),
    (("mean", "cls"), True),
    ("sentence-transformers/all-mpnet-base-v2", False),
]


def images():
    """A wide colour screen to shrink, and a tall grey one to enlarge."""
    rng = np.random.RandomState(0)
    blocks = rng.randint(0, 256, (30, 40, 3), np.uint8)
    return [blocks.repeat(9, axis=0).repeat(9, axis=1), rng.randint(0, 256, (25, 18), np.uint8)]


def save_tiny_vision(family, change, processing, folder):
    import torch
    import transformers

    if family == "clip":
        sides = {"vision_config": tiny_models.PATCHES, "text_config": tiny_models.BERT_SIZES}
        model = transformers.CLIPModel(transformers.CLIPConfig(**sides))
    else:
        config = transformers.AutoConfig.for_model(family, **tiny_models.VISION_SIZES[family] | change)
        is_clip = family == "clip_vision_model"
        model = (transformers.AutoModel if is_clip else transformers.AutoModelForImageClassification).from_config(
            config
        )
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.3)
    model.save_pretrained(folder)
    kind, settings = tiny_models.IMAGE_PROCESSORS["clip_vision_model" if family == "clip" else family]
    getattr(transformers, kind)(**settings | processing).save_pretrained(folder)


def image_features(name):
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    kind = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_text())["model_type"]
    stem = {"vit": "ViT", "resnet": "ConvNext", "convnext": "ConvNext"}.get(kind, "CLIP")
    processor = getattr(transformers, f"{stem}ImageProcessorPil").from_pretrained(name)
    expected = []
    for image in images():
        pixels = processor(Image.fromarray(image).convert("RGB"), return_tensors="pt").pixel_values
        outputs = (model.vision_model if kind == "clip" else model)(pixel_values=pixels)
        features = (
            outputs.last_hidden_state[:, 0] if kind == "vit" else outputs.pooler_output
        )  # what its classifier reads
        expected.append({"pixels": pixels.tolist(), "features": features.flatten().tolist()})
    return expected


def save_tiny_pooled(mode, has_dense, folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pytorch_reference.save_tiny("bert", "encode", {}, folder)
    tiny_models.edit_json(folder, "tokenizer_config.json", pad_token="[PAD]")
    steps = [modules.Transformer(str(folder)), modules.Pooling(16, mode)]
    steps += [modules.Dense(32, 8), modules.Normalize()] if has_dense else []
    SentenceTransformer(modules=steps).save(str(folder), create_model_card=False)


def text_features(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name).encode(TEXTS).tolist()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for number, (name, change, processing) in enumerate(VISION):
        folder = root / f"vision_{number}"
        if "/" not in name:
            save_tiny_vision(name, change, processing, folder)
        folder.with_suffix(".json").write_text(json.dumps(image_features(name if "/" in name else str(folder))))
    for number, (name, has_dense) in enumerate(POOLED):
        folder = root / f"pooled_{number}"
        if "/" not in name:
            save_tiny_pooled(name, has_dense, folder)
        folder.with_suffix(".json").write_text(json.dumps(text_features(name if "/" in name else str(folder))))
