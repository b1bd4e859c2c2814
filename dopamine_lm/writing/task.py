"""What the two ways to tune a language model share: its settings, its lengths, and a generator that writes."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from dopamine_lm.config import parts, state
from dopamine_lm.config.binding import inherit
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.policy import EPSILON_GREEDY_SETTINGS
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.spec import CHATS, EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.learning.learner import Learner
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.q_network import Outputs, QNetwork
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.offline.dataset import Dataset, logs_of_the_run
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import States
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.writing.chat_defaults import set_chat_defaults
from dopamine_lm.writing.decoding import Completion, Decoding
from dopamine_lm.writing.generator import Generator
from dopamine_lm.writing.health import checks_of_dialogues, checks_of_prompts
from dopamine_lm.writing.logged_replies import new_tokens_for

# The spaces of a run on prompts. An episode is a dialogue that ends at once: a prompt, a completion, and a reward.
PROMPTS = EnvSpec({"kind": "text"}, num_actions=0, first_action=0, writes_actions=True)

_MAX_NEW_TOKENS = "Decoding.max_new_tokens"
_NEW_TOKENS_OF_A_SERVER = 256
_AUTOMATIC_BETA = 10.0


class WritingNetwork(QNetwork):
    """Its encoder hands the head a named tuple of tensors, in place of [B, F] features."""

    def tilt(self, beta: float | Auto | None) -> float:
        """Returns the factor on the head's own outputs, which are in reward units, that gives exp(beta * Q)."""
        if beta == "auto":
            return getattr(self.head, "automatic_beta", _AUTOMATIC_BETA)
        return (beta or 0.0) * self.scaling.rewards.unit

    def _head_inputs(self, states: States, seed: tf.Tensor | None, training: bool) -> tuple[tf.Tensor, Outputs]:
        return self.encoder(self._preprocess(states), training=training), {}


class WritingTask(Task):
    """A language model writes the actions. TransformerEncoder's settings name it, and Decoding's say how it samples."""

    network: WritingNetwork
    generator: Generator
    supports = frozenset(["longest_random_repeat"])  # which it reports as having no effect
    is_pretrained = True
    logs_samples = True
    logs_transcripts = True
    uses_exploration = False
    updates_while_stepping = False  # writing changes nothing, so after a failure the same replies are written

    def __init__(self, spec: EnvSpec, settings: TaskSettings, use: Use) -> None:
        self.in_dialogue = spec is not PROMPTS
        if spec is CHATS:
            raise_new_tokens(_NEW_TOKENS_OF_A_SERVER)
        set_chat_defaults(logs_of_the_run.get())
        self.decoding = _decoding()
        self.transformer = TransformerEncoder(use=use)
        self.model = LanguageModel(self.transformer.backbone, self.decoding.max_new_tokens)
        vocabulary_size = self.model.backbone.vocabulary_size
        if (self.decoding.top_k or 0) > vocabulary_size:
            raise UserError(f"Decoding.top_k is {self.decoding.top_k}, and the model has {vocabulary_size} tokens.")
        unused = (*EPSILON_GREEDY_SETTINGS, "epsilon_eval", "temperature", "exploration", "image_format")
        report_ignored("DQNAgent", unused, "a language model samples by Decoding")
        super().__init__(spec, settings)
        self.stored_spec = spec if self.in_dialogue else None
        self.pays_once = not self.in_dialogue
        self.checks = checks_of_dialogues() if self.in_dialogue else checks_of_prompts()

    @abc.abstractmethod
    def steps_in(self, completion: Completion) -> int:
        """Returns how many agent steps a completion counts as."""

    @property
    @abc.abstractmethod
    def most_steps_in_a_turn(self) -> int:
        """The most that `steps_in` returns."""

    def expect_prompts(self, longest: Callable[[], int]) -> None:
        """Hears, before any replay is made, how to find the padded length of the longest training prompt."""
        return None

    def metrics(self, learner: Learner, replay: Replay) -> Metrics:
        return {}

    def _fit_new_tokens_to(self, logs: Dataset | None, joins_prompt: bool) -> int:
        """Raises the default of Decoding.max_new_tokens to fit the logs.

        Returns the length of their longest reply if the user has bound fewer tokens, and otherwise 0.

        Args:
            joins_prompt: whether a completion is tokenized together with its plain prompt.
        """
        if logs is None or _MAX_NEW_TOKENS in state.resumed:  # a stored run keeps its own
            return 0
        wanted = new_tokens_for(logs.kept_episodes(), self.model, self.decoding, self.in_dialogue, joins_prompt)
        if wanted is None:
            return 0
        _set_default_new_tokens(wanted.room)
        self.decoding = Decoding()
        self.model.new_tokens = self.decoding.max_new_tokens
        return wanted.longest_reply if self.decoding.max_new_tokens < wanted.room else 0


def with_overrides(settings: TaskSettings, **overrides: Any) -> TaskSettings:
    """Returns the settings with those that a task decides by itself, which config.gin then records."""
    for name, value in overrides.items():
        parts.override("DQNAgent", name, value)
    return dataclasses.replace(settings, **overrides)


def raise_new_tokens(count: int) -> None:
    """Raises the default of Decoding.max_new_tokens, because the configs' own would cut the shortest tool call."""
    if _MAX_NEW_TOKENS not in state.resumed:
        _set_default_new_tokens(count)


def _decoding() -> Decoding:
    """By default, replies are as long as in the run that this one continues or starts from. Its logs may have said."""
    if _MAX_NEW_TOKENS in state.resumed:
        _set_default_new_tokens(int(state.resumed[_MAX_NEW_TOKENS]))
    elif _MAX_NEW_TOKENS in state.started_from:
        _set_default_new_tokens(max(int(state.started_from[_MAX_NEW_TOKENS]), Decoding().max_new_tokens))
    return Decoding()


def _set_default_new_tokens(count: int) -> None:
    """Replaces the default and a shipped config's Decoding.max_new_tokens. A value that the user bound stays."""
    with gin.unlock_config():
        inherit({_MAX_NEW_TOKENS: str(count)}, "the run's data")
