"""Builds the parts of a generation run from the configuration, to train or to load."""

import functools
import math
from typing import Any

from dopamine_lm.config import parts, settings
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.task import TaskSettings
from dopamine_lm.errors import warn
from dopamine_lm.learning.losses import QLearningLoss
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.offline.implicit import ImplicitHead
from dopamine_lm.tasks.factory import create_task
from dopamine_lm.tasks.prompt_batches import PromptBatches
from dopamine_lm.training.trainer import AgentTraining
from dopamine_lm.writing.decoding import Sampler
from dopamine_lm.writing.evaluation import on_prompts
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.lora.generator import LoraPolicy
from dopamine_lm.writing.lora.losses import PathConsistencyLoss, SupervisedLoss, refuse_cloning
from dopamine_lm.writing.lora.network import Lora, TurnHead
from dopamine_lm.writing.lora.task import Turns
from dopamine_lm.writing.source import CompletionCollector
from dopamine_lm.writing.task import SAMPLING_IGNORES, decoding_and_model
from dopamine_lm.writing.top_k.generator import TopKPolicy
from dopamine_lm.writing.top_k.network import PrefixEncoder, TokenHead
from dopamine_lm.writing.top_k.task import Writing


def uses_lora() -> bool:
    return _agent("encoder") is Lora


def build_training(task: Generation, batch_size: int, seed: int, clip_rewards: bool, steps: int = 1) -> AgentTraining:
    """`steps` is the length of the whole run."""
    task.try_reward()  # before the wait for a model
    decoding, model = decoding_and_model(uses_lora())
    if decoding.temperature == 0:
        warn("Decoding.temperature is 0, so training writes one completion for each prompt, and never explores.")
    prompts = PromptBatches(task.train, model)
    writing = Turns(model, decoding) if uses_lora() else Writing(model, decoding, prompts.longest)
    dqn, sampler = agent_and_sampler(writing, batch_size)
    refuse_cloning(dqn.learner.objective.loss)
    settings.report_ignored("DQNAgent", SAMPLING_IGNORES, "generation explores by sampling")
    task.reward.progress.max_steps = math.ceil(steps / batch_size / (1 if uses_lora() else decoding.max_new_tokens))
    task.reward.progress.train_batch_size = batch_size
    agent = dqn.online(clip_rewards, call_sizes=[1])
    collector = CompletionCollector(task, prompts, writing, sampler, agent, seed)
    return AgentTraining(agent, collector, on_prompts(task, sampler), has_epsilon=False)


def agent_and_sampler(writing: Writing | Turns, batch_size: int, has_rewards: bool = True) -> tuple[DQNAgent, Sampler]:
    if isinstance(writing, Writing):
        dqn = DQNAgent(writing, **_layers(writing.model), stack_size=1)
    else:
        # Where no loss is bound, the data decides.
        by_data: dict[str, Any] = {"loss": PathConsistencyLoss if has_rewards else SupervisedLoss}
        loss = by_data if _agent("loss") is QLearningLoss else {}
        dqn = DQNAgent(writing, **_layers(writing.model), **loss, stack_size=1)
        unused = ["gamma", "update_horizon", "target_update_period", "target_update_rate"]
        settings.report_ignored("DQNAgent", unused, "with Lora, an episode is one step")
    return dqn, _sampler(writing, dqn.task.network, batch_size)


def untrained_sampler(batch_size: int) -> Sampler:
    decoding, model = decoding_and_model(uses_lora())
    writing = Turns(model, decoding) if uses_lora() else Writing(model, decoding, 1)  # only replay reads the length
    shaping = TaskSettings(
        **_layers(model),
        memory=None,
        stack_size=1,
        image_format=None,
        **parts.bound_arguments(DQNAgent, "jit_compile", "scale_rewards"),
    )
    task = create_task(writing, shaping)
    return _sampler(writing, task.network, batch_size)


def _layers(model: LanguageModel) -> dict[str, Any]:
    if uses_lora():
        return {"encoder": Lora, "head": TurnHead}
    head: Any = functools.partial(TokenHead, model=model)
    if _agent("head") is ImplicitHead:
        head = functools.partial(ImplicitHead, make_head=head)
        if parts.bound_arguments(ImplicitHead, "beta")["beta"]:
            settings.report_ignored("ImplicitHead", ["beta"], "on tokens, Decoding.beta weighs the values")
    return {"encoder": functools.partial(PrefixEncoder, model), "head": head}


def _sampler(writing: Writing | Turns, network: QNetwork, batch_size: int) -> Sampler:
    if isinstance(writing, Writing):
        return Sampler(TopKPolicy(writing.model, network, writing.decoding, _agent("jit_compile")), batch_size)
    return Sampler(LoraPolicy(writing.model, network, writing.decoding), batch_size)


def _agent(parameter: str) -> Any:
    return parts.bound_arguments(DQNAgent, parameter)[parameter]
