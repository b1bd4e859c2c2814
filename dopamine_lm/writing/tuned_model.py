"""A tuned language model that writes completions."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from dopamine_lm.config.values import Count, NonNegative, PositiveCount, checked
from dopamine_lm.lm.chats import is_message, read_prompt
from dopamine_lm.utils.padding import bucket
from dopamine_lm.writing.decoding import Sampler


class TunedModel:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def generate(
        self,
        prompts: str | Iterable[Any],
        beta: float | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
    ) -> list[str]:
        """Returns a completion for each prompt, without the prompt. What is None is the run's own setting.

        Args:
            prompts: each a string, a list of messages, or a dict whose "prompt" is either. Or one prompt.
            beta: the strength of the tuning, where 0 is the untuned model.
            seed: with one, a prompt's random draws depend on no other prompt. A repeated prompt gets new ones.
            temperature: 0 is greedy.
        """
        given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        given = [given] if given and all(map(is_message, given)) else given
        given = [each.get("prompt", each) if isinstance(each, Mapping) else each for each in given]
        completions = self._sampler.complete(
            [read_prompt("A prompt", each) for each in given],
            secrets.randbits(63) if seed is None else checked("seed", Count, seed),
            beta=checked("beta", float | None, beta),
            temperature=checked("temperature", NonNegative | None, temperature),
            max_new_tokens=checked("max_new_tokens", PositiveCount | None, max_new_tokens),
            batch_size=min(self._sampler.batch_size, bucket(len(given), 1)),
            measures=False,
        )
        return [completion.text for completion in completions]
