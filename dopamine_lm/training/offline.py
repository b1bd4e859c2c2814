"""Builds the parts of a run that learns from a data set."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from dopamine_lm.acting.decoding import padded_length
from dopamine_lm.config import settings
from dopamine_lm.data.dataset import Dataset, Subset
from dopamine_lm.data.episodes import LoggedEpisode
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.errors import Unbound, UserError
from dopamine_lm.learning.offline_losses import CloningLoss
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.runs.checkpoint import Checkpoint
from dopamine_lm.runs.progress import Display
from dopamine_lm.training import tuning as generation
from dopamine_lm.training.agent import DQNAgent
from dopamine_lm.training.completion_evaluation import on_prompts
from dopamine_lm.training.evaluation import Evaluator, on_lanes
from dopamine_lm.training.held_out import HeldOutEvaluator
from dopamine_lm.training.logged_steps import StepFiller
from dopamine_lm.training.logged_tokens import TokenFiller, prompts_of
from dopamine_lm.training.trainer import AgentTraining
from dopamine_lm.utils.machine_memory import ReplayTooLarge
from dopamine_lm.utils.tally import Tally

_ONLY_ONLINE = (
    *("epsilon_start", "epsilon_train", "epsilon_decay_period", "longest_random_repeat", "novelty_bonus"),
    *("min_replay_history", "update_period", "updates_per_period"),
)


class Filler(Protocol):
    steps_per_action: int  # at most

    def fill(self, replay: Replay, episodes: Iterable[LoggedEpisode], trains: bool) -> np.ndarray:
        """Returns for each transition whether the policy can take its action. In data that trains, it always can."""


class OfflineSetup(NamedTuple):
    """An agent, and how a data set reaches it."""

    agent: DQNAgent
    filler: Filler
    evaluator: Evaluator | None  # without one, held-out episodes serve
    beta: float | None = None


def setup_for_steps(
    dataset: Dataset, lanes: Lanes | None, build: Callable[[Any], Any], clip_rewards: bool
) -> OfflineSetup:
    agent = build(dataset.spaces() if lanes is None else lanes.env)
    if not isinstance(agent, DQNAgent):
        raise UserError(f"Runner.dataset needs a DQNAgent, and create_agent_fn returned {agent!r}.")
    evaluator = None if lanes is None else on_lanes(agent.actor, lanes, agent.epsilon_eval)
    return OfflineSetup(agent, StepFiller(agent.actor, dataset, clip_rewards), evaluator)


def setup_for_tokens(
    dataset: Dataset, create_task: Callable[[], Any], batch_size: int, clip_rewards: bool
) -> OfflineSetup:
    try:
        task = create_task()
        task.try_reward()
    except Unbound:
        task = None
    decoding, model = generation.decoding_and_model()
    episodes = dataset.episodes(dataset.split(holds_out=False)[0])
    longest = max(padded_length(len(tokens)) for episode in episodes for tokens, _ in prompts_of(episode, model))
    agent, sampler = generation.agent_and_sampler(model, decoding, longest, batch_size)
    filler = TokenFiller(agent.actor, sampler, longest, clip_rewards)
    return OfflineSetup(agent, filler, task and on_prompts(task, sampler), decoding.beta)


def build_training(
    dataset: Dataset, setup: OfflineSetup, training_steps: int, saved: Checkpoint | None
) -> AgentTraining:
    agent, (training, held_out) = setup.agent, dataset.split(holds_out=setup.evaluator is None)
    if saved and saved.training().get("collector", {}).get("data", dataset.digest) != dataset.digest:
        raise UserError(
            "The run was made with another data set. Restore that to continue it, or use a new base_dir; "
            "Runner.init_from starts that from this run's weights."
        )
    if not isinstance(agent.learner.loss, CloningLoss):
        dataset.require_rewards("every loss but CloningLoss")
    settings.report_ignored("DQNAgent", _ONLY_ONLINE, "this run learns from a data set, and a step is an update")
    if setup.beta is not None:
        settings.report_ignored("DQNAgent", ["epsilon_eval", "temperature"], "a language model samples by Decoding")
    settings.report_ignored("DQNAgent", ["replay_capacity"], "replay takes the data set's size")
    if setup.evaluator:
        settings.report_ignored("Dataset", ["held_out_fraction"], "this run evaluates by playing")
    Display().say(f"{dataset} {training.episodes:,} episodes train, and {held_out.episodes:,} are held out.")
    replay = _replay_for(setup, training, trains=True)
    if saved is None:  # a checkpoint has its replay
        setup.filler.fill(replay, dataset.episodes(training), trains=True)
    collector = DatasetCollector(agent, dataset.digest, math.gcd(training_steps, agent.learner.updates_per_call))
    return AgentTraining(agent, collector, setup.evaluator or on_held_out(dataset, setup), has_epsilon=False)


def on_held_out(dataset: Dataset, setup: OfflineSetup) -> Evaluator:
    _, held_out = dataset.split(holds_out=True)
    replay = _replay_for(setup, held_out, trains=False)
    is_possible = setup.filler.fill(replay, dataset.episodes(held_out), trains=False)
    return HeldOutEvaluator(setup.agent, replay, is_possible, setup.beta)


def _replay_for(setup: OfflineSetup, share: Subset, trains: bool) -> Replay:
    try:
        return setup.agent.new_replay(share.episodes + share.transitions * setup.filler.steps_per_action, trains)
    except ReplayTooLarge as error:
        raise UserError(f"{error.figures} Replay holds the whole data set, so use a smaller one.") from None


class DatasetCollector:
    """Replay is full from the start, so there are only updates to count."""

    def __init__(self, agent: DQNAgent, digest: str, updates_at_once: int) -> None:
        self.tally = Tally()
        self._agent, self._digest, self._updates_at_once = agent, digest, updates_at_once

    def step(self) -> None:
        self._agent.steps += self._updates_at_once
        self._agent.learn()

    def state(self) -> dict[str, Any]:
        return {"data": self._digest}

    def restore(self, state: dict[str, Any]) -> list[str]:
        return []
