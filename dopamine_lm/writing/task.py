"""Opens the language model of a run that writes, with the settings by which it samples."""

from typing import Any

import gin

from dopamine_lm.acting.exploration import EPSILON_GREEDY_SETTINGS
from dopamine_lm.config import parts, state
from dopamine_lm.config.binding import inherit
from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Update
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.writing.decoding import Decoding
from dopamine_lm.writing.lora.critic import TokenCritic
from dopamine_lm.writing.lora.network import Lora

SAMPLING_IGNORES = (*EPSILON_GREEDY_SETTINGS, "epsilon_eval", "temperature", "exploration", "image_format")
MAX_NEW_TOKENS = "Decoding.max_new_tokens"

_ALL_BLOCKS = 2**30
_USUAL_BLOCKS = 4  # that Lora adapts
_LOGIT_COPIES = 3  # the logits, their softmax and their gradient
_LOGIT_COPIES_WITH_CRITIC = 9  # each twin has as many


def decoding_and_model(uses_lora: bool) -> tuple[Decoding, LanguageModel]:
    if MAX_NEW_TOKENS in state.resumed:  # the run's data may have set it
        set_default_new_tokens(int(state.resumed[MAX_NEW_TOKENS]))
    names = ("model_name", "revision", "trainable_layers", "max_length", "dtype_policy")
    decoding, arguments = Decoding(), parts.bound_arguments(TransformerEncoder, *names)
    if uses_lora and arguments["trainable_layers"]:
        raise UserError("With Lora, only the adapters learn. Set Lora.blocks, not TransformerEncoder.trainable_layers.")
    if not uses_lora and None in (decoding.top_k, decoding.beta):
        raise UserError("Decoding.top_k and Decoding.beta can be None only with generation/lora.gin.")
    for name, value in arguments.items():
        parts.record("TransformerEncoder", name, value)
    use = Use.ADAPT if uses_lora else Use.GENERATE
    update = _update(uses_lora, arguments["trainable_layers"])
    return decoding, LanguageModel(decoding.max_new_tokens, decoding.top_k, use, **arguments, update=update)


def set_default_new_tokens(count: int) -> None:
    """Replaces the default and a shipped config's Decoding.max_new_tokens. A value that the user bound stays."""
    with gin.unlock_config():
        inherit({MAX_NEW_TOKENS: str(count)}, "the run's data")


def _update(uses_lora: bool, trainable_layers: int | str) -> Update | None:
    """The model opens before the agent that holds it, so this asks what the agent will be given."""
    if not (uses_lora or trainable_layers):
        return None
    agent = parts.bound_arguments(state.registry[f"{parts.MODULE}.DQNAgent"].wrapped, "batch_size", "head")
    blocks: Any = trainable_layers
    logit_copies = 0  # the top-k head has no logits
    if uses_lora:
        blocks = parts.bound_arguments(Lora, "blocks")["blocks"] or _USUAL_BLOCKS
        logit_copies = _LOGIT_COPIES_WITH_CRITIC if agent["head"] is TokenCritic else _LOGIT_COPIES
    return Update(agent["batch_size"], _ALL_BLOCKS if blocks == "all" else blocks, logit_copies)
