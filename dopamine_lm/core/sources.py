"""Where experience comes from. The training loop is `LaneSource.step`, and the classes above it can wait."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck, play_episodes
from dopamine_lm.core.health import Check, possible_values
from dopamine_lm.core.watchers import Transcript
from dopamine_lm.envs.actions import Action, Reply
from dopamine_lm.envs.lanes import Episode, EpisodeResult, Lanes
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.replay.chunks import live_chunks
from dopamine_lm.runs.checkpoint import Checkpoint, Snapshot, State
from dopamine_lm.runs.metrics import Metrics
from dopamine_lm.runs.progress import Display
from dopamine_lm.runs.samples import SampleLine
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally

_LARGEST_WEIGHT = 2e19  # the product of two overflows float32


class Source(abc.ABC):
    """Gives an agent its experience and evaluates it. It is all that an Experiment knows of a run.

    There are five: lanes, prompts, a data set, episodes that are played outside, and an agent that is not ours.
    """

    spec: EnvSpec | None  # the spaces that checkpoints store, or None without an environment
    checks: Sequence[Check] = ()  # of the run's health, beside the general ones
    foreign_agent: str | None = None  # the class of an agent that is not ours, which is saved between iterations only
    is_pretrained = False  # whether it is evaluated before any training too
    logs_samples = False
    score_metric = "eval_return"  # by which the best checkpoint is chosen

    def __init__(self) -> None:
        self.episodes = Tally()  # the returns and lengths of the training episodes that have ended in this iteration

    @property
    @abc.abstractmethod
    def steps(self) -> int:
        """The agent steps so far."""

    @property
    def is_whole(self) -> bool:
        """Whether the run can be saved, after `advance` has raised."""
        return False

    @abc.abstractmethod
    def advance(self, until: int, check: StopCheck) -> None:
        """Trains a little. `until` is the count of steps at which the iteration ends."""

    @abc.abstractmethod
    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        """Plays an episode for each seed, or as many as make `min_steps`. It has no effect on training."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Names the model, for the line that a run starts with."""

    @abc.abstractmethod
    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        """Returns the count of steps at which this iteration's training is over."""

    @abc.abstractmethod
    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        """Returns what a checkpoint stores. The chunks of replay that it has already are not made again."""

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint, state: State) -> list[str]:
        """Continues from a checkpoint and its training state. Returns the reasons, if any, why that is not exact."""

    def pop_metrics(self) -> Metrics:
        """Returns the iteration's metrics, beside those of its episodes."""
        return {}

    def pop_samples(self) -> list[SampleLine]:
        """Returns the lines of samples.jsonl since the last call."""
        return []

    def possible_values(self) -> tuple[float, float] | None:
        """Returns the lowest and highest Q-value that the rewards allow, if the agent learns values."""
        return None


