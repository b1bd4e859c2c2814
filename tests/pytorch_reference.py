"""Saves model folders with PyTorch's current transformers, and what it computes from each. It needs no TensorFlow.

python tests/pytorch_reference.py FOLDER
python tests/pytorch_reference.py --read NAME FOLDER ...   # computes from exported folders, into FOLDER.json
"""

import copy
import json
import sys
from pathlib import Path

import tiny_models

TINY_TEXTS = ("open the red door", "go north the blue door go south")
REAL_TEXTS = ("How many people live in Berlin?", " Berlin has 3,520,031 inhabitants,\n{naïve} 北.")
CHAT = [{"role": "user", "content": "open the door"}]
DECODED = [4, 9, 5]  # what a generator has written so far

SIZES = {
    **dict.fromkeys(tiny_models.LIKE_BERT, tiny_models.BERT_SIZES),
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    **dict.fromkeys(tiny_models.DECODERS, tiny_models.DECODER_SIZES | tiny_models.GROUPED | {"pad_token_id": 1}),
    "bloom": {"hidden_size": 24, "n_layer": 2, "n_head": 6},  # ALiBi has a rule of its own past a power of two
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "t5": {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8, "d_ff": 32, "decoder_start_token_id": 1},
}
ACTIVATIONS = ("gelu_10", "gelu_fast", "gelu_new", "mish", "quick_gelu", "relu", "sigmoid", "silu", "tanh")
BERT_CHANGES = [{}, {"layer_norm_eps": 0.5}, {"is_decoder": True}, {"type_vocab_size": 1}, {"pad_token_id": 0}]
DEBERTA_V3 = {"position_buckets": 4, "norm_rel_ebd": "layer_norm", "share_att_key": True, "type_vocab_size": 0}
ENCODER_CHANGES = [
    *((family, {"layer_norm_eps": 0.5}) for family in tiny_models.LIKE_BERT[3:]),
    ("mpnet", {"hidden_act": "relu"}),
    ("albert", {"embedding_size": 8, "num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2}),
    ("electra", {"embedding_size": 16}),
    ("electra", {"position_embedding_type": "relative_key"}),
    ("deberta", tiny_models.DISENTANGLED),
    ("deberta", tiny_models.DISENTANGLED | {"max_relative_positions": 3, "embedding_size": 8}),
    ("deberta", {"talking_head": True}),
    ("deberta-v2", tiny_models.DISENTANGLED),
    ("deberta-v2", tiny_models.DISENTANGLED | DEBERTA_V3),
    ("deberta-v2", tiny_models.DISENTANGLED | DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    ("deberta-v2", tiny_models.DISENTANGLED | DEBERTA_V3 | {"embedding_size": 8, "max_relative_positions": 8}),
]
T5_CHANGES = [
    *({"feed_forward_proj": name} for name in ("relu", "gelu", "gated-gelu", "gated-silu")),
    {"layer_norm_epsilon": 0.5, "d_kv": 4, "num_decoder_layers": 1},
    {"relative_attention_num_buckets": 4, "relative_attention_max_distance": 3},
    {"is_decoder": True},
    {"use_cache": False},
]
GPT2_CHANGES = [
    {"n_inner": 8, "layer_norm_epsilon": 0.5, "activation_function": "relu", "reorder_and_upcast_attn": True},
    {"scale_attn_weights": False},
    {"scale_attn_by_inverse_layer_idx": True},
    {"add_cross_attention": True},
]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "factor": 4.0}
DECODER_CHANGES = [
    *((family, {}) for family in tiny_models.DECODERS),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.5, "hidden_act": "gelu"}),
    ("llama", {"tie_word_embeddings": True, "DTYPE": "bfloat16", "SHARDED": True}),
    ("llama", {"tie_word_embeddings": True, "OWN_HEAD": True}),
    ("llama", {"rope_theta": 30.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    ("llama", {"rope_theta": 30.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, "AS_VERSION_4": True}),
    ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ("mistral", {"sliding_window": 3}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"sliding_window": 3}),
    ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1, "AS_VERSION_4": True}),
    ("qwen3", {**WINDOW, "use_sliding_window": True, "attention_bias": True}),
    ("gemma3_text", {**WINDOW, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0, "rope_scaling": LINEAR}),
    ("gemma3_text", {**WINDOW, "rope_local_base_freq": 5.0, "rope_scaling": LINEAR, "AS_VERSION_4": True}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("bloom", {"n_head": 4, "layer_norm_epsilon": 0.5}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
]
# A family, its use, and the entries of its config. In capitals is how it is saved.
TINY = [
    *((family, "encode", change) for family in ("bert", "roberta") for change in BERT_CHANGES),
    *(("bert", "encode", {"hidden_act": name}) for name in (*ACTIVATIONS, "gelu_pytorch_tanh")),
    ("bert", "encode", {"position_embedding_type": "relative_key"}),
    ("bert", "encode", {"SHARDED": True}),
    ("bert", "encode", {"DTYPE": "bfloat16"}),
    ("bert", "encode", {"DTYPE": "float16"}),
    ("distilbert", "encode", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    *((family, "encode", change) for family, change in ENCODER_CHANGES),
    *(("t5", use, change) for use in ("encode", "generate") for change in T5_CHANGES),
    ("t5", "generate", {"tie_word_embeddings": False, "OWN_HEAD": True}),
    ("t5", "generate", {"tie_word_embeddings": False}),
    ("t5", "generate", {"OWN_HEAD": True}),
    *(("gpt2", "generate", change) for change in GPT2_CHANGES),
    ("gpt2", "generate", {"tie_word_embeddings": False}),
    ("gpt2", "generate", {"OWN_HEAD": True}),
    *((family, "classify", {"num_labels": 3}) for family in ("distilbert", *tiny_models.LIKE_BERT[:-2])),
    *((family, "classify", {"num_labels": 3, "pooler_hidden_size": 16}) for family in ("deberta", "deberta-v2")),
    ("bert", "classify", {"num_labels": 2, "problem_type": "multi_label_classification"}),
    ("bert", "classify", {"num_labels": 2, "problem_type": "regression"}),
    ("bert", "classify", {"num_labels": 1}),
    *((family, "generate", change) for family, change in DECODER_CHANGES),
    *((family, "encode", {}) for family in tiny_models.DECODERS),
    *((family, "classify", {"num_labels": 1}) for family in (*tiny_models.DECODERS, "gpt2")),
    ("llama", "classify", {"num_labels": 2, "pad_token_id": 5}),
    *(("gpt2", "adapt", change) for change in (*GPT2_CHANGES[:2], {"tie_word_embeddings": False})),
]
REAL = [
    ("google-t5/t5-small", "generate", {}),
    ("google/flan-t5-small", "generate", {}),
    ("distilbert/distilgpt2", "generate", {}),
    ("distilbert/distilgpt2", "adapt", {}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "generate", {}),
    ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "encode", {}),
    ("FacebookAI/roberta-base", "encode", {}),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "classify", {}),
]
CASES = [*TINY, *REAL]


