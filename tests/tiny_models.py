"""Makes two-layer random Hugging Face models, with a word-level tokenizer."""

import json

import safetensors.numpy

LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "albert", "electra", "deberta", "deberta-v2")
FAMILIES = (*LIKE_BERT, "distilbert", "gpt2", "t5")
BERT_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
PATCHES = BERT_SIZES | {"image_size": 32, "patch_size": 8}
VISION_SIZES = {
    "vit": PATCHES,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 0.5},
    "clip_vision_model": PATCHES,
}
# As the published models of each family have them, at a smaller size.
IMAGE_PROCESSORS = {
    "vit": ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
    "resnet": ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.875, "resample": 3}),
    "convnext": ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.875, "resample": 3}),
    "clip_vision_model": ("CLIPImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
}
POSITIONS = 40
WORDS = ["[UNK]", "[PAD]", "[END]", "[START]", "go", "north", "south", "red", "blue", "door", "the", "open"]
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "<", "s", ">"]


DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "bloom")
DECODER_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
CHAT_TEMPLATE = (
    "{% for message in messages %}[START] {{ 'the' if message.role == 'assistant' else 'go' }} {{ message.content }} "
    "[END] {% endfor %}{% if add_generation_prompt %}[START] the {% endif %}"
)


def save_decoder(family, folder, **changes):
    """Writes random tensors under the names that we read. lm/test_against_pytorch.py checks those names."""
    import numpy as np

    from dopamine_lm.lm.architectures import read_architecture

    entries = {"model_type": family.removesuffix("-classifier"), "vocab_size": len(WORDS), "eos_token_id": 2}
    entries |= DECODER_SIZES | ({} if family == "bloom" else GROUPED) | {"tie_word_embeddings": False} | changes
    rng = np.random.default_rng(0)
    weights = {}
    for name, tensor in read_architecture(family, entries).tensors.items():
        is_gain = name.endswith("norm") and family != "gemma3_text"
        prefix = "" if name == "output" else "transformer." if family == "bloom" else "model."
        weights[prefix + tensor.name] = np.float32(is_gain + rng.normal(0, 0.3, tensor.shape))
    if family.endswith("-classifier"):
        weights["score.weight"] = np.float32(rng.normal(0, 0.3, (1, 16)))
        entries |= {"id2label": {0: "LABEL_0"}}
    folder.mkdir()
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(entries))
    save_tokenizer(family, folder)


def save(family, folder):
    if family.removesuffix("-classifier") in DECODERS:
        return save_decoder(family, folder)
    if family in VISION_SIZES:
        return save_vision_model(family, folder)
    import tf_keras
    import transformers

    is_generator = family.endswith("t5-generator")
    is_classifier = family.endswith("-classifier")
    is_tied = not family.startswith("flan")
    family = "t5" if is_generator else family.removesuffix("-classifier")
    sizes = {
        **dict.fromkeys(LIKE_BERT, BERT_SIZES | {"max_position_embeddings": POSITIONS}),
        **dict.fromkeys(LIKE_BERT[1:5], BERT_SIZES | {"max_position_embeddings": POSITIONS + 2}),
        "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "max_position_embeddings": POSITIONS},
        "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS},
        "t5": {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8, "d_ff": 32},
    }[family]
    sizes |= {"albert": {"num_hidden_groups": 2}, "deberta": DISENTANGLED, "deberta-v2": DISENTANGLED}.get(family, {})
    kind = transformers.TFAutoModel
    if is_generator:
        kind = transformers.TFAutoModelForSeq2SeqLM
        sizes |= {"decoder_start_token_id": 1, "pad_token_id": 1, "tie_word_embeddings": is_tied}
    if is_classifier:  # large weights, or every text would get the same score
        kind = transformers.TFAutoModelForSequenceClassification
        sizes |= {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), eos_token_id=2, **sizes)
    tf_keras.utils.set_random_seed(0)
    model = kind.from_config(config)
    model.build_in_name_scope()
    if family == "t5":  # its default embeddings are all near 1, so that all texts would look alike
        model.shared.embeddings.assign(20 * (model.shared.embeddings - 1))
    if is_generator:  # or one token would have nearly all the probability
        model.decoder.final_layer_norm.weight.assign(0.1 * model.decoder.final_layer_norm.weight)
    model.save_pretrained(folder, safe_serialization=True)
    save_tokenizer(family, folder)


def save_vision_model(family, folder):
    import tf_keras
    import transformers

    config = transformers.AutoConfig.for_model(family, **VISION_SIZES[family])
    tf_keras.utils.set_random_seed(0)
    is_clip = family == "clip_vision_model"
    model = transformers.TFCLIPVisionModel(config) if is_clip else transformers.TFAutoModel.from_config(config)
    model.build_in_name_scope()
    model.save_pretrained(folder, safe_serialization=True)
    kind, settings = IMAGE_PROCESSORS[family]
    getattr(transformers, kind)(**settings).save_pretrained(folder)


def save_tokenizer(family, folder):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if family.removesuffix("-classifier") in DECODERS:
        tokenizer.add_special_tokens(["[START]", "[END]"])
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    elif family != "gpt2":  # GPT-2 adds no special token, and has none for padding
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="[START] $A [END]", special_tokens=[("[START]", 3), ("[END]", 2)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[END]", "unk_token": "[UNK]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_sentencepiece_tokenizer(folder, settings):
    """Writes one as Llama 2's was saved, with a token for each of PIECES."""
    import tokenizers
    from tokenizers import normalizers

    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}</s> a")


def edit_weights(folder, edit):
    weights = edit(safetensors.numpy.load_file(folder / "model.safetensors"))
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "tf"})


def edit_json(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