class AgentSource(Source):
    """A source for our own agent. A subclass has `step` and `evaluate`, and `state` if it has any of its own."""

    def __init__(self, agent: DQNAgent) -> None:
        super().__init__()
        self.agent = agent
        self.spec = agent.task.stored_spec
        self.checks = agent.task.checks
        self.is_pretrained = agent.task.is_pretrained
        self.logs_samples = agent.task.logs_samples
        self._samples: list[SampleLine] = []

    @abc.abstractmethod
    def step(self) -> None:
        """Gives the agent some experience, and lets it learn."""

    def start(self) -> None:
        """Prepares the first step of a run that has no checkpoint."""
        return None

    def state(self) -> State:
        """Returns what a checkpoint needs beside the agent."""
        return {}

    def restore_state(self, state: State) -> list[str]:
        """Takes what `state` returned, once the agent is restored. Returns the reasons why that is not exact."""
        return []

    def log_reply(self, reply: Reply, sample: SampleLine) -> None:
        """Logs a written action that the agent has just observed. `sample` says where it was, and what it earned."""
        self._samples.append({"step": self.steps, "phase": "train", **sample})
        if sample["reward"] is not None:
            reply.add_to(self.agent.tally)

    @property
    def steps(self) -> int:
        return self.agent.steps

    def advance(self, until: int, check: StopCheck) -> None:
        self.step()
        if self.agent.steps >= until:
            self.agent.learn()  # what the iteration's last steps made due

    def describe(self) -> str:
        network = self.agent.task.network
        names = [getattr(encoder, "description", type(encoder).__name__) for encoder in network.encoders]
        weights = sum(math.prod(variable.shape) for variable in network.trainable_variables)
        return f"{' + '.join(names)} with {type(network.head).__name__} ({weights:,} weights learn)"

    def iteration_end(self, iteration: int, began_at: int, training_steps: int) -> int:
        return max((iteration + 1) * training_steps, began_at + 1)  # one `step` can span iterations

    def pop_metrics(self) -> Metrics:
        return self.agent.pop_metrics()

    def pop_samples(self) -> list[SampleLine]:
        samples = self._samples
        self._samples = []
        return samples

    def possible_values(self) -> tuple[float, float] | None:
        agent = self.agent
        if not (len(agent.replay) and agent.learner.learns_values):
            return None
        return possible_values(agent.replay, agent.learner.gamma, agent.task.pays_once)

    def snapshot(self, iteration: int, saved_chunks: Iterable[str]) -> Snapshot:
        network = self.agent.task.network
        weights = network.weights()
        trainable = [weights[name] for name, variable in network.variables.items() if variable.trainable]
        is_huge = any(np.abs(array).max(initial=0) > _LARGEST_WEIGHT for array in trainable)
        if is_huge or not all(np.isfinite(array).all() for array in weights.values()):
            raise UserError(
                f"Training stopped at step {self.steps}: the weights overflowed, and were not saved. "
                "The likely cause is a learning rate that is far too high."
            )
        state = {"agent": self.agent.state(), "collector": {"tally": self.episodes.state(), **self.state()}}
        return Snapshot(weights, state, live_chunks(self.agent.replay, saved_chunks))

    def restore(self, checkpoint: Checkpoint, state: State) -> list[str]:
        self.agent.task.network.load(checkpoint.policy())
        self.agent.restore(state["agent"], checkpoint.replay_chunks())
        self.episodes = Tally(state["collector"]["tally"])
        return self.restore_state(state["collector"])


class _Position(NamedTuple):
    """Where the lanes stand. It is noted at every step, so it refers to the lists of actions and does not copy them."""

    episodes_begun: int
    episodes: list[tuple[Episode, int, float]]  # each with its count of actions and its score
    newest: dict[int, TimeStep]


