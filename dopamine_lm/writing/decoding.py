"""The settings of sampling, and the one record of what was sampled."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import NonNegative, PositiveCount
from dopamine_lm.envs.actions import Reply
from dopamine_lm.envs.observations import Observation
from dopamine_lm.errors import UserError
from dopamine_lm.lm.chat_template import ChatTemplate
from dopamine_lm.lm.chats import Conversation, Message, Sampling, has_calls
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.reading import Reading


@configurable()
@dataclasses.dataclass
class Decoding:
    """How completions are sampled, in training and afterwards.

    Args:
        top_k: how many of the model's likeliest tokens are the actions. None, with Lora, is the whole vocabulary.
        temperature: divides the model's own logits. 0 takes the tuned policy's likeliest token.
        beta: a token's probability is the model's times exp(beta * Q). 0 is the untuned model, or ILQL's clone.
            'auto' is 10 for each reward unit, or 16 with twin Q-values. With Lora alone, 'auto' and None are the
            adapted model as it is.
        stop_strings: the first of these ends a completion, and is no part of it.
    """

    max_new_tokens: PositiveCount = 20
    top_k: PositiveCount | None = 40
    temperature: NonNegative = 1.0
    beta: float | Auto | None = "auto"
    stop_strings: Sequence[str] = ()

    def __post_init__(self) -> None:
        if "" in self.stop_strings:
            raise UserError("Decoding.stop_strings holds an empty string, which would end every completion at once.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The settings of one call of a Generator."""

    max_new_tokens: int
    temperature: float
    beta: float | Auto | None
    batch_size: int
    measures: bool = True  # whether the completions need their KL and log-likelihood
    for_replay: bool = False  # whether they keep all that replay stores. The prompts must then fit in an update.
    before_step: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, decoding: Decoding, batch_size: int, measures: bool = True) -> "Request":
        return cls(
            max_new_tokens=decoding.max_new_tokens,
            temperature=decoding.temperature,
            beta=decoding.beta,
            batch_size=batch_size,
            measures=measures,
        )


@dataclasses.dataclass(eq=False)
class Completion(Reply):
    """What a model wrote after a prompt, in one turn or in a dialogue. Tokenizing its text could give other tokens."""

    prompt: np.ndarray  # token ids
    truncated: bool = False  # whether the prompt was cut to fit
    tokens: list[int] = dataclasses.field(default_factory=list)
    logged: list[int] | None = None  # the tokens that someone else wrote, if the model is not to choose them
    has_ended: bool = False  # if not, it ran into Decoding.max_new_tokens
    stop: str = ""  # the stop string that ended it, if any
    sampling: Sampling = dataclasses.field(default_factory=Sampling)  # a client's own wishes
    separator: str = ""  # the space, if any, that joins the prompt to the text
    kl: float = 0.0  # to the untuned model, summed over the tokens
    log_likelihood: float = 0.0  # under the untuned model, over its whole vocabulary
    prefixes: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)  # the state before each token
    actions: list[int] = dataclasses.field(default_factory=list)  # with the top-k head: places among the candidates
    # In a dialogue, or with tools:
    message: Message = dataclasses.field(default_factory=dict)
    fault: str | None = None  # why a call in it cannot be read
    # With Lora, for replay:
    surprise: float = 0.0  # -log π, under the policy that wrote it
    prompt_summary: np.ndarray | None = None
    reading: Reading | None = None
    # From a critic of turns, in the rewards' own units:
    value: float | None = None  # of the conversation before this reply
    advantage: float = 0.0

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()

    def read_message(self, template: ChatTemplate, chat: Conversation) -> None:
        """Makes the message. The text loses its reasoning, and the whitespace around it."""
        message, said, self.fault = template.read_reply(chat, self.text)
        before_stop = said.removeprefix(said.rstrip())
        self.stop = (before_stop + self.stop).rstrip()
        self.text = said.rstrip() if chat.is_prefilled else said.strip()
        self.message = message if has_calls(message) else message | {"content": self.text}

    def as_read(self) -> Message:
        """Returns the message as the model reads it in later turns: with the stop string, which it wrote."""
        if has_calls(self.message):
            return self.message
        return self.message | {"content": self.message["content"] + self.stop}

    def as_sample(self, prompt: Observation, reward: float | None) -> dict[str, object]:
        sample = super().as_sample(prompt, reward) | {"kl": self.kl if self.logged is None else None}
        if reasoning := self.message.get("reasoning_content"):
            sample["reasoning"] = reasoning
        return sample | self.estimates()

    def estimates(self) -> dict[str, float]:
        return {} if self.value is None else {"value": self.value, "advantage": self.advantage}

    def add_to(self, tally: Tally) -> None:
        if self.logged is None:
            tally.add("train_cut_share", not self.has_ended)
            tally.add("train_empty_share", self.is_empty)
            tally.add("train_kl", self.kl)
