"""Batches of a text game's states as tokens. They lie end to end, so that a short text pays for no padding.

B is the batch size and A the number of actions. N counts the tokens of all states, and M those of all their actions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.text.cache import EncodedText
from dopamine_lm.text.reader.tokens import TOKEN_WIDTH, WORD_KEYS
from dopamine_lm.text.states import TextState, tried_counts
from dopamine_lm.utils.padding import PADDING, close_bucket

# The tokens on each side that the network's convolutions read, and so the gap that follows a text.
STATE_REACH = 4
ACTION_REACH = 1
_FEWEST_TOKENS = 1024


class TokenStates(NamedTuple):
    """B states among A actions. Each number is PADDING where there is no token."""

    tokens: Any  # [N, TOKEN_WIDTH]
    roles: Any  # [N, R] float32: whether its text is of the task, each observation, and each past action
    owners: Any  # [N], the number of its state
    words: Any  # [N], a number below N that the equal words of one state share
    action_tokens: Any  # [M, TOKEN_WIDTH]
    action_owners: Any  # [M], its state's number times A, plus its action's place
    action_words: Any  # [M], as `words`, or PADDING if the state lacks that word
    offered: Any  # [B, A] bool
    tried: Any  # [B, A, 2] float32


def batch_token_states(batches: Sequence[Sequence[TextState]], width: int) -> TokenStates:
    """Stacks batches of one size on a first axis, with their offers padded to `width` actions."""
    unpadded = [_token_states(batch, width) for batch in batches]
    size = close_bucket(max(_FEWEST_TOKENS, *(len(each.tokens) for each in unpadded)))
    # The floor ties the two sizes together, as each pair of them is compiled anew.
    action_size = close_bucket(max(size // 3, *(len(each.action_tokens) for each in unpadded)))
    columns = TokenStates._make(zip(*unpadded, strict=True))
    return TokenStates(
        tokens=_padded(columns.tokens, size),
        roles=_padded(columns.roles, size),
        owners=_padded(columns.owners, size),
        words=_padded(columns.words, size),
        action_tokens=_padded(columns.action_tokens, action_size),
        action_owners=_padded(columns.action_owners, action_size),
        action_words=_padded(columns.action_words, action_size),
        offered=np.array(columns.offered),
        tried=np.array(columns.tried),
    )


def _token_states(batch: Sequence[TextState], width: int) -> TokenStates:
    read = [(owner, text, roles) for owner, state in enumerate(batch) for text, roles in _roles(state).items()]
    owners, texts, roles = zip(*read, strict=True)
    keys, tokens, numbers = _joined(texts, STATE_REACH)
    token_owners = np.array([*owners, PADDING])[numbers]
    distinct, words = np.unique(token_owners * WORD_KEYS + keys, return_inverse=True)

    offered = np.arange(width) < np.array([[len(state.offer.texts)] for state in batch])
    actions = [text for state in batch for text in state.offer.texts]
    action_keys, action_tokens, action_numbers = _joined(actions, ACTION_REACH)
    action_owners = np.append(np.flatnonzero(offered), PADDING)[action_numbers]
    wanted = action_owners // width * WORD_KEYS + action_keys
    nearest = np.searchsorted(distinct, wanted).clip(max=len(distinct) - 1)
    return TokenStates(
        tokens=tokens,
        roles=np.array(roles)[numbers],
        owners=token_owners,
        words=np.where(numbers == PADDING, PADDING, words),
        action_tokens=action_tokens,
        action_owners=action_owners,
        action_words=np.where(distinct[nearest] == wanted, nearest, PADDING),
        offered=offered,
        tried=tried_counts(batch, width),
    )


def _roles(state: TextState) -> dict[EncodedText, np.ndarray]:
    """A text that has several roles is read once, or each of its words would seem to recur."""
    steps = (*state.observations, *state.past_actions)
    by_role = [(0, piece) for piece in state.task.texts]
    by_role += [(1 + index, text) for index, text in enumerate(steps) if text.text]
    copies: dict[str, EncodedText] = {}
    roles: dict[EncodedText, np.ndarray] = {}
    for role, text in by_role:
        text = copies.setdefault(text.text, text)
        roles.setdefault(text, np.zeros(1 + len(steps), np.float32))[role] = 1
    return roles


def _joined(texts: Sequence[EncodedText], gap: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each token's key, its state, and the number of its text. That is PADDING in the gaps."""
    blanks = np.zeros((gap, 1 + TOKEN_WIDTH), np.float32)
    pieces = [blanks]
    numbers = [PADDING]
    for number, text in enumerate(texts):
        pieces += [text.features, blanks]
        numbers += [number, PADDING]
    rows = np.concatenate(pieces)
    return rows[:, 0].astype(np.int64), rows[:, 1:], np.repeat(numbers, list(map(len, pieces)))


def _padded(arrays: Sequence[np.ndarray], size: int) -> np.ndarray:
    shape = (len(arrays), size, *arrays[0].shape[1:])
    are_numbers = arrays[0].ndim == 1
    padded = np.full(shape, PADDING, np.int32) if are_numbers else np.zeros(shape, np.float32)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded
