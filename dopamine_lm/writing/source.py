"""Prompts as a source of experience. Each is an episode of one turn, which its reward ends."""

import math
from collections.abc import Sequence
from typing import cast

import gin
import numpy as np

from dopamine_lm.config.binding import inherit
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.agent import DQNAgent
from dopamine_lm.core.evaluation import Evaluation, StopCheck
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.sources import AgentSource, Source, require_learns_by_playing
from dopamine_lm.core.starting import TO_CONTINUE
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import Unbound, UserError, warn
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.source import DatasetSource, agent_for_logs
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.decoding import Completion
from dopamine_lm.writing.evaluation import evaluate_completions
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.generator import padded_length
from dopamine_lm.writing.lora.conversation import TurnRecorder
from dopamine_lm.writing.lora.network import Lora
from dopamine_lm.writing.lora.turn_critic import TurnCritic
from dopamine_lm.writing.prompts import Row
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import PROMPTS, WritingTask
from dopamine_lm.writing.tools.call_log import CallLog
from dopamine_lm.writing.tools.rollouts import Rollout

_MOST_TOKENIZED_AT_START = 4096
_BATCHES_IN_A_POOL = 8
_WITH_A_CRITIC = {
    "DQNAgent.head": "@TurnCritic",
    "DQNAgent.loss": "@AdvantageWeightedLoss",
    "DQNAgent.update_horizon": "8",
}


class PromptSource(AgentSource):
    """A step writes a batch of completions, scores them, and then learns."""

    def __init__(self, agent: DQNAgent, generation: Generation, batch_size: int, clip_rewards: bool = False) -> None:
        super().__init__(agent)
        task = cast(WritingTask, agent.task)
        self.sampler = PromptSampler(task, batch_size)
        self._generation = generation
        self._prompts = PromptBatches(generation.train, task.model)
        self._batches = 0
        self._is_whole = False
        task.expect_prompts(self._prompts.longest)
        agent.start_online(clip_rewards, call_sizes=[1])

    @property
    def is_whole(self) -> bool:
        return self._is_whole

    def step(self) -> None:
        seed = derive_seed(self.agent.seed, "completions", self._batches)
        self._is_whole = True  # nothing changes until the batch has its rewards
        rows = self._prompts.draw(self.sampler.batch_size, np.random.default_rng(seed))
        completions = self._generation.complete(self.sampler, rows, seed, for_replay=True)
        with waiting_for("the reward function"):
            rewards = self._generation.score(rows, completions)
        self._is_whole = False
        self._count_batch()
        samples = self._generation.samples(rows, completions, rewards)
        for completion, reward, sample in zip(completions, rewards, samples, strict=True):
            self.agent.steps += self.sampler.task.steps_in(completion)
            self.log_reply(completion, sample)
            if reward is not None:
                self._record(completion, reward)
                self.episodes.add_episode({"return": reward, "length": len(completion.tokens)})
        self.agent.learn()

    def evaluate(self, seeds: range, min_steps: int | None, check: StopCheck) -> Evaluation:
        return evaluate_completions(self._generation, self.sampler, seeds, check)

    def state(self) -> State:
        generation = self._generation
        return {"batches": self._batches, **generation.digests, "reward": generation.reward_record.state()}

    def restore_state(self, state: State) -> list[str]:
        generation = self._generation
        for name, digest in generation.digests.items():
            if state.get(name, digest) != digest:
                raise UserError(f"The run was made with other {name}. Restore them {TO_CONTINUE}")
        if "reward" in state and (differences := generation.reward_record.restore(state["reward"])):
            raise UserError(f"The run was made with another reward: {'; '.join(differences)}. Restore it {TO_CONTINUE}")
        self._batches = state["batches"]
        generation.reward.progress.global_step = self._batches
        return []

    def _record(self, completion: Completion, reward: float) -> None:
        if isinstance(completion, Rollout):
            cast(TurnRecorder, self.agent.recorder).add_replies(completion.replies, reward)
        else:
            self.agent.recorder.add(0, completion, TimeStep("", reward=reward, terminal=True, last=True))

    def _count_batch(self) -> None:
        reward = self._generation.reward
        self._batches += 1
        reward.progress.global_step = self._batches
        for name, mean in reward.metrics.pop_means().items():
            self.agent.tally.add(f"train_{name}", mean)
        reward.tally_parts(self.agent.tally, "train_")


