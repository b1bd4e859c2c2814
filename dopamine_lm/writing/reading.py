"""What the frozen model makes of a turn, which no update changes.

A turn has P tokens in its prompt and T in its reply, and the model is W wide.
"""

from typing import NamedTuple

import numpy as np

PROMPT_PARTS = 3  # a summary's first rows, which do not depend on the reply
SUMMARY_PARTS = 5
_RECENT_TOKENS = 16


class Reading(NamedTuple):
    """Sampling finds all of this on its way, so replay keeps it with the turn."""

    states: np.ndarray  # [T - 1, W], the lowest adapted block's input. The model never reads a reply's last token.
    log_reference: float  # the reply's log-probability under the reference
    summary: np.ndarray  # [SUMMARY_PARTS, W], from which values are learned
    surprise: float = 0.0  # -log π, under the policy that sampled it

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.summary.nbytes


def prompt_summary(states: np.ndarray) -> np.ndarray:
    """Pools the reference's [P, W] last hidden states into [PROMPT_PARTS, W]: the last, the recent ones, and all."""
    ages = np.arange(len(states))[::-1]
    recent = np.average(states, axis=0, weights=np.exp(-ages / _RECENT_TOKENS))
    return np.array([states[-1], recent, states.mean(axis=0)], np.float32)


def turn_summary(of_prompt: np.ndarray, states: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Adds the means of the reference's [T, W] states before the reply's tokens, and of those tokens' embeddings."""
    return np.vstack([of_prompt, states.mean(axis=0), embeddings.mean(axis=0)])
