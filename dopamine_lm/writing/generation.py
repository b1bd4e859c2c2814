"""What a language model is tuned on: training prompts, evaluation prompts and a reward."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Decay, Positive, PositiveCount
from dopamine_lm.context import set_to
from dopamine_lm.errors import Unbound, UserError, warn
from dopamine_lm.lm.chats import PlainPrompt, as_conversation, as_key, as_plain
from dopamine_lm.utils.digests import digest_of
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.workers.pool import Worker
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.prompts import Row, read_prompts
from dopamine_lm.writing.rewards.functions import Reward, separators
from dopamine_lm.writing.rewards.record import RewardRecord
from dopamine_lm.writing.rewards.workers import WorkerTerm
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import raise_new_tokens
from dopamine_lm.writing.tools.rollouts import MOST_ROUNDS, TIMEOUT, Rollout, ToolUse

_NEW_TOKENS_WITH_TOOLS = 128  # for each reply. One that rambles on holds up its whole batch.
_ENVIRONMENTS = "environments"  # as a reward function's parameter
_TRIAL_COMPLETIONS = (" a trial of the reward function.", "", " 2 + 2")
_TRIAL_TOKENS = ((5, 6, 7, 8, 9, 10, 2), (2,), (4, 5, 4, 2))


@configurable()
class Generation:
    """The prompts and the reward of a generation run.

    Args:
        prompts: a list of strings, of chats or of dicts, or a text, JSON Lines or CSV file.
        reward_fn: maps lists of prompts and completions to one reward each. Or a list of such functions, or of
            (weight, function) pairs.
        eval_prompts: like `prompts`. Without them, `eval_fraction` of the prompts are kept out of training.
        tools: functions that the model may call, with type hints and a docstring in Google's style.
        environment_factory: makes an object whose methods are tools, as in TRL. Or a dict of such by name.
        max_tool_calling_iterations: the most rounds of calls in a conversation.
        tool_timeout: the seconds after which a call is given up.
    """

    def __init__(
        self,
        prompts: Any = None,
        reward_fn: Any = None,
        eval_prompts: Any = None,
        eval_fraction: Decay = 0.1,
        prompt_column: str = "prompt",
        tools: Sequence[Callable[..., Any]] = (),
        environment_factory: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        max_tool_calling_iterations: PositiveCount = MOST_ROUNDS,
        tool_timeout: Positive | None = TIMEOUT,
    ) -> None:
        self.tool_use: ToolUse | None = None
        if tools or environment_factory:
            self.tool_use = ToolUse(tools, environment_factory, max_tool_calling_iterations, tool_timeout)
            raise_new_tokens(_NEW_TOKENS_WITH_TOOLS)
        else:
            report_ignored("Generation", ["max_tool_calling_iterations", "tool_timeout"], "there are no tools")
        self._environments = self.tool_use.environments if self.tool_use else None
        own_rewards = self._environments.reward_functions() if self._environments else []
        if prompts is None and self._environments:  # whose reset returns the prompt
            prompts = [{}]
        if prompts is None or (reward_fn is None and not own_rewards):
            kind = Unbound if prompts is reward_fn is eval_prompts is self.tool_use is None else UserError
            raise kind("Bind Generation.prompts and Generation.reward_fn, or pass both to dopamine_lm.tune.")
        self.train = self._read(prompts, prompt_column)
        if eval_prompts is None:
            self.train, self.evaluation = _split(self.train, eval_fraction, self._key)
        else:
            self.evaluation = self._read(eval_prompts, prompt_column)
            report_ignored("Generation", ["eval_fraction"], "there are eval_prompts")
        columns = dict.fromkeys(name for row in (*self.train, *self.evaluation) for name in row if name != "prompt")
        self._columns = [*columns, _ENVIRONMENTS] if self._environments else list(columns)
        self.reward = Reward(reward_fn, self._columns, own_rewards)
        self.reward.progress.num_prompts = len(self.train)
        self.reward_record = RewardRecord(self.reward, self.train)

    def complete(self, sampler: PromptSampler, rows: Sequence[Row], seed: int, **changes: Any) -> Sequence[Completion]:
        """Takes what `PromptSampler.complete` does, and runs the calls of tools."""
        if self.tool_use:
            return self.tool_use.play(sampler, rows, seed, **changes)
        return sampler.complete([row["prompt"] for row in rows], seed, **changes)

    def try_reward(self) -> list[float | None]:
        if self._environments:  # none has been played yet
            return []
        rows = [self.train[index % len(self.train)] for index in range(3)]
        return self.reward(rows, _TRIAL_COMPLETIONS, _TRIAL_TOKENS)

    def score_on(self, workers: list[Worker]) -> None:
        """Has the user's own functions called in workers from now on, once for each completion."""
        if self._environments:
            raise UserError(
                "Generation.environment_factory's objects stay in this process. Set Runner.num_workers = 0."
            )
        together = self.try_reward()
        for index, function in enumerate(self.reward.functions):
            if not getattr(function, "needs_whole_batch", False):
                self.reward.terms[index] = WorkerTerm(workers, function, self._columns, index)
        if not np.allclose(np.array(together, float), np.array(self.try_reward(), float), equal_nan=True):
            warn(
                "The reward of a trial completion is another when it is scored alone, as workers score it. If the "
                "function compares the completions of a batch, set Runner.num_workers = 0."
            )

    def score(self, rows: Sequence[Row], completions: Sequence[Completion]) -> list[float | None]:
        between = {
            (as_key(row["prompt"]), each.text): each.separator for row, each in zip(rows, completions, strict=True)
        }
        written: list[PlainPrompt] = [each.text for each in completions]
        if self.tool_use:
            rollouts = cast(Sequence[Rollout], completions)
            written = [each.messages for each in rollouts]
            played = [{"prompt": each.opening, _ENVIRONMENTS: each.environment} for each in rollouts]
            rows = [row | more for row, more in zip(rows, played, strict=True)]
        with set_to(separators, between):
            rewards = self.reward(rows, written, [each.tokens for each in completions])
        if None in rewards:
            warn("For some completions, every reward function returned None. They are not learned from, or counted.")
        return rewards

    def samples(self, rows: Sequence[Row], completions: Sequence[Completion], rewards: Sequence[Any]) -> list[Row]:
        """Returns the lines of samples.jsonl for the last call of `score`."""
        extras = {name: values for name, values in self.reward.extras.items() if len(values) == len(rows)}
        samples = []
        for index, (row, completion, reward) in enumerate(zip(rows, completions, rewards, strict=True)):
            sample = completion.as_sample(as_plain(row["prompt"]), reward)
            sample |= {name: values[index] for name, values in self.reward.parts.items()}
            sample |= {f"extra/{name}": values[index] for name, values in extras.items()}
            taken = {"step", "phase", *sample}
            others = {f"column/{name}" if name in taken else name: row[name] for name in row if name != "prompt"}
            samples.append(sample | others)
        return samples

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Returns hashes of the training prompts and their tools, which must not change when a run is resumed."""
        prompts = hashlib.sha256(json.dumps(list(map(self._key, self.train))).encode()).hexdigest()
        options = [as_conversation(row["prompt"]).options() for row in self.train]
        return {"prompts": prompts, "tools": digest_of([self.tool_use and self.tool_use.schemas, options])}

    def _read(self, source: Any, column: str) -> list[Row]:
        rows = read_prompts(source, column, is_optional=self._environments is not None)
        if self._environments:
            for row in rows:
                self._environments.kind_of(row)
        return [row | {"prompt": as_conversation(row["prompt"])} for row in rows] if self.tool_use else rows

    def _key(self, row: Row) -> str:
        """An environment makes its task of the whole row."""
        return digest_of(row | {"prompt": as_key(row["prompt"])}) if self._environments else as_key(row["prompt"])


def _split(rows: list[Row], fraction: float, key_of: Callable[[Row], str]) -> tuple[list[Row], list[Row]]:
    """Splits by a hash of the text, so that every seed holds out the same prompts and duplicates stay together."""
    keys = list(map(key_of, rows))
    distinct = sorted(set(keys), key=lambda key: (derive_seed(ascii(key)), key))
    held_out = set(distinct[: int(fraction * len(distinct))])
    training = [row for row, key in zip(rows, keys, strict=True) if key not in held_out]
    return training, [row for row, key in zip(rows, keys, strict=True) if key in held_out] or training
