"""How text enters an agent: as a plain observation, or as a game with a memory and listed actions."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dopamine_lm.config import parts
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.control import ControlTask
from dopamine_lm.core.inputs import Input
from dopamine_lm.core.memory import Cache, Memories, Memory, Recorder
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.task import Task, TaskSettings, register_task
from dopamine_lm.envs.actions import ListedActions
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.networks.attention import TransformerMemory
from dopamine_lm.networks.q_network import Layer, QNetwork, reads_text
from dopamine_lm.networks.recurrent import RecurrentMemory
from dopamine_lm.networks.scaling import Auto, in_units
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Store
from dopamine_lm.text.cache import EncodedText, StepCache, TextCache
from dopamine_lm.text.cross import CrossEncoder
from dopamine_lm.text.memory import NoveltyRecorder, TextHistory, TextMemory
from dopamine_lm.text.network import TextQNetwork
from dopamine_lm.text.states import TextStates
from dopamine_lm.text.stores import TextStateStore, TextStore
from dopamine_lm.text.transformer import TransformerEncoder


class TextInput(Input):
    """A text is encoded once, before replay. Of a stack, only the newest text is read."""

    def default_encoder(self) -> Callable[..., Layer]:
        return TransformerEncoder

    def fit_to(self, encoder: Layer) -> None:
        if isinstance(encoder, CrossEncoder):
            raise UserError("CrossEncoder needs text actions, or DQNAgent.memory = @TextMemory.")
        self._texts = _cache_for(encoder)

    def encode(self, observation: str) -> EncodedText:
        return self._texts[observation]

    def new_store(self) -> Store:
        return TextStore(self._texts)

    def preprocess(self, states: tf.Tensor) -> tf.Tensor:
        return states[:, -1]

    def caches(self, entry: str | None = None) -> Sequence[Cache]:
        def texts_of(step: TimeStep) -> list[str]:
            return [step.observation if entry is None else step.observation[entry]]

        return [StepCache(self._texts, texts_of, entry)]


@register_task
class TextControlTask(ControlTask):
    """Numbered actions, chosen from the newest text alone."""

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return spec.num_actions > 0 and spec.layout["kind"] == "text" and not settings.memory

    def _check(self, spec: EnvSpec, settings: TaskSettings) -> None:
        _require_no_stack(settings)


@register_task
class TextGameTask(Task):
    """The state is a memory of the episode, and the actions are read as text."""

    logs_transcripts = True

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        _require_no_stack(settings)
        self._memory = parts.instance(settings.memory or TextMemory, "DQNAgent.memory", "repeat_penalty")
        report_ignored("DQNAgent", ["image_format"], "the observations are text")
        super().__init__(spec, settings)
        encoder = self.network.encoder
        self._texts = _cache_for(encoder)
        self._action_texts = encoder.read_together if isinstance(encoder, CrossEncoder) else None
        self.caches = [StepCache(self._texts, self._texts_of)]
        self.supports = frozenset(["longest_random_repeat" if spec.num_actions else "novelty_bonus"])
        blank = self.new_memory()
        blank.see(TimeStep("", valid_actions=()))
        self._blank_state = blank.stack[-1]

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        if spec.layout["kind"] != "text" or isinstance(settings.memory, RecurrentMemory | TransformerMemory):
            return False
        return isinstance(spec.actions, ListedActions) or (spec.num_actions > 0 and bool(settings.memory))

    def new_network(self) -> QNetwork:
        if self.settings.encoder is None:
            parts.record("DQNAgent", "encoder", TransformerEncoder)
        return TextQNetwork(self.settings.encoder or TransformerEncoder, self.settings.head, self.settings.seed)

    def new_store(self) -> TextStateStore:
        return TextStateStore(self._texts, self._blank_state, self.num_actions)

    def new_memory(self) -> Memory:
        return TextHistory(self._texts, self._memory.length, self.num_actions, self._action_texts)

    def new_policy(self) -> Policy:
        return TextPolicy(self, self._memory.repeat_penalty)

    def new_recorder(self, replay: Replay, clip_rewards: bool, novelty_bonus: float = 0.0) -> Recorder:
        if not novelty_bonus:
            return super().new_recorder(replay, clip_rewards)
        return NoveltyRecorder(replay, Memories(self.new_memory, self.caches), clip_rewards, novelty_bonus)

    def _texts_of(self, step: TimeStep) -> list[str]:
        """A CrossEncoder reads an action together with the state, so it has no use for the action alone."""
        actions = () if self._action_texts else step.valid_actions or ()
        return [str(step.observation), *actions]


class TextPolicy(Policy):
    """Chooses among offers of any length, and pays a penalty for each action that it repeats at the same sight."""

    def __init__(self, task: TextGameTask, repeat_penalty: float | Auto) -> None:
        store = task.new_store()
        super().__init__(task.network, store, task.settings.jit_compile)
        self._offer_width = store.offer_width
        self._has_numbered_actions = task.num_actions > 0
        self._repeat_penalty = repeat_penalty

    def penalties(self, states: TextStates) -> np.ndarray | float:
        if not self._repeat_penalty:
            return 0.0
        return in_units(self._repeat_penalty, 0.1, self.network.scaling.rewards.unit) * states.tried[..., 1]

    def _allowed(self, memories: Sequence[Memory]) -> np.ndarray:
        if self._has_numbered_actions:
            return super()._allowed(memories)
        lengths = [len(memory.allowed) for memory in memories]
        return np.arange(self._offer_width(lengths)) < np.array(lengths)[:, None]


def _cache_for(encoder: Layer) -> TextCache:
    if not reads_text(encoder):
        raise UserError(
            f"The observations are text, which {getattr(encoder, 'description', type(encoder).__name__)} cannot read. "
            "Set DQNAgent.encoder to @TransformerEncoder, with a model that reads text."
        )
    is_batched = getattr(encoder, "prepares_in_batches", False)
    return TextCache(encoder.prepare, encoder.prepare_all if is_batched else None)


def _require_no_stack(settings: TaskSettings) -> None:
    if settings.stack_size > 1:
        raise UserError(
            f"DQNAgent.stack_size is {settings.stack_size}, and texts cannot be stacked. "
            "Set it to 1, and DQNAgent.memory to @TextMemory."
        )
