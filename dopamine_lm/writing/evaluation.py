"""Evaluates on held-out prompts: the reward, and the KL, perplexity and diversity that reveal reward hacking."""

import math
import statistics
from collections.abc import Callable, Sequence

from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.envs.lanes import EpisodeResult
from dopamine_lm.lm.chats import as_text
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.utils.tally import with_spreads
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.tools.rollouts import Rollout

_SAMPLES_SHOWN = 8
_CHARACTERS_SHOWN = 500


def evaluate_completions(
    generation: Generation, sampler: PromptSampler, seeds: range, before_step: Callable[[], None] = lambda: None
) -> Evaluation:
    """Samples and scores a completion for each seed. Consecutive seeds take the prompts in turn."""
    if not seeds:
        return Evaluation([], {}, {})
    rows = [generation.evaluation[seed % len(generation.evaluation)] for seed in seeds]
    completions = generation.complete(sampler, rows, seeds[0], before_step=before_step)
    with waiting_for("the reward function"):
        rewards = generation.score(rows, completions)
    generation.reward.tally_parts(generation.reward.metrics)
    for completion in completions:
        if isinstance(completion, Rollout):
            completion.count_calls(generation.reward.metrics)
    scored = list(zip(rewards, completions, strict=True))
    outcomes = [EpisodeResult(reward, len(each.tokens), {}) for reward, each in scored if reward is not None]
    log_likelihood = sum(each.log_likelihood for each in completions) / sum(len(each.tokens) for each in completions)
    metrics = {
        "kl": statistics.fmean(completion.kl for completion in completions),
        "cut_share": statistics.fmean(not completion.has_ended for completion in completions),
        "empty_share": statistics.fmean(completion.is_empty for completion in completions),
        "perplexity": math.exp(min(-log_likelihood, 700)),
        **{f"distinct_{n}": distinct_share([completion.tokens for completion in completions], n) for n in (1, 2, 3)},
        **with_spreads(generation.reward.metrics.pop_means()),
    }
    samples = [
        f"{math.nan if reward is None else reward:8.3f}  {as_text(row['prompt'])[-_CHARACTERS_SHOWN:]!r} -> "
        f"{each.text[:_CHARACTERS_SHOWN]!r}"
        for (reward, each), row in zip(scored[:_SAMPLES_SHOWN], rows, strict=False)
    ]
    for column, values in generation.reward.extras.items():
        samples.append(f"{column!r}: {str(values[:_SAMPLES_SHOWN])[:_CHARACTERS_SHOWN]}")
    return Evaluation(
        outcomes, metrics, {"Eval/Samples": "\n".join(samples)}, generation.samples(rows, completions, rewards)
    )


def distinct_share(sequences: Sequence[Sequence[int]], n: int) -> float | None:
    """Distinct n-grams over all n-grams, across the sequences (Li et al. 2016)."""
    grams = [tuple(tokens[start : start + n]) for tokens in sequences for start in range(len(tokens) - n + 1)]
    return len(set(grams)) / len(grams) if grams else None