class LaneSource(AgentSource):
    """Steps parallel copies of an environment.

    The agent observes a step only once every lane has answered. So if one fails, the run can save and ask again.
    """

    def __init__(
        self, agent: DQNAgent, lanes: Lanes, evaluation_lanes: Lanes | None = None, info_keys: Sequence[str] = ()
    ) -> None:
        super().__init__(agent)
        self.lanes = lanes
        self._evaluation_lanes = evaluation_lanes
        self._info_keys = info_keys
        self._episodes_begun = 0
        self._before_step: _Position | None = None  # set until the agent begins to observe the step
        self._unanswered: Sequence[Action] | None = None  # the actions of a step that failed

    def step(self) -> None:
        """Takes one step in every lane, while the agent learns from the steps before."""
        agent = self.agent
        if not agent.task.updates_while_stepping:
            return self._step_and_then_learn()
        actions = self._unanswered or agent.act()
        self._unanswered = None
        self._before_step = self._position()
        pending = agent.start_updates()  # draws the batches now; they run on TensorFlow's thread
        try:
            with waiting_for("the environment"):
                steps = self.lanes.step(actions)
            self._record(actions, steps)
        except BaseException:
            agent.finish_updates(pending, step_failed=True)
            self._unanswered = actions  # the updates cannot be undone, so the run must not choose again
            raise
        agent.finish_updates(pending)  # priorities, metrics, the target network, hooks

    def start(self) -> None:
        for lane, first in self._reset(range(len(self.lanes))).items():
            self.agent.begin(lane, first)

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        if self._evaluation_lanes is None:
            return Evaluation([], {}, {})
        return evaluate_on_lanes(self.agent, self._evaluation_lanes, seeds, min_steps, check)

    @property
    def is_whole(self) -> bool:
        has_finished_updates = self._unanswered is not None or not self.agent.task.updates_while_stepping
        return has_finished_updates and self._before_step is not None

    def state(self) -> State:
        position = self._before_step or self._position()
        episodes = [Episode(each.seed, each.actions[:count], score) for each, count, score in position.episodes]
        state: State = {
            "episodes_begun": position.episodes_begun,
            "episodes": [dataclasses.asdict(episode) for episode in episodes],
            "fingerprints": [position.newest[lane].fingerprint() for lane in range(len(self.lanes))],
        }
        if self._unanswered:
            state["unanswered"] = {"actions": self._unanswered, "hooks_due_since": self.agent.postponed_since}
        return state

    def restore_state(self, state: State) -> list[str]:
        """Plays the open episodes again. If that is not exact, it begins new ones and returns why."""
        self._episodes_begun = state["episodes_begun"]
        episodes = [Episode(**episode) for episode in state["episodes"]]
        if self.lanes.spec.actions.may_call_tools:
            Display().say("The open episodes are played again, and so is any side effect of their turns.")
        is_exact = (
            self.lanes.repeats_itself()
            and self.lanes.play_again(dict(enumerate(episodes)))
            and self.state()["fingerprints"] == state["fingerprints"]
            and self.lanes.episodes == episodes
        )
        self.lanes.steps = self.agent.steps
        unanswered = state.get("unanswered", {})
        self.agent.postponed_since = unanswered.get("hooks_due_since")
        if is_exact:
            self._unanswered = unanswered.get("actions")
            return []
        self.start()
        return ["its seed does not determine the environment, so the open episodes were cut and new ones begin"]

    def _step_and_then_learn(self) -> None:
        self._before_step = self._position()
        actions = self.agent.act()
        with waiting_for("the environment"):
            steps = self.lanes.step(actions)
        self._record(actions, steps)
        self.agent.learn()

    def _record(self, actions: Sequence[Action], steps: dict[int, TimeStep]) -> None:
        """Resets the lanes that have ended, and then shows the agent every lane's step."""
        ended = [lane for lane, step in steps.items() if step.last]
        figures = [EpisodeResult.of(self.lanes.episodes[lane], steps[lane]).figures(self._info_keys) for lane in ended]
        firsts = self._reset(ended) if ended else {}
        self.agent.recorder.memories.expect(steps.values())
        before = cast(_Position, self._before_step)
        self._before_step = None  # from here on, the step cannot be taken again
        for episode_figures in figures:
            self.episodes.add_episode(episode_figures)
        for lane, step in steps.items():
            action = actions[lane]
            self.agent.observe(lane, action, step)
            if isinstance(action, Reply):
                episode, earlier_turns, _ = before.episodes[lane]
                place = {"episode": episode.seed, "turn": earlier_turns + 1}
                self.log_reply(action, place | action.as_sample(before.newest[lane].observation, step.reward))
            if step.last:
                self.agent.begin(lane, firsts[lane])

    def _position(self) -> _Position:
        episodes = [(episode, len(episode.actions), episode.score) for episode in self.lanes.episodes]
        return _Position(self._episodes_begun, episodes, dict(self.lanes.newest))

    def _reset(self, lanes: Sequence[int]) -> dict[int, TimeStep]:
        # Each episode has a seed of its own, so that its seed and its actions are all there is to save.
        seeds = {}
        for lane in lanes:
            seeds[lane] = derive_seed(self.agent.seed, "episode", self._episodes_begun)
            self._episodes_begun += 1
        with waiting_for("the environment's reset"):
            return self.lanes.reset_each(seeds)


def evaluate_on_lanes(
    agent: DQNAgent, lanes: Lanes, seeds: range, min_steps: int | None, check: StopCheck
) -> Evaluation:
    """Plays an agent in training, with its task's measure and perhaps a transcript."""
    task = agent.task
    measure = task.new_measure(agent.learner.gamma, agent.clip_rewards)
    transcript = Transcript(lanes.spec, max_steps=50, max_characters=1000)  # TensorBoard gets one in each iteration
    watchers = [transcript] if task.logs_transcripts else []
    outcomes = play_episodes(task, lanes, seeds, agent.epsilon_eval, min_steps, check, watchers, measure)
    return Evaluation(outcomes, measure.metrics(), {"Eval/Transcript": str(transcript)} if watchers else {})


def require_learns_by_playing(agent: DQNAgent) -> None:
    """Refuses a loss that imitates its data, for a run whose data is its own play."""
    loss = agent.learner.loss
    if getattr(loss, "needs_dataset", False):
        raise UserError(f"{type(loss).__name__} needs a Runner.dataset. Without one, the model would copy itself.")
