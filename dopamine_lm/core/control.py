"""The task with numbered actions, whose state is a stack of observations: arrays, images, or a dict of such entries."""

import inspect
from collections.abc import Callable

import numpy as np

from dopamine_lm.config import parts
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.inputs import ArrayInput, DictInput, Input, JoinedInput, input_for
from dopamine_lm.core.memory import FrameStack, Memory
from dopamine_lm.core.task import Task, TaskSettings, register_task
from dopamine_lm.envs.observations import shape_of
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.dict_encoder import DictEncoder
from dopamine_lm.networks.encoders import ArrayEncoder
from dopamine_lm.networks.q_network import Layer, QNetwork, reads_text
from dopamine_lm.replay.stores import States, Store


@register_task
class ControlTask(Task):
    """CartPole, Atari and their like. Its `input` takes an observation through replay to the encoder.

    For CartPole, the store is an `ArrayStore`, whose batches are [B, stack, 4]. `preprocess` standardizes them, and the
    encoder is an `MLP`. For Atari, they are a `FrameStore` of compressed screens, and a `NatureCNN`.
    """

    observations_path: tuple[str, ...] = ()  # where a row of replay holds the observation

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        self._check(spec, settings)
        self.input, self._encoder = _input_and_encoder(spec, settings)
        super().__init__(spec, settings)
        self.input = self.input.for_encoder(self.network.encoder)
        for path, scale in self.input.scales().items():
            self.network.scaling.observations[(*self.observations_path, *path)] = scale
        self.caches = self.input.caches()
        self.logs_transcripts = bool(self.caches)
        self._blank_stack = (self.input.new_store().blank,) * settings.stack_size
        self._all_allowed = np.ones(spec.num_actions, bool)

        arrays = self.input.blank_arrays()
        self.supports = frozenset(["longest_random_repeat"])
        if any(array.dtype == np.uint8 for array in arrays):
            self.supports |= {"augmentation"}
        if not any(array.ndim == 3 for array in arrays):
            report_ignored("DQNAgent", ["image_format"], "the observations hold no image with channels")

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return spec.num_actions > 0

    def new_network(self) -> QNetwork:
        return QNetwork(self._encoder, self.settings.head, self.num_actions, self.settings.seed, self._preprocess)

    def new_store(self) -> Store:
        return self.input.new_store()

    def new_memory(self) -> Memory:
        encode = self.input.encode if self.input.needs_encoding else None
        return FrameStack(self._blank_stack, self._all_allowed, encode)

    def _preprocess(self, states: States) -> States:
        return self.input.preprocess(states)  # the input is final only once the encoder is made

    def _check(self, spec: EnvSpec, settings: TaskSettings) -> None:
        if settings.memory:
            raise UserError(
                "DQNAgent.memory needs text observations, unless it is @RecurrentMemory or @TransformerMemory, or a "
                "task of your own accepts it. Or use DQNAgent.stack_size."
            )


def _input_and_encoder(spec: EnvSpec, settings: TaskSettings) -> tuple[Input, Callable[[], Layer]]:
    """An array gets the user's encoder, or its default one. All the rest here is for Dict observations."""
    whole = input_for(spec.layout, settings.image_format, settings.scale_observations)
    encoder = settings.encoder
    if encoder is None:
        parts.record("DQNAgent", "encoder", whole.default_encoder())
        return whole, whole.default_encoder()
    kind = getattr(encoder, "func", encoder)  # what a partial makes
    joins_entries = inspect.isclass(kind) and issubclass(kind, DictEncoder)
    if not isinstance(whole, DictInput):
        if joins_entries:
            raise UserError("DictEncoder needs a Dict or Tuple with an image or a text. Set DQNAgent.encoder = None.")
        return whole, encoder
    if joins_entries:
        return whole, whole.encoder_with({}, joiner=encoder)
    names = _entries_read_by(encoder, whole)
    if names:
        return whole, whole.encoder_with(dict.fromkeys(names, encoder))
    if names is None and all(isinstance(entry, ArrayInput) for entry in whole.entries.values()):
        return JoinedInput(shape_of(spec.layout)[0]), encoder
    example = f"{{{next(iter(whole.entries))!r}: @Name}}"
    raise UserError(
        f"DQNAgent.encoder cannot read observations with the entries {', '.join(whole.entries)}. Set it to None, and "
        f"give an entry its own encoder with DictEncoder.encoders = {example}."
    )


def _entries_read_by(encoder: Callable[[], Layer], whole: DictInput) -> list[str] | None:
    """Returns the entries that this encoder reads, or None for a user's encoder of arrays."""
    kind = getattr(encoder, "func", encoder)
    arrays = {name: entry for name, entry in whole.entries.items() if isinstance(entry, ArrayInput)}
    images = [name for name, entry in arrays.items() if entry.is_image]
    if hasattr(kind, "input_for") and not reads_text(encoder()):  # it depends on the model
        return images
    if hasattr(kind, "prepare"):
        return [name for name in whole.entries if name not in arrays]
    if not (inspect.isclass(kind) and issubclass(kind, ArrayEncoder)):
        return None
    vectors = [name for name in arrays if name not in images]
    return images if kind.reads_images else vectors or images
