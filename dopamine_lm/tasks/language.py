"""Opens the language model of a run that writes, with the settings by which it samples."""

from dopamine_lm.acting.decoding import Decoding
from dopamine_lm.acting.exploration import EPSILON_GREEDY_SETTINGS
from dopamine_lm.config import parts
from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.transformer import TransformerEncoder

SAMPLING_IGNORES = (*EPSILON_GREEDY_SETTINGS, "epsilon_eval", "temperature", "exploration", "image_format")


def decoding_and_model(uses_lora: bool) -> tuple[Decoding, LanguageModel]:
    names = ("model_name", "revision", "trainable_layers", "max_length", "dtype_policy")
    decoding, arguments = Decoding(), parts.bound_arguments(TransformerEncoder, *names)
    if uses_lora and arguments["trainable_layers"]:
        raise UserError("With Lora, only the adapters learn. Set Lora.blocks, not TransformerEncoder.trainable_layers.")
    if not uses_lora and None in (decoding.top_k, decoding.beta):
        raise UserError("Decoding.top_k and Decoding.beta can be None only with generation/lora.gin.")
    for name, value in arguments.items():
        parts.record("TransformerEncoder", name, value)
    use = Use.ADAPT if uses_lora else Use.GENERATE
    return decoding, LanguageModel(decoding.max_new_tokens, decoding.top_k, use, **arguments)
