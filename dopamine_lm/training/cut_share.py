"""Counts the completions and replies that ran into `Decoding.max_new_tokens` before they ended."""

from collections.abc import Sequence
from typing import cast

from dopamine_lm.acting.players import Decision
from dopamine_lm.core.policy import Policy
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.decoding import Completion, Sampler
from dopamine_lm.writing.lora.generator import LoraPolicy
from dopamine_lm.writing.lora.policy import DialoguePolicy, Reply
from dopamine_lm.writing.top_k.generator import TopKPolicy


def count_cut(sampler: Sampler, completions: Sequence[Completion]) -> int:
    endings = cast(LoraPolicy | TopKPolicy, sampler.policy).endings
    return sum(endings.is_cut(completion.tokens) for completion in completions)


def is_cut(policy: Policy, reply: Reply) -> bool:
    """For an agent that writes its actions."""
    return cast(DialoguePolicy, policy).writer.endings.is_cut(reply.tokens)


class CutShare:
    """Measures the share of cut replies in the evaluation of an agent that writes its actions."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._tally = Tally()

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        self._tally.add("cut_share", is_cut(self._policy, cast(Reply, decision.action)))

    def metrics(self) -> dict[str, float | None]:
        return {"cut_share": None, **self._tally.pop_means()}
