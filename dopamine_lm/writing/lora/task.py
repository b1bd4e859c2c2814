"""The task of a model with LoRA. A step is a whole turn, and one turn is a dialogue that ends at once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import numpy as np

from dopamine_lm.config.settings import effective, report_ignored
from dopamine_lm.core.memory import Memories, Memory, Recorder
from dopamine_lm.core.policy import Exploration, Options, Policy
from dopamine_lm.core.starting import EarlierRun
from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.core.watchers import Decision, Measure, ValueCheck
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, located, warn
from dopamine_lm.learning.losses import Loss, QLearningLoss
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import LESS_TEXT, Update
from dopamine_lm.offline.dataset import logs_of_the_run
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import Store
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import bucket
from dopamine_lm.utils.tally import Tally
from dopamine_lm.writing.decoding import Completion, Request
from dopamine_lm.writing.logged_replies import LoggedReply, lost_ends_message
from dopamine_lm.writing.lora.conversation import Conversation, Dialogue, TurnRecorder
from dopamine_lm.writing.lora.critic import TokenCritic
from dopamine_lm.writing.lora.generator import LoraGenerator
from dopamine_lm.writing.lora.losses import PathConsistencyLoss, SupervisedLoss
from dopamine_lm.writing.lora.network import Lora, TurnHead, TurnNetwork, saved_adapters
from dopamine_lm.writing.lora.store import TurnStore
from dopamine_lm.writing.lora.turn_critic import ActorCritic, Summaries, TurnCritic
from dopamine_lm.writing.reading import Reading
from dopamine_lm.writing.task import PROMPTS, WritingTask, with_overrides

_LOGIT_COPIES = 3  # the logits, their softmax and their gradient
_LOGIT_COPIES_WITH_CRITIC = 9  # each twin has as many


@register_task
class TurnTask(WritingTask):
    """Replay keeps a prompt and its reply together as a state, whose only action is that reply."""

    network: TurnNetwork
    most_steps_in_a_turn = 1

    def __init__(self, spec: EnvSpec, settings: TaskSettings) -> None:
        if spec is PROMPTS:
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

    def new_memory(self) -> Conversation:
        return Conversation(self.model, self._max_turns)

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
        then = earlier.manifest["settings"]
        name = "TransformerEncoder.model_name"
        revision = "TransformerEncoder.revision"
        adapters = saved_adapters(earlier.weights)
        with located(f"Runner.init_from, {earlier.path}"):
            if not adapters:
                raise UserError("that run has no LoRA adapters. Runs of generation/lora.gin have")
            if then[revision] != effective()[revision]:
                raise UserError(
                    f"its adapters are for {then[name]} at {then[revision]}. Bind that {name} and {revision}"
                )
            self.network.encoder.start_from(adapters)


class DialoguePolicy(Policy):
    """Writes a reply to each conversation. Sampling is all the exploration there is."""

    acts_on_every_step = False

    def __init__(self, task: TurnTask) -> None:
        super().__init__(task.network, task.new_store(), task.settings.jit_compile)
        self._task = task

    def options(self, memories: Sequence[Memory], step: int = 0, noise_seed: int | None = None) -> Options:
        raise UserError("This policy writes its actions, so it has no list of Q-values. Call act.")

    def act(
        self,
        memories: Sequence[Memory],
        exploration: Exploration,
        rng: np.random.Generator,
        step: int = 0,
        noise_seed: int | None = None,
    ) -> list[Completion]:
        if noise_seed is None:
            return self._reply(memories, [rng] * len(memories), measures=False)
        # Training's generator is left alone, so that a step whose partner fails is taken again with the same draws.
        rngs = [np.random.default_rng([noise_seed, step, lane]) for lane in range(len(memories))]
        return self._reply(memories, rngs, measures=True)

    def act_apart(
        self, memories: Sequence[Memory], exploration: Exploration, rngs: Sequence[np.random.Generator | None]
    ) -> tuple[list[Completion], Options]:
        no_values = np.zeros((len(memories), 0))
        return self._reply(memories, rngs, measures=False), Options(no_values.astype(bool), 0, lambda name: no_values)

    def padded(self, memories: list[Memory]) -> list[Memory]:
        return memories  # the generator pads its own batch

    def adopt(self, memory: Memory, action: int | str) -> Completion:
        conversation = cast(Conversation, memory)
        model = self._task.model
        reply = LoggedReply.of(model, conversation.prompt, str(action), self._task.generator.endings.closing_tokens())
        room = model.room_for_completion(len(conversation.tokens))
        tokens, is_cut = reply.within(room, self._task.decoding.max_new_tokens)
        if is_cut:
            model.warn_once(lost_ends_message(model, "Long logged replies"))
        return Completion(conversation.tokens, text=str(action), tokens=tokens, logged=tokens)

    def _reply(
        self, memories: Sequence[Memory], rngs: Sequence[np.random.Generator | None], measures: bool
    ) -> list[Completion]:
        task = self._task
        replies = [Completion(cast(Conversation, memory).tokens) for memory in memories]
        wanted = [reply for reply, rng in zip(replies, rngs, strict=True) if rng is not None]
        their_rngs = [rng for rng in rngs if rng is not None]
        rows = task.model.rows_at_once(max(len(reply.prompt) for reply in wanted), len(memories))
        has_critic = isinstance(task.network, ActorCritic)  # which reads what replay would get
        request = dataclasses.replace(Request.of(task.decoding, rows, measures), for_replay=measures or has_critic)
        with reporting_exhaustion(LESS_TEXT):
            for start in range(0, len(wanted), rows):
                task.generator.write(wanted[start : start + rows], their_rngs[start : start + rows], request)
        limit = task.spec.longest_action
        for reply in wanted:
            text = reply.text.strip()
            if len(text) > limit:
                task.model.warn_once(f"Replies are cut to {limit} characters, the action space's max_length.")
            reply.text = text[:limit]
        self._add_estimates(wanted)
        return replies

    def _add_estimates(self, replies: list[Completion]) -> None:
        network = self._task.network
        if not isinstance(network, ActorCritic):
            return
        summaries = np.array([cast(Reading, reply.reading).summary for reply in replies])
        padded = np.resize(summaries, (bucket(len(replies), 16), *summaries.shape[1:]))
        values, advantages = network.estimate(Summaries.for_both_twins(padded))
        for row, reply in enumerate(replies):
            reply.value = float(values[row])
            reply.advantage = float(advantages[row])


class ReplyCheck(ValueCheck):
    """Measures the shares of empty and cut replies. With a critic of turns, it checks that critic's Q-values too."""

    def __init__(self, gamma: float, clip_rewards: bool) -> None:
        super().__init__(gamma, clip_rewards)
        self._shares = Tally()
        self._has_values = False

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        reply = cast(Completion, decision.action)
        self._shares.add("cut_share", not reply.has_ended)
        self._shares.add("empty_share", reply.is_empty)
        if reply.value is not None:
            self._has_values = True
            super().add(lane, decision, after)

    def metrics(self) -> dict[str, float | None]:
        shares = {"cut_share": None, "empty_share": None, **self._shares.pop_means()}
        return shares | super().metrics() if self._has_values else shares

    def _predicted(self, decision: Decision) -> float:
        reply = cast(Completion, decision.action)
        return cast(float, reply.value) + reply.advantage


def _for_one_turn(settings: TaskSettings) -> TaskSettings:
    """With one turn there is nothing to bootstrap from. Where no loss is bound, the data decides."""
    unused = ["gamma", "update_horizon", "target_update_period", "target_update_rate"]
    report_ignored("DQNAgent", unused, "with Lora, an episode is one step")
    settings = with_overrides(settings, head=TurnHead, stack_size=1)
    if settings.loss is not QLearningLoss:
        return settings
    logs = logs_of_the_run.get()
    return with_overrides(settings, loss=PathConsistencyLoss if logs is None or logs.has_rewards else SupervisedLoss)
