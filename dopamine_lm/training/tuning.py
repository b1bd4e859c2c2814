"""Builds the parts of a generation run from the configuration, to train or to load."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.acting.decoding import Decoding, TokenSampler
from dopamine_lm.config import parts, settings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.implicit import ImplicitHead
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.token_values import PrefixEncoder, TokenHead
from dopamine_lm.networks.transformer import TransformerEncoder
from dopamine_lm.tasks.generation import Generation
from dopamine_lm.tasks.prompt_batches import PromptBatches
from dopamine_lm.training.agent import DQNAgent
from dopamine_lm.training.completion_collector import CompletionCollector
from dopamine_lm.training.completion_evaluation import on_prompts
from dopamine_lm.training.trainer import AgentTraining

_ONLY_WITH_LANES = (
    *("epsilon_start", "epsilon_train", "epsilon_eval", "epsilon_decay_period"),
    *("longest_random_repeat", "temperature"),
)


def build_training(task: Generation, batch_size: int, seed: int, clip_rewards: bool) -> AgentTraining:
    task.try_reward()  # before the wait for a model
    decoding, model = decoding_and_model()
    prompts = PromptBatches(task.train, model)
    agent, sampler = agent_and_sampler(model, decoding, prompts.longest, batch_size)
    agent.learner.updates_per_call = 1  # each batch makes another count due, and each count would be compiled
    settings.report_ignored("DQNAgent", _ONLY_WITH_LANES, "generation explores by sampling")
    collector = CompletionCollector(task, prompts, sampler, agent, seed, clip_rewards)
    return AgentTraining(agent, collector, on_prompts(task, sampler), has_epsilon=False)


def agent_and_sampler(
    model: LanguageModel, decoding: Decoding, prompt_length: int, batch_size: int
) -> tuple[DQNAgent, TokenSampler]:
    size = model.layout.size(2 * model.backbone.width if model.frozen else prompt_length)
    spaces = types.SimpleNamespace(
        observation_space=gymnasium.spaces.Box(-np.inf, np.inf, (size,)),
        action_space=gymnasium.spaces.Discrete(model.layout.top_k),
    )
    agent = DQNAgent(spaces, **_layers(model), stack_size=1)
    return agent, _sampler(model, agent.actor.network, decoding, batch_size)


def restore_sampler(spec: EnvSpec, weights: Mapping[str, np.ndarray], batch_size: int) -> TokenSampler:
    decoding, model = decoding_and_model()
    network = QNetwork(spec, **_layers(model), seed=0, combines=False)
    network.build(np.asarray(spec.blank_observation())[None, None])
    network.load(weights)
    return _sampler(model, network, decoding, batch_size)


def decoding_and_model() -> tuple[Decoding, LanguageModel]:
    names = ("model_name", "revision", "trainable_layers", "max_length", "dtype_policy")
    decoding, arguments = Decoding(), parts.bound_arguments(TransformerEncoder, *names)
    for name, value in arguments.items():
        parts.record("TransformerEncoder", name, value)
    return decoding, LanguageModel(decoding.layout, **arguments)


def _layers(model: LanguageModel) -> dict[str, Any]:
    head: Any = functools.partial(TokenHead, model=model)
    if parts.bound_arguments(DQNAgent, "head")["head"] is ImplicitHead:
        head = functools.partial(ImplicitHead, make_head=head)
        if parts.bound_arguments(ImplicitHead, "beta")["beta"]:
            settings.report_ignored("ImplicitHead", ["beta"], "on tokens, Decoding.beta weighs the values")
    return {"encoder": functools.partial(PrefixEncoder, model), "head": head}


def _sampler(model: LanguageModel, network: QNetwork, decoding: Decoding, batch_size: int) -> TokenSampler:
    return TokenSampler(model, network, decoding, batch_size, **parts.bound_arguments(DQNAgent, "jit_compile"))
