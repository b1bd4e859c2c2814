"""The task of a model with LoRA. A step is a whole turn, and one turn is a dialogue that ends at once."""

import functools

from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.memory import Memories, Recorder
from dopamine_lm.core.policy import Policy
from dopamine_lm.core.starting import EarlierRun
from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.core.watchers import Measure
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, warn
from dopamine_lm.learning.losses import Loss, QLearningLoss
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Update
from dopamine_lm.offline.dataset import logs_of_the_run
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Store
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.lora import starting
from dopamine_lm.writing.lora.conversation import Dialogue, DialogueMemory, TurnRecorder
from dopamine_lm.writing.lora.critic import TokenCritic
from dopamine_lm.writing.lora.generator import LoraGenerator
from dopamine_lm.writing.lora.losses import PathConsistencyLoss, SupervisedLoss
from dopamine_lm.writing.lora.network import Lora, TurnHead, TurnNetwork
from dopamine_lm.writing.lora.policy import DialoguePolicy, ReplyCheck
from dopamine_lm.writing.lora.store import TurnStore
from dopamine_lm.writing.lora.turn_critic import ActorCritic, TurnCritic
from dopamine_lm.writing.task import PROMPTS, WritingTask, with_overrides

_LOGIT_COPIES = 3  # the logits, their softmax and their gradient
_LOGIT_COPIES_WITH_CRITIC = 9  # each twin has as many


@register_task
class TurnTask(WritingTask):
    """Replay keeps a prompt and its reply together as a state, whose only action is that reply."""

    network: TurnNetwork
    most_steps_in_a_turn = 1

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        if spec is PROMPTS and settings.head is not TurnCritic:
            settings = _for_one_turn(settings)
        if settings.memory or settings.stack_size > 1:
            raise UserError("A language model reads its own context. Set DQNAgent.memory to None, and stack_size to 1.")
        if settings.head not in (TurnHead, TurnCritic, TokenCritic):
            raise UserError(
                "With Lora, DQNAgent.head must be @TurnHead, @TurnCritic or @TokenCritic. Begin with a config in "
                "dialogue/."
            )
        self._has_critic = settings.head is TokenCritic
        super().__init__(spec, settings, Use.ADAPT)
        self.num_actions = 1
        self.chat_model = self.model.backbone.name
        logit_copies = _LOGIT_COPIES_WITH_CRITIC if self._has_critic else _LOGIT_COPIES
        self.model.fit_in(Update(settings.batch_size, self.network.encoder.num_blocks, logit_copies))
        if longest := self._fit_new_tokens_to(logs_of_the_run.get(), joins_prompt=not self.in_dialogue):
            warn(
                f"Decoding.max_new_tokens is {self.decoding.max_new_tokens}, and the logs have replies of {longest} "
                "tokens. Unbound, it fits them."
            )
        self.activations = 2 * self.decoding.max_new_tokens * self.model.backbone.vocabulary_size  # with the gradient
        self.generator = LoraGenerator(self.model, self.network, self.decoding, self.in_dialogue)
        self._max_turns = Dialogue().max_turns if self.in_dialogue else None

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        return settings.encoder is Lora

    def new_network(self) -> TurnNetwork:
        if not self.transformer.frozen:
            raise UserError(
                "With Lora, only the adapters learn. Set Lora.blocks, not TransformerEncoder.trainable_layers."
            )
        starting.make_room_for_start(self.model.backbone.num_layers)
        encoder = functools.partial(Lora, self.model, self.settings.jit_compile, self._has_critic)
        if self.settings.head is TurnCritic:
            report_ignored("Lora", ["kl_weight"], "with a TurnCritic, the policy clones its best turns")
            return ActorCritic(encoder, self.settings.seed, self.settings.jit_compile)
        if not self._has_critic:
            return TurnNetwork(encoder, TurnHead, self.settings.seed)
        report_ignored("Lora", ["kl_weight"], "with a TokenCritic, Decoding.beta weighs the values")
        return TurnNetwork(encoder, functools.partial(TokenCritic, model=self.model), self.settings.seed)

    def new_store(self) -> Store:
        return TurnStore()

    def new_memory(self) -> DialogueMemory:
        return DialogueMemory(self.model, self._max_turns)

    def new_policy(self) -> Policy:
        return DialoguePolicy(self)

    def new_recorder(self, replay: Replay, clip_rewards: bool, novelty_bonus: float = 0.0) -> Recorder:
        return TurnRecorder(replay, Memories(self.new_memory, self.caches), clip_rewards)

    def new_measure(self, gamma: float, clip_rewards: bool) -> Measure:
        return ReplyCheck(gamma, clip_rewards)

    def steps_in(self, completion: Completion) -> int:
        return 1

    def require_loss(self, loss: Loss) -> None:
        if getattr(loss, "compares_actions", False):
            raise UserError(
                f"{type(loss).__name__} cannot train Lora. Begin with generation/lora.gin, or a config in dialogue/."
            )
        if self.in_dialogue and isinstance(loss, PathConsistencyLoss):
            raise UserError("PathConsistencyLoss is for one turn. In an environment, use dialogue/online.gin's loss.")

    def start_from(self, earlier: EarlierRun, learns_values: bool) -> None:
        """Takes the adapters alone, which become the reference too."""
        starting.start_from(self.network.encoder, earlier)


def _for_one_turn(settings: TaskSettings) -> TaskSettings:
    """With one turn there is nothing to bootstrap from. Where no loss is bound, the data decides."""
    unused = ["gamma", "update_horizon", "target_update_period", "target_update_rate"]
    report_ignored("DQNAgent", unused, "with Lora, an episode is one step")
    settings = with_overrides(settings, head=TurnHead, stack_size=1)
    if settings.loss is not QLearningLoss:
        return settings
    logs = logs_of_the_run.get()
    return with_overrides(settings, loss=PathConsistencyLoss if logs is None or logs.has_rewards else SupervisedLoss)
