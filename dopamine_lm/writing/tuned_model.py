"""What `tune` and `load_policy` return for a run on prompts."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dopamine_lm.config.values import Count, NonNegative, PositiveCount, checked
from dopamine_lm.errors import WarnOnce
from dopamine_lm.lm.chats import Prompt, as_conversation, is_message, read_prompt
from dopamine_lm.utils.padding import bucket
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.tools.rollouts import MOST_ROUNDS, TIMEOUT, ToolUse


class TunedModel:
    """A model that completes prompts. `had_tools` says whether it was offered any in training."""

    hides_variables = True  # from a part that holds it: they never change

    def __init__(self, sampler: PromptSampler, had_tools: bool = False) -> None:
        self._sampler = sampler
        self._had_tools = had_tools
        self._warn_once = WarnOnce()

    def generate(
        self,
        prompts: str | Iterable[Any],
        beta: float | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        tools: Sequence[Callable[..., Any]] = (),
    ) -> list[str]:
        """Returns a completion for each prompt, without the prompt. What is None is the run's own setting.

        Args:
            prompts: each a string, a list of messages, or a dict whose "prompt" is either. Or one prompt.
            beta: the strength of the tuning, where 0 is the untuned model.
            seed: with one, a prompt's random draws depend on no other prompt. A repeated prompt gets new ones.
            temperature: 0 is greedy.
            tools: functions that the model may call. Its last reply is then the completion.
        """
        given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        given = [given] if given and all(map(is_message, given)) else given
        read = list(map(_read, given))
        seed = secrets.randbits(63) if seed is None else checked("seed", Count, seed)
        changes = {
            "beta": checked("beta", float | None, beta),
            "temperature": checked("temperature", NonNegative | None, temperature),
            "max_new_tokens": checked("max_new_tokens", PositiveCount | None, max_new_tokens),
            "batch_size": min(self._sampler.batch_size, bucket(len(given), 1)),
            "measures": False,
        }
        completions: Sequence[Completion]
        if tools:
            rows = [{"prompt": as_conversation(prompt)} for prompt in read]
            completions = ToolUse(tools, None, MOST_ROUNDS, TIMEOUT).play(self._sampler, rows, seed, **changes)
        else:
            if self._had_tools and not all(as_conversation(prompt).tools for prompt in read):
                self._warn_once("The model was tuned with tools, and is offered none. In Python, pass tools=[...].")
            completions = self._sampler.complete(read, seed, **changes)
        return [completion.text for completion in completions]


def _read(given: Any) -> Prompt:
    if isinstance(given, Mapping):
        return read_prompt("A prompt", given.get("prompt", given), given)
    return read_prompt("A prompt", given)
