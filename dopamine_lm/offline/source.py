"""Builds the parts of a run that learns from a data set."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from dopamine_lm.acting.exploration import EPSILON_GREEDY_SETTINGS
from dopamine_lm.config import settings
from dopamine_lm.core.agent import Agent
from dopamine_lm.core.dqn_agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluator, on_lanes
from dopamine_lm.core.starting import TO_CONTINUE
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.errors import Unbound, UserError
from dopamine_lm.networks.scaling import Auto
from dopamine_lm.offline.dataset import Dataset, Subset
from dopamine_lm.offline.fillers import StepFiller
from dopamine_lm.offline.held_out import HeldOutEvaluator
from dopamine_lm.offline.losses import CloningLoss
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.progress import Display
from dopamine_lm.text.cache import Overlay
from dopamine_lm.training import tuning
from dopamine_lm.training.logged_dialogues import DialogueFiller
from dopamine_lm.training.trainer import AgentTraining
from dopamine_lm.utils.machine_memory import TooLarge
from dopamine_lm.writing.decoding import padded_length
from dopamine_lm.writing.evaluation import on_prompts
from dopamine_lm.writing.logged_replies import fit_new_tokens
from dopamine_lm.writing.lora.logs import TurnFiller
from dopamine_lm.writing.lora.losses import SupervisedLoss
from dopamine_lm.writing.lora.task import Turns
from dopamine_lm.writing.task import decoding_and_model
from dopamine_lm.writing.top_k.generator import TopKPolicy
from dopamine_lm.writing.top_k.logs import TokenFiller, prompts_of
from dopamine_lm.writing.top_k.task import Writing

_ONLY_ONLINE = (
    *EPSILON_GREEDY_SETTINGS,
    *("exploration", "novelty_bonus", "min_replay_history", "update_period", "updates_per_period"),
)
T = TypeVar("T")


# Each turns logged episodes into steps of replay, `steps_per_action` at most. Its `fill` returns for each transition
# whether the policy can take its action. In data that trains, it always can.
Filler = StepFiller | TokenFiller | TurnFiller | DialogueFiller


class OfflineSetup(NamedTuple):
    dqn: DQNAgent
    filler: Filler
    clip_rewards: bool
    evaluator: Evaluator | None  # with None, the run evaluates on held-out episodes
    beta: float | Auto | None = None  # Decoding.beta, where a head tilts a language model


def setup_for_steps(
    dataset: Dataset, lanes: Lanes | None, build: Callable[[Any], Any], clip_rewards: bool
) -> OfflineSetup:
    if tuning.uses_lora():
        fit_new_tokens(dataset.episodes(dataset.split(holds_out=False)[0]), uses_lora=True, in_dialogue=True)
    dqn = build(dataset.spaces() if lanes is None else lanes.env)
    if not isinstance(dqn, DQNAgent):
        raise UserError(f"Runner.dataset needs a DQNAgent, and create_agent_fn returned {dqn!r}.")
    evaluator = None if lanes is None else on_lanes(dqn, lanes, clip_rewards)
    spec = dqn.task.spec
    filler: Filler = DialogueFiller(dqn.policy.writer) if spec.writes_actions else StepFiller(spec, dataset)
    return OfflineSetup(dqn, filler, clip_rewards, evaluator)


def setup_for_tokens(
    dataset: Dataset, create_task: Callable[[], Any], batch_size: int, clip_rewards: bool
) -> OfflineSetup:
    try:
        task = create_task()
        task.try_reward()
    except Unbound:
        task = None
    fit_new_tokens(dataset.episodes(dataset.split(holds_out=False)[0]), tuning.uses_lora())
    decoding, model = decoding_and_model(tuning.uses_lora())
    filler: Filler
    if tuning.uses_lora():
        turns, beta = Turns(model, decoding), None
        dqn, sampler = tuning.agent_and_sampler(turns, batch_size, dataset.has_rewards)
        filler = TurnFiller(turns, isinstance(dqn.learner.objective.loss, SupervisedLoss))
    else:
        episodes = dataset.episodes(dataset.split(holds_out=False)[0])
        longest = max(padded_length(len(tokens)) for episode in episodes for tokens, _ in prompts_of(episode, model))
        writing, beta = Writing(model, decoding, longest), decoding.beta
        dqn, sampler = tuning.agent_and_sampler(writing, batch_size)
        filler = TokenFiller(writing, cast(TopKPolicy, sampler.policy), batch_size)
    settings.report_ignored("DQNAgent", ["epsilon_eval", "temperature"], "a language model samples by Decoding")
    return OfflineSetup(dqn, filler, clip_rewards, task and on_prompts(task, sampler), beta)


def build_training(
    dataset: Dataset, setup: OfflineSetup, training_steps: int, saved: Checkpoint | None
) -> AgentTraining:
    training, held_out = dataset.split(holds_out=setup.evaluator is None)
    stored = saved.training() if saved else {}
    if any(stored.get("collector", {}).get(name, digest) != digest for name, digest in dataset.digests.items()):
        raise UserError(f"The run was made with another data set. Restore that {TO_CONTINUE}")
    if not isinstance(setup.dqn.learner.objective.loss, CloningLoss | SupervisedLoss):
        dataset.require_rewards("every loss but CloningLoss and SupervisedLoss")
    settings.report_ignored("DQNAgent", _ONLY_ONLINE, "this run learns from a data set, and a step is an update")
    settings.report_ignored("DQNAgent", ["replay_capacity"], "replay takes the data set's size")
    if setup.evaluator:
        settings.report_ignored("Dataset", ["held_out_fraction"], "this run evaluates by playing")
    Display().say(f"{dataset} {training.episodes:,} episodes train, and {held_out.episodes:,} are held out.")
    if "agent" in stored:  # a checkpoint has its replay
        agent = setup.dqn.offline(stored["agent"]["replay"]["capacity"], setup.clip_rewards)
    else:
        agent = _with_room_for(dataset, training, setup, setup.dqn.offline)
        setup.filler.fill(agent.recorder, dataset.episodes(training), trains=True)
    collector = DatasetCollector(agent, dataset.digests, math.gcd(training_steps, agent.learner.updates_per_call))
    evaluator = setup.evaluator or on_held_out(dataset, setup)
    return AgentTraining(agent, collector, evaluator, has_epsilon=False, logged_returns=dataset.returns)


def on_held_out(dataset: Dataset, setup: OfflineSetup) -> Evaluator:
    _, held_out = dataset.split(holds_out=True)
    recorder = _with_room_for(dataset, held_out, setup, setup.dqn.recorder_for)
    with Overlay(setup.dqn.task.caches, reads_through=False):  # on a resume, training's texts are not restored yet
        is_possible = setup.filler.fill(recorder, dataset.episodes(held_out), trains=False)
    return HeldOutEvaluator(setup.dqn, recorder.replay, is_possible, setup.beta)


def _with_room_for(dataset: Dataset, subset: Subset, setup: OfflineSetup, make: Callable[[int, bool], T]) -> T:
    if isinstance(setup.filler, TokenFiller):
        steps = setup.filler.steps_in(dataset.episodes(subset))
    else:
        steps = subset.transitions * setup.filler.steps_per_action
    try:
        return make(subset.episodes + steps, setup.clip_rewards)
    except TooLarge as error:
        raise UserError(f"{error.figures} Replay holds the whole data set, so use a smaller one.") from None


class DatasetCollector:
    """Collects nothing, because replay holds the data set from the start. Each step is one update."""

    def __init__(self, agent: Agent, digests: dict[str, str], updates_at_once: int) -> None:
        self._agent = agent
        self._digests = digests
        self._updates_at_once = updates_at_once

    def step(self) -> None:
        self._agent.steps += self._updates_at_once
        self._agent.learn()

    def state(self) -> dict[str, Any]:
        return dict(self._digests)

    def restore(self, state: dict[str, Any]) -> list[str]:
        return []
