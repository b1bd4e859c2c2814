"""Builds the parts of a generation run from the configuration, to train or to load."""

import functools
from typing import Any

from dopamine_lm.acting.decoding import Decoding, TokenSampler
from dopamine_lm.config import parts, settings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.implicit import ImplicitHead
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.token_values import PrefixEncoder, TokenHead
from dopamine_lm.networks.transformer import TransformerEncoder
from dopamine_lm.tasks.factory import create_task
from dopamine_lm.tasks.generation import Generation
from dopamine_lm.tasks.prompt_batches import PromptBatches
from dopamine_lm.tasks.task import TaskSettings
from dopamine_lm.tasks.writing import Writing
from dopamine_lm.training.completion_collector import CompletionCollector
from dopamine_lm.training.completion_evaluation import on_prompts
from dopamine_lm.training.dqn_agent import EPSILON_GREEDY_SETTINGS, DQNAgent
from dopamine_lm.training.trainer import AgentTraining

_ONLY_WITH_LANES = (*EPSILON_GREEDY_SETTINGS, "epsilon_eval", "temperature", "exploration", "image_format")


def build_training(task: Generation, batch_size: int, seed: int, clip_rewards: bool) -> AgentTraining:
    task.try_reward()  # before the wait for a model
    decoding, model = decoding_and_model()
    prompts = PromptBatches(task.train, model)
    writing = Writing(model, decoding, prompts.longest)
    dqn, sampler = agent_and_sampler(writing, batch_size)
    dqn.learner.updates_per_call = 1  # each batch makes another count due, and each count would be compiled
    settings.report_ignored("DQNAgent", _ONLY_WITH_LANES, "generation explores by sampling")
    agent = dqn.online(clip_rewards)
    collector = CompletionCollector(task, prompts, writing, sampler, agent, seed)
    return AgentTraining(agent, collector, on_prompts(task, sampler), has_epsilon=False)


def agent_and_sampler(writing: Writing, batch_size: int) -> tuple[DQNAgent, TokenSampler]:
    dqn = DQNAgent(writing, **_layers(writing.model), stack_size=1)
    return dqn, _sampler(writing, dqn.task.network, batch_size)


def untrained_sampler(batch_size: int) -> TokenSampler:
    decoding, model = decoding_and_model()
    writing = Writing(model, decoding, prompt_length=1)  # the length matters to replay alone
    task = create_task(writing, TaskSettings(**_layers(model), memory=None, stack_size=1, image_format=None))
    return _sampler(writing, task.network, batch_size)


def decoding_and_model() -> tuple[Decoding, LanguageModel]:
    names = ("model_name", "revision", "trainable_layers", "max_length", "dtype_policy")
    decoding, arguments = Decoding(), parts.bound_arguments(TransformerEncoder, *names)
    for name, value in arguments.items():
        parts.record("TransformerEncoder", name, value)
    return decoding, LanguageModel(decoding.max_new_tokens, decoding.top_k, **arguments)


def _layers(model: LanguageModel) -> dict[str, Any]:
    head: Any = functools.partial(TokenHead, model=model)
    if parts.bound_arguments(DQNAgent, "head")["head"] is ImplicitHead:
        head = functools.partial(ImplicitHead, make_head=head)
        if parts.bound_arguments(ImplicitHead, "beta")["beta"]:
            settings.report_ignored("ImplicitHead", ["beta"], "on tokens, Decoding.beta weighs the values")
    return {"encoder": functools.partial(PrefixEncoder, model), "head": head}


def _sampler(writing: Writing, network: QNetwork, batch_size: int) -> TokenSampler:
    jit_compile = parts.bound_arguments(DQNAgent, "jit_compile")["jit_compile"]
    return TokenSampler(writing.model, network, writing.decoding, batch_size, jit_compile)
