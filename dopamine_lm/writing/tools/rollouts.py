"""The loop of a batch of conversations: the model writes, its calls run, and it reads their results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dopamine_lm.lm.chats import Conversation, Message, as_plain, calls_of
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.tools.call_log import CallLog
from dopamine_lm.writing.tools.environments import Environments, Factory, tools_of
from dopamine_lm.writing.tools.toolbox import Function, Result, Toolbox, run_calls, warn_if_untimed

MOST_ROUNDS = 8
TIMEOUT = 60.0  # seconds


@dataclasses.dataclass(eq=False, kw_only=True)
class Rollout(Completion):
    """All that followed a prompt. Its text is the last reply's, and its tokens and KL are those of all the replies.

    Each reply is learned from with all before it as its prompt. So a tool's result carries no loss.
    """

    opening: Conversation
    toolbox: Toolbox
    environment: Any = None
    replies: list[Completion] = dataclasses.field(default_factory=list)
    messages: list[Message] = dataclasses.field(default_factory=list)  # the replies and the tools' results
    failures: list[bool] = dataclasses.field(default_factory=list)  # one for each call

    @property
    def conversation(self) -> Conversation:
        return self.opening.followed_by(self.messages) if self.messages else self.opening

    @property
    def awaits_results(self) -> bool:
        """A reply that is cut ends it, as in TRL. Otherwise a model that rambles would do so in every round."""
        return self.has_ended and bool(self.replies[-1].fault or calls_of(self.messages[-1]))

    def add_reply(self, reply: Completion) -> None:
        self.replies.append(reply)
        self.messages.append(reply.as_read())
        self.text = reply.text
        self.has_ended = reply.has_ended
        self.tokens += reply.tokens
        self.kl += reply.kl
        self.log_likelihood += reply.log_likelihood

    def add_result(self, name: str, result: Result) -> None:
        self.messages.append({"role": "tool", "name": name, "content": result.content})
        self.failures.append(result.has_failed)

    def as_sample(self, prompt: object, reward: float | None) -> dict[str, object]:
        return super().as_sample(as_plain(self.opening), reward) | {"messages": self.messages}

    def add_to(self, tally: Tally) -> None:
        super().add_to(tally)
        self.count_calls(tally, "train_")

    def count_calls(self, tally: Tally, prefix: str = "") -> None:
        tally.add(f"{prefix}tool_calls", len(self.failures))
        for has_failed in self.failures:
            tally.add(f"{prefix}tool_error_share", has_failed)


class ToolUse:
    """Plays conversations until each has a reply without a call, or `most_rounds` rounds of calls."""

    def __init__(
        self,
        tools: Sequence[Function],
        factory: Factory | Mapping[str, Factory] | None,
        most_rounds: int,
        timeout: float | None,
    ) -> None:
        self.environments = Environments(factory) if factory else None
        self.log: CallLog | None = None
        self._tools = list(tools)
        self._most_rounds = most_rounds
        self._timeout = timeout
        examples = self.environments.one_of_each if self.environments else [None]
        self.schemas = [self._toolbox(environment).schemas for environment in examples]
        self.users_code = [*tools, *(examples if self.environments else ())]  # whose source a run records
        warn_if_untimed(timeout)

    def play(self, sampler: PromptSampler, rows: Sequence[Row], seed: int, **changes: Any) -> list[Rollout]:
        """Takes what `PromptSampler.complete` does."""
        model = sampler.task.model
        rollouts = self._begin(rows)
        going = rollouts
        for rounds_left in range(self._most_rounds, -1, -1):
            chats = [rollout.conversation for rollout in going]
            for rollout, chat, reply in zip(going, chats, sampler.complete(chats, seed, **changes), strict=True):
                reply.read_message(model.tokenizer.template, chat)
                rollout.add_reply(reply)
                if reply.truncated:
                    model.warn_once(model.cut_message("Long conversations with tools"))
            going = [rollout for rollout in going if rollout.awaits_results]
            if not (going and rounds_left):
                break
            self._answer(going, trains=changes.get("for_replay", False))
        return rollouts

    def _begin(self, rows: Sequence[Row]) -> list[Rollout]:
        begun = self.environments.begin(rows) if self.environments else [(None, row["prompt"]) for row in rows]
        rollouts = []
        for environment, prompt in begun:
            toolbox = self._toolbox(environment)
            opening = dataclasses.replace(prompt, tools=toolbox.schemas)
            rollouts.append(Rollout(np.zeros(0, np.int32), opening=opening, toolbox=toolbox, environment=environment))
        return rollouts

    def _toolbox(self, environment: Any) -> Toolbox:
        return Toolbox(self._tools if environment is None else self._tools + tools_of(environment))

    def _answer(self, rollouts: list[Rollout], trains: bool) -> None:
        calls = [(rollout, call) for rollout in rollouts for call in calls_of(rollout.messages[-1])]
        if self.log and calls:
            self.log.add([call for _, call in calls], trains)
        results = run_calls([(rollout.toolbox, call) for rollout, call in calls], self._timeout)
        for (rollout, call), result in zip(calls, results, strict=True):
            rollout.add_result(call["function"]["name"], result)
        for rollout in rollouts:
            if fault := rollout.replies[-1].fault:
                rollout.add_result("unknown", Result.of_error(fault))
