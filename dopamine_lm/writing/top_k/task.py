"""The task of a steered model. A state is a prompt and the tokens so far, and an action one of the likeliest next."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.memory import FrameStack, Memories, Memory, Recorder
from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Update
from dopamine_lm.networks.q_network import Layer
from dopamine_lm.offline.dataset import logs_of_the_run
from dopamine_lm.offline.implicit import ImplicitHead
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import ArrayStore, DictStore, Store
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.generator import padded_left
from dopamine_lm.writing.lora.network import Lora
from dopamine_lm.writing.task import PROMPTS, WritingNetwork, WritingTask, with_overrides
from dopamine_lm.writing.top_k.generator import TopKGenerator
from dopamine_lm.writing.top_k.network import Prefix, PrefixEncoder, TokenHead


@register_task
class TopKTask(WritingTask):
    """It learns on prompts only, and each token is an agent step."""

    generator: TopKGenerator

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        if settings.memory:
            raise UserError("DQNAgent.memory needs an environment with text observations. Set it to None.")
        head = ImplicitHead if settings.head is ImplicitHead else TokenHead
        super().__init__(spec, with_overrides(settings, encoder=PrefixEncoder, head=head, stack_size=1), Use.GENERATE)
        self.generator = TopKGenerator(self.model, self.network, self.decoding, settings.jit_compile)
        # With trainable layers, a state holds its prompt, padded to this length.
        self._prompt_length = None if self.transformer.frozen else 1

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return spec is PROMPTS and settings.encoder is not Lora

    def new_network(self) -> WritingNetwork:
        if self.decoding.top_k is None or self.decoding.beta is None:
            raise UserError("Decoding.top_k and Decoding.beta can be None only with generation/lora.gin.")
        self.num_actions = self.decoding.top_k
        if not self.transformer.frozen:
            blocks = self.transformer.trainable_layers or self.model.backbone.num_layers
            self.model.fit_in(Update(self.settings.batch_size, blocks, logit_copies=0))
        self._fit_new_tokens_to(logs_of_the_run.get(), joins_prompt=False)  # the head has an input for each token
        head: Callable[[int], Layer] = functools.partial(TokenHead, model=self.model)
        if self.settings.head is ImplicitHead:
            head = functools.partial(ImplicitHead, make_head=head)
        encoder = functools.partial(PrefixEncoder, self.transformer)
        network = WritingNetwork(encoder, head, self.num_actions, self.settings.seed, _as_prefix)
        if isinstance(network.head, ImplicitHead) and network.head.beta:
            report_ignored("ImplicitHead", ["beta"], "on tokens, Decoding.beta weighs the values")
        return network

    def new_store(self) -> Store:
        return DictStore({name: ArrayStore(array) for name, array in self._blank().items()})

    def new_memory(self) -> Memory:
        return FrameStack((self._blank(),), np.ones(self.num_actions, bool))

    def new_recorder(self, replay: Replay, clip_rewards: bool, novelty_bonus: float = 0.0) -> Recorder:
        return TokenRecorder(replay, Memories(self.new_memory, self.caches), clip_rewards, self._prompt_length)

    def steps_in(self, completion: Completion) -> int:
        return len(completion.tokens)

    @property
    def most_steps_in_a_turn(self) -> int:
        return self.decoding.max_new_tokens

    def expect_prompts(self, longest: Callable[[], int]) -> None:
        if self._prompt_length is not None:
            self._prompt_length = longest()

    def _blank(self) -> dict[str, np.ndarray]:
        if self._prompt_length is None:
            context = np.zeros(2 * self.model.backbone.width, np.float32)
        else:
            context = np.zeros(self._prompt_length, np.int32)
        return Prefix(
            completion=np.zeros(self.decoding.max_new_tokens, np.int32),
            candidates=np.zeros(self.num_actions, np.int32),
            log_prior=np.zeros(self.num_actions, np.float32),
            context=context,
        )._asdict()


class TokenRecorder(Recorder):
    """Writes a step for each token. With a `prompt_length`, a state's context is its prompt."""

    def __init__(self, replay: Replay, memories: Memories, clip_rewards: bool, prompt_length: int | None) -> None:
        super().__init__(replay, memories, clip_rewards)
        self._prompt_length = prompt_length

    def add(self, lane: int, action: Action, step: TimeStep) -> None:
        """Records a completion as a whole episode, whose last token gets the step's reward."""
        assert isinstance(action, Completion)
        self.add_turns([action], [step.reward])

    def add_turns(self, turns: Sequence[Completion], rewards: Sequence[float]) -> None:
        """Records an episode of these turns: a step before each token, and one at the end.

        A cut dialogue has one turn more than rewards. It ends in the state before that turn, which keeps its value.
        """
        steps = []
        earned = 0.0
        for turn, reward in itertools.zip_longest(turns, rewards):
            for prefix in turn.prefixes:
                if self._prompt_length is not None:
                    prefix = prefix | {"context": padded_left(turn.prompt, self._prompt_length)}
                steps.append(TimeStep(prefix, reward=earned))
                earned = 0.0
            earned = reward
        if len(turns) == len(rewards):
            steps.append(steps[-1]._replace(reward=earned, terminal=True))  # its state is never valued
        steps[-1] = steps[-1]._replace(last=True)
        actions = [action for turn in turns[: len(rewards)] for action in turn.actions]
        self.begin(0, steps[0])
        for action, step in zip(actions, steps[1:], strict=True):
            super().add(0, max(action, 0), step)  # -1 is a held-out token that is no candidate


def _as_prefix(states: dict[str, np.ndarray]) -> Prefix:
    return Prefix(**{name: stack[:, 0] for name, stack in states.items()})