class PromptBatches:
    """Draws batches of training prompts that are padded to one length.

    It tokenizes a small set once. For a large one it tokenizes a random pool for each batch, to start quickly.
    """

    def __init__(self, rows: Sequence[Row], model: LanguageModel) -> None:
        self._rows = rows
        self._model = model
        self._lengths: np.ndarray | None = None
        if len(rows) <= _MOST_TOKENIZED_AT_START:
            self._lengths, cut = self._measured(rows)
            self._warn_of_cut(cut, str(cut))

    def longest(self) -> int:
        """Returns the longest prompt's padded length."""
        most = self._model.backbone.tokenizer.most_tokens([row["prompt"] for row in self._rows])
        return padded_length(min(most, self._model.max_prompt_tokens))

    def draw(self, count: int, rng: np.random.Generator) -> list[Row]:
        """Returns prompts of one padded length. Over many batches, each prompt is as likely as any other."""
        pool = self._rows
        lengths = self._lengths
        if lengths is None:
            pool = [pool[index] for index in rng.integers(len(pool), size=_BATCHES_IN_A_POOL * count)]
            lengths, cut = self._measured(pool)
            self._warn_of_cut(cut, "Some")
        alike = np.flatnonzero(lengths == lengths[rng.integers(len(lengths))])
        return [pool[index] for index in rng.choice(alike, count)]

    def _measured(self, rows: Sequence[Row]) -> tuple[np.ndarray, int]:
        """Returns the padded lengths, and how many of the prompts had to be cut."""
        tokenized = [self._model.tokenize(row["prompt"]) for row in rows]
        return np.array([padded_length(len(tokens)) for tokens, _ in tokenized]), sum(cut for _, cut in tokenized)

    def _warn_of_cut(self, count: int, how_many: str) -> None:
        if count:
            warn(self._model.cut_message(f"{how_many} training prompts"))


def build_source(run: Runner) -> Source:
    """Builds the source of a run with `Runner.generation`."""
    if run.create_agent_fn or run.evaluation_steps is not None or run.log_info_keys:
        raise UserError("Runner.generation takes no create_agent_fn, evaluation_steps or log_info_keys.")
    report_ignored("Runner", ["create_environment_fn", "max_steps_per_episode"], "this run generates text")
    return _on_prompts(run) if run.dataset is None else _on_logs(run, Dataset(run.dataset))


def _on_prompts(run: Runner) -> Source:
    generation = _generation(run)
    if generation.tool_use:
        _default_to_a_critic()
    source = PromptSource(DQNAgent(PROMPTS), generation, run.num_envs, run.clip_rewards)
    require_learns_by_playing(source.agent)
    _log_calls(run, generation, source.agent)
    if all(isinstance(row["prompt"], str) for row in (*generation.train, *generation.evaluation)):
        report_ignored("Chat", ["system_prompt", "template", "template_kwargs"], "the prompts are strings, not chats")
    task = source.sampler.task
    if task.decoding.temperature == 0:
        warn("Decoding.temperature is 0, so training writes one completion for each prompt, and never explores.")
    completions = run.num_iterations * run.training_steps / task.most_steps_in_a_turn
    generation.reward.progress.max_steps = math.ceil(completions / run.num_envs)
    generation.reward.progress.train_batch_size = run.num_envs
    return source


def _on_logs(run: Runner, dataset: Dataset) -> Source:
    try:
        generation = _generation(run)
    except Unbound:
        generation = None
    agent = agent_for_logs(dataset, lambda: DQNAgent(PROMPTS))
    if generation is None:
        return DatasetSource(run, agent, dataset, evaluate=None)
    _log_calls(run, generation, agent)
    sampler = PromptSampler(cast(WritingTask, agent.task), run.num_envs)
    return DatasetSource(
        run, agent, dataset, lambda seeds, _, check: evaluate_completions(generation, sampler, seeds, check)
    )


def _default_to_a_critic() -> None:
    """A conversation with calls has many turns, so it is learned as a dialogue is."""
    with gin.unlock_config():
        inherit(_WITH_A_CRITIC, "Generation.tools")
    if gin.get_bindings(DQNAgent)["head"] is not TurnCritic:
        raise UserError("With tools, a run learns with a critic of turns. Leave DQNAgent.head and loss unbound.")


def _log_calls(run: Runner, generation: Generation, agent: DQNAgent) -> None:
    if generation.tool_use:
        generation.tool_use.log = CallLog(run.folder, lambda: agent.steps)
        generation.tool_use.log.warn_of_repeats(run.saved)


def _generation(run: Runner) -> Generation:
    assert run.generation is not None
    generation = cast(Generation, run.generation())
    run.users_code += generation.reward.functions
    if generation.tool_use:
        if gin.get_bindings(DQNAgent).get("encoder") is not Lora:
            raise UserError("Tools need a model with LoRA. Pass gin_files=['generation/lora.gin'].")
        run.users_code += generation.tool_use.users_code
    if run.workers:
        generation.score_on(run.workers)
    generation.try_reward()  # before the wait for a model
    return generation
