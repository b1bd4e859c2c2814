"""A tuned language model that writes completions."""

import secrets
from collections.abc import Iterable

from dopamine_lm.acting.decoding import TokenSampler
from dopamine_lm.config.values import Count, checked
from dopamine_lm.errors import warn


class TunedModel:
    def __init__(self, sampler: TokenSampler) -> None:
        self._sampler = sampler

    def generate(self, prompts: str | Iterable[str], beta: float | None = None, seed: int | None = None) -> list[str]:
        """Returns a completion for each prompt, without the prompt.

        Args:
            beta: the strength of the tuning. None is the run's own, and 0 the untuned model.
            seed: with one, a prompt's completion depends on no other prompt. A repeated prompt gets new ones.
        """
        prompts = [prompts] if isinstance(prompts, str) else [checked("A prompt", str, each) for each in prompts]
        seed = secrets.randbits(63) if seed is None else checked("seed", Count, seed)
        completions = self._sampler.complete(prompts, seed, checked("beta", float | None, beta))
        if cut := sum(completion.truncated for completion in completions):
            warn(f"{cut} prompts lost their beginning, to fit in {self._sampler.model.max_prompt_tokens} tokens.")
        return [completion.text for completion in completions]
