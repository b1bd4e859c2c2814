"""How many tokens a model reads at most, and which setting would change that."""

from typing import NamedTuple

from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Footprint
from dopamine_lm.lm.model_files import ModelFiles
from dopamine_lm.lm.truncation import configured_truncation

_ENCODERS_DEFAULT = 512  # an encoder reads every state, so a long default would cost every step


class Limit(NamedTuple):
    tokens: int
    reason: str  # a sentence for the message about a cut
    is_set: bool = False  # whether a setting gave it, so that no estimate of the memory lowers it


def length_limit(files: ModelFiles, max_length: int | None, positions: int | None, footprint: Footprint) -> Limit:
    """XLA and GPUs would read past a position table in silence, so the limit is never above `positions`."""
    name = files.name
    if max_length and positions and max_length > positions:
        raise UserError(f"TransformerEncoder.max_length is {max_length}, and {name} reads {positions} tokens at most.")
    if max_length:
        limit = Limit(max_length, f"TransformerEncoder.max_length is {max_length}.", is_set=True)
    elif files.use is Use.ENCODE:
        limit = Limit(_ENCODERS_DEFAULT, "TransformerEncoder.max_length is not set.")
    elif length := configured_truncation().default_length:
        limit = Limit(length, f"Truncation.default_length is {length}.", is_set=True)
    else:
        length = footprint.longest_read()
        limit = Limit(length, f"The memory holds about {length} tokens. Truncation.default_length overrides that.")
    if positions and positions <= limit.tokens:
        return limit._replace(tokens=positions, reason=f"{name} has only {positions} positions, its max_length.")
    return limit
