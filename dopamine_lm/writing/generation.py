"""What a language model is tuned on: training prompts, evaluation prompts and a reward."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Decay
from dopamine_lm.context import set_to
from dopamine_lm.errors import Unbound, UserError, warn
from dopamine_lm.lm.chats import as_key
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.workers.pool import Worker
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.prompts import Row, read_prompts
from dopamine_lm.writing.rewards.functions import Reward, separators
from dopamine_lm.writing.rewards.record import RewardRecord
from dopamine_lm.writing.rewards.workers import WorkerTerm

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
    """

    def __init__(
        self,
        prompts: Any = None,
        reward_fn: Any = None,
        eval_prompts: Any = None,
        eval_fraction: Decay = 0.1,
        prompt_column: str = "prompt",
    ) -> None:
        if prompts is None or reward_fn is None:
            kind = Unbound if prompts is reward_fn is eval_prompts is None else UserError
            raise kind("Bind Generation.prompts and Generation.reward_fn, or pass both to dopamine_lm.tune.")
        self.train = read_prompts(prompts, prompt_column)
        if eval_prompts is None:
            self.train, self.evaluation = _split(self.train, eval_fraction)
        else:
            self.evaluation = read_prompts(eval_prompts, prompt_column)
            report_ignored("Generation", ["eval_fraction"], "there are eval_prompts")
        columns = dict.fromkeys(name for row in (*self.train, *self.evaluation) for name in row if name != "prompt")
        self._columns = list(columns)
        self.reward = Reward(reward_fn, self._columns)
        self.reward.progress.num_prompts = len(self.train)
        self.reward_record = RewardRecord(self.reward, self.train)

    def try_reward(self) -> list[float | None]:
        rows = [self.train[index % len(self.train)] for index in range(3)]
        return self.reward(rows, _TRIAL_COMPLETIONS, _TRIAL_TOKENS)

    def score_on(self, workers: list[Worker]) -> None:
        """Has the user's own functions called in workers from now on, once for each completion."""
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
        with set_to(separators, between):
            rewards = self.reward(rows, [each.text for each in completions], [each.tokens for each in completions])
        if None in rewards:
            warn("For some completions, every reward function returned None. They are not learned from, or counted.")
        return rewards

    def samples(self, rows: Sequence[Row], completions: Sequence[Completion], rewards: Sequence[Any]) -> list[Row]:
        """Returns the lines of samples.jsonl for the last call of `score`."""
        extras = {name: values for name, values in self.reward.extras.items() if len(values) == len(rows)}
        samples = []
        for index, (row, completion, reward) in enumerate(zip(rows, completions, rewards, strict=True)):
            sample = completion.as_sample(row["prompt"], reward)
            sample |= {name: values[index] for name, values in self.reward.parts.items()}
            sample |= {f"extra/{name}": values[index] for name, values in extras.items()}
            taken = {"step", "phase", *sample}
            others = {f"column/{name}" if name in taken else name: row[name] for name in row if name != "prompt"}
            samples.append(sample | others)
        return samples

    @functools.cached_property
    def digest(self) -> str:
        """Returns a hash of the training prompts, which must not change when a run is resumed."""
        return hashlib.sha256(json.dumps([as_key(row["prompt"]) for row in self.train]).encode()).hexdigest()


def _split(rows: list[Row], fraction: float) -> tuple[list[Row], list[Row]]:
    """Splits by a hash of the text, so that every seed holds out the same prompts and duplicates stay together."""
    distinct = sorted({as_key(row["prompt"]) for row in rows}, key=lambda prompt: (derive_seed(ascii(prompt)), prompt))
    held_out = set(distinct[: int(fraction * len(distinct))])
    training = [row for row in rows if as_key(row["prompt"]) not in held_out]
    return training, [row for row in rows if as_key(row["prompt"]) in held_out] or training