def model_class(name, use):
    import transformers

    is_t5 = "t5" in name
    return {
        "encode": transformers.T5EncoderModel if is_t5 else transformers.AutoModel,
        "generate": transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM,
        "adapt": transformers.AutoModelForCausalLM,
        "classify": transformers.AutoModelForSequenceClassification,
    }[use]


def save_tiny(family, use, change, folder):
    import torch
    import transformers

    entries = {key: copy.deepcopy(value) for key, value in change.items() if key.islower()}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tiny_models.WORDS), **SIZES[family] | entries)
    model = model_class(family, "generate" if family == "t5" else use).from_config(config)
    if change.get("OWN_HEAD"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    torch.manual_seed(0)
    for parameter in model.parameters():  # large, so that each setting shows
        parameter.data.normal_(0, 0.5)
    model.to(getattr(torch, change.get("DTYPE", "float32")))
    model.save_pretrained(folder, max_shard_size="8KB" if change.get("SHARDED") else "1GB")
    if change.get("AS_VERSION_4"):  # only what was given, in the older words
        given = {key: value for key, value in change.items() if key.islower()}
        given |= {"model_type": family, "vocab_size": len(tiny_models.WORDS), "torch_dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(SIZES[family] | given))
    tiny_models.save_tokenizer(family, folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder)


def compute(name, use, folder, dtype="float32"):
    import torch
    import transformers

    first, second = TINY_TEXTS if name in SIZES else REAL_TEXTS
    # For a Qwen2, AutoTokenizer would put that family's own tokenizer in place of a tiny model's.
    tokenizer = (transformers.PreTrainedTokenizerFast if name in SIZES else transformers.AutoTokenizer).from_pretrained(
        folder
    )
    model = model_class(name, use).from_pretrained(folder, dtype=dtype).eval()
    if use == "classify":
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        inputs = tokenizer(first, second, return_tensors="pt", return_token_type_ids=has_types)
        return {"logits": model(**inputs).logits[0].tolist()}
    tokens = tokenizer(first + second if name not in SIZES else second, return_tensors="pt").input_ids
    if use == "encode":
        outputs = model(input_ids=tokens).last_hidden_state[0]
    elif "t5" in name:
        decoded = torch.tensor([[model.config.decoder_start_token_id, *DECODED]])
        outputs = model(input_ids=tokens, decoder_input_ids=decoded).logits[0, :, :999]
    else:
        outputs = model(input_ids=torch.tensor([tokens[0].tolist() + DECODED])).logits[0, -1 - len(DECODED) :, :999]
    has_template = tokenizer.chat_template is not None
    chat = has_template and tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return {"tokens": tokens[0].tolist(), "outputs": outputs.tolist(), "chat": chat}


if __name__ == "__main__":
    import transformers

    if sys.argv[1] == "--read":
        for name, folder in zip(sys.argv[2::2], map(Path, sys.argv[3::2]), strict=True):
            folder.with_suffix(".json").write_text(json.dumps(compute(name, "generate", folder, dtype="auto")))
        sys.exit()
    for number, (name, use, change) in enumerate(CASES):
        folder = Path(sys.argv[1], str(number))
        if name in SIZES:
            save_tiny(name, use, change, folder)
        else:
            model_class(name, use).from_pretrained(name).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        (folder / "expected.json").write_text(json.dumps(compute(name, use, folder)))
